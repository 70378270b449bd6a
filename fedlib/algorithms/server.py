"""Algorithms whose server treats Δ = Σ p_i·u_i − w as a gradient for an optimiser of its own."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedlib.algorithms.base import FedAvg, Server, Settings, Tensors
from fedlib.errors import check_number
from fedlib.specs import later


@dataclass(frozen=True)
class FedAvgM(FedAvg):
    """m ← βm + Δ; w ← w + η_s·m.

    Hsu, Qi and Brown, "Measuring the Effects of Non-Identical Data Distribution for Federated
    Visual Classification".
    """

    beta: float = 0.9
    server_rate: float = 1.0
    worth_trying: ClassVar[Settings] = {"beta": (0.5, 0.7, 0.9)}

    def __post_init__(self) -> None:
        check_number("beta", self.beta, "[0, 1)")
        check_number("server_rate", self.server_rate, "(0, inf)")

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        server.state["m"] = self.beta * server.state.get("m", 0) + (mean - server.weights)
        return server.weights + self.server_rate * server.state["m"]


@dataclass(frozen=True)
class FedAdam(FedAvg):
    """m ← β₁m + (1 − β₁)Δ; v ← β₂v + (1 − β₂)Δ², from τ²; w ← w + η_s·m/(√v + τ).

    What is scored is a running mean of w, which keeps the share `averaging` of itself each round.
    Reddi et al., "Adaptive Federated Optimization".
    """

    server_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3
    averaging: float = later(0.0)
    worth_trying: ClassVar[Settings] = {"server_rate": (0.003, 0.01, 0.03)}

    def __post_init__(self) -> None:
        for name in ("beta1", "beta2", "averaging"):
            check_number(name, getattr(self, name), "[0, 1)")
        for name in ("server_rate", "tau"):
            check_number(name, getattr(self, name), "(0, inf)")

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * squared

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        delta, state = mean - server.weights, server.state
        v = state.get("v", torch.full_like(delta, self.tau**2))
        state["m"] = self.beta1 * state.get("m", 0) + (1 - self.beta1) * delta
        state["v"] = self.second_moment(v, delta.square())
        weights = server.weights + self.server_rate * state["m"] / (state["v"].sqrt() + self.tau)
        if self.averaging:
            state["mean"] = weights.lerp(state.get("mean", server.weights), self.averaging)
        return weights

    def scored(self, server: Server) -> Tensor:
        return server.state.get("mean", server.weights)


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """FedAdam with v ← v − (1 − β₂)Δ²·sign(v − Δ²).

    Reddi et al., "Adaptive Federated Optimization".
    """

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        return v - (1 - self.beta2) * squared * (v - squared).sign()
