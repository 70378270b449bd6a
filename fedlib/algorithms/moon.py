"""MOON, which contrasts a client's features with those of two frozen models."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedlib import ensemble
from fedlib.algorithms.base import Client, FedAvg, Server, Settings, Snapshot, Tensors, Terms
from fedlib.errors import InputError, check_number


@dataclass(frozen=True)
class Moon(FedAvg):
    """L + μ·mean softplus([cos(z, z_previous) − cos(z, z_global)]/τ), once a client has trained.

    z is what the model's last `nn.Linear` reads: with `Network(head=True)`, the projection.
    Li, He and Song, "Model-Contrastive Federated Learning".
    """

    mu: float = 1.0
    temperature: float = 0.5
    worth_trying: ClassVar[Settings] = {"mu": (0.1, 1, 5)}
    calibrated = True

    def __post_init__(self) -> None:
        check_number("mu", self.mu, "[0, inf)")
        check_number("temperature", self.temperature, "(0, inf)")

    def begin(self, client: Client, server: Server) -> Terms:
        if not client.state:
            return {}
        return {"global": server.snapshot, "previous": Snapshot(**client.state)}

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, terms: Terms) -> Tensor:
        logits, z = logits_and_features(model, x)
        loss = F.cross_entropy(logits, y)
        if not terms:
            return loss
        with torch.no_grad():
            others = [logits_and_features(terms[name], x)[1] for name in ("global", "previous")]
        near, far = F.cosine_similarity(z, torch.stack(others), dim=-1)
        return loss + self.mu * F.softplus((far - near) / self.temperature).mean()

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        client.state.update(weights=trained.weights, buffers=trained.buffers)
        return {}


def logits_and_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The model's output, and the input of the last `nn.Linear` that it called."""
    if isinstance(model, ensemble.Linear):
        return model.apart(x)
    seen: list[Tensor] = []
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for layer in linears]
    try:
        logits = model(x)
    finally:
        for hook in hooks:
            hook.remove()
    if not seen:
        raise InputError("MOON compares what the last nn.Linear reads, and the model calls none")
    return logits, seen[-1].flatten(1).float()
