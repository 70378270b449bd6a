"""Algorithms whose clients keep part of the model, or all of it, to themselves."""

import warnings
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from fedlib.algorithms.base import FedAvg, Settings
from fedlib.errors import check_count

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class FedBN(FedAvg):
    """BatchNorm's parameters and statistics stay on the client.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization".
    """

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        norms = [name for name, layer in layers.items() if isinstance(layer, BATCH_NORMS)]
        if not norms:
            warnings.warn("without BatchNorm FedBN is FedAvg; try 'mlp:norm=batch'", stacklevel=1)
        return norms


@dataclass(frozen=True)
class FedPer(FedAvg):
    """The last `layers` layers that have a weight matrix stay on the client, with all that follows.

    A normalisation or an activation belongs to the layer before it.

    Arivazhagan et al., "Federated Learning with Personalization Layers".
    """

    layers: int = 1
    worth_trying: ClassVar[Settings] = {"layers": (1, 2)}

    def __post_init__(self) -> None:
        check_count("layers", self.layers)

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        kept: list[str] = []
        counted = 0
        for name, layer in reversed(layers.items()):
            trained = [p for p in layer.parameters(recurse=False) if p.requires_grad]
            if trained and counted < self.layers:
                kept.append(name)
                counted += is_weight_layer(layer)
        return kept


def is_weight_layer(layer: nn.Module) -> bool:
    matrices = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
    return matrices and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)


@dataclass(frozen=True)
class Alone(FedAvg):
    """No communication: each client trains a model of its own, from the same start."""

    def personal(self, layers: dict[str, nn.Module]) -> list[str]:
        return list(layers)
