"""Algorithms that correct for clients' different directions and amounts of work."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.algorithms.base import Client, FedAvg, Server, Snapshot, Tensors, Terms, Upload


def effective_steps(steps: int, momentum: float) -> float:
    """a = [T − ρ(1 − ρ^T)/(1 − ρ)]/(1 − ρ): how far T steps carry a constant gradient."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """g ← g + c − c_i; Δ_i = (w − u_i)/(a_i·η) − c; c_i ← c_i + Δ_i; c ← c + Σ q_i·Δ_i.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning".
    """

    assumes_sgd = True
    assumes_mean = True

    def begin(self, client: Client, server: Server) -> Terms:
        return {"shift": server.state.get("c", 0.0) - client.state.get("c", 0.0)}

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> None:
        gradient.add_(terms["shift"])

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        recipe = server.recipe
        distance = effective_steps(client.steps, recipe.momentum) * recipe.rate(server.round)
        change = (server.weights - trained.weights) / distance - server.state.get("c", 0)
        client.state["c"] = change + client.state.get("c", 0)
        return {"change": client.share * change}

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        server.state["c"] = sums.get("change", torch.zeros_like(mean)) + server.state.get("c", 0)
        return mean


@dataclass(frozen=True)
class FedNova(FedAvg):
    """w ← w − (Σ p_i·a_i)·Σ p_i(w − u_i)/a_i.

    That is a step of (Σ p_i·a_i)(Σ p_i/a_i) towards the mean of the u_i, weighted by p_i/a_i.
    Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization".
    """

    assumes_sgd = True
    assumes_mean = True

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        steps = effective_steps(client.steps, server.recipe.momentum)
        share = server.weights.new_full((), client.weight)
        extras = upload.extras | {"steps": share * steps, "inverse": share / steps}
        return upload._replace(extras=extras, importance=client.weight / steps)

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        length = sums.get("steps", 0) * sums.get("inverse", 0)
        return server.weights + length * (mean - server.weights)
