"""Algorithms whose clients keep part of the model, or all of it, to themselves."""

import warnings
from dataclasses import dataclass
from typing import ClassVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedlib.algorithms.base import FedAvg, Settings
from fedlib.errors import check_count


@dataclass(frozen=True)
class FedBN(FedAvg):
    """BatchNorm's parameters and statistics stay on the client.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization".
    """

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        norms = [name for name, layer in layers.items() if isinstance(layer, _BatchNorm)]
        if not norms:
            warnings.warn("without BatchNorm FedBN is FedAvg; try 'mlp:norm=batch'", stacklevel=1)
        return norms


@dataclass(frozen=True)
class FedPer(FedAvg):
    """The last `layers` layers that have parameters stay on the client.

    Arivazhagan et al., "Federated Learning with Personalization Layers".
    """

    layers: int = 1
    worth_trying: ClassVar[Settings] = {"layers": (1, 2)}

    def __post_init__(self) -> None:
        check_count("layers", self.layers)

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        trained = [
            n for n, m in layers.items() if any(p.requires_grad for p in m.parameters(False))
        ]
        return trained[-self.layers :]


@dataclass(frozen=True)
class Alone(FedAvg):
    """No communication: each client trains a model of its own, from the same start."""

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        return list(layers)
