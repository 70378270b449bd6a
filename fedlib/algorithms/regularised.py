"""Algorithms that pull each client towards the global weights."""

import warnings
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fedlib.algorithms.base import FedAvg, Settings
from fedlib.algorithms.context import Client, Server, Snapshot, Tensors, Terms, Upload
from fedlib.errors import check_number


@dataclass(frozen=True)
class FedProx(FedAvg):
    """g ← g + μ(u − w).

    Li et al., "Federated Optimization in Heterogeneous Networks".
    """

    mu: float = 0.01
    worth_trying: ClassVar[Settings] = {"mu": (0.01, 0.1, 1)}

    def __post_init__(self) -> None:
        check_number("mu", self.mu, "[0, inf)")

    def begin(self, client: Client, server: Server) -> Terms:
        return {"anchor": server.weights}

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> None:
        gradient.add_(weights - terms["anchor"], alpha=self.mu)


@dataclass(frozen=True)
class FedDyn(FedAvg):
    """g ← g + α_i(u − w + h_i) with α_i = α/(K·q_i); h_i ← h_i + u_i − w; w ← ū + mean of all h.

    ū, the round's unweighted mean, is the model that is scored.
    Acar et al., "Federated Learning Based on Dynamic Regularization".
    """

    alpha: float = 0.01
    worth_trying: ClassVar[Settings] = {"alpha": (0.001, 0.01, 0.1)}
    assumes_mean = True
    server_only = ("mean", "h")

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "(0, inf)")

    def begin(self, client: Client, server: Server) -> Terms:
        pull = self.alpha / (server.clients * client.share)
        if pull * server.recipe.learning_rate > 1:
            warnings.warn("FedDyn is unstable on the smallest clients: lower alpha", stacklevel=1)
        return {"pull": pull, "anchor": server.weights - client.state.get("h", 0)}

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> None:
        gradient.add_((weights - terms["anchor"]).mul_(terms["pull"]))

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        client.state["h"] = trained.weights - server.weights + client.state.get("h", 0)
        return {}

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        return upload._replace(importance=1 / server.cohort)

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        if not server.cohort:
            return mean
        drift = (mean - server.weights) * (server.cohort / server.clients)
        server.state["h"] = server.state.get("h", 0) + drift
        server.state["mean"] = mean
        return mean + server.state["h"]

    def scored(self, server: Server) -> Tensor:
        return server.state.get("mean", server.weights)
