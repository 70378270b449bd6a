"""Algorithms that adjust a client's logits by its class counts, in training only."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.algorithms.base import Client, FedAvg, Server, Settings, Terms
from fedlib.errors import check_choice, check_number


@dataclass(frozen=True)
class FedRS(FedAvg):
    """z_c ← s_c·z_c, with s_c = 1 for a class that the client holds and α for one that it lacks.

    `rule="reference"` is the authors' code instead: s_c = α + (1 − α)·n_c/max n.
    Li and Zhan, "FedRS: Federated Learning with Restricted Softmax for Label Distribution
    Non-IID Data".
    """

    alpha: float = 0.5
    rule: str = "paper"
    worth_trying: ClassVar[Settings] = {"alpha": (0.1, 0.5, 0.9)}

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "[0, 1]")
        check_choice("rule", self.rule, ("paper", "reference"))

    def begin(self, client: Client, server: Server) -> Terms:
        counts = client.label_counts
        held = counts.sign() if self.rule == "paper" else counts / counts.max()
        return {"scale": self.alpha + (1 - self.alpha) * held}

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, terms: Terms) -> Tensor:
        return F.cross_entropy(model(x) * terms["scale"], y)


@dataclass(frozen=True)
class FedLC(FedAvg):
    """z_c ← z_c − τ·n_c^(−1/4), under ordinary cross-entropy; n_c = 1e-8 for a missing class.

    Zhang et al., "Federated Learning with Label Distribution Skew via Logits Calibration".
    """

    tau: float = 1.0
    worth_trying: ClassVar[Settings] = {"tau": (0.1, 1)}

    def __post_init__(self) -> None:
        check_number("tau", self.tau, "[0, inf)")

    def begin(self, client: Client, server: Server) -> Terms:
        return {"offset": self.tau * client.label_counts.clamp(min=1e-8) ** -0.25}

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, terms: Terms) -> Tensor:
        return F.cross_entropy(model(x) - terms["offset"], y)
