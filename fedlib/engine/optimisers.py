"""The local optimisers, as torch.optim has them, on flat vectors: one client's, or a row for each.

Their state starts from zero in each round. All that changes is a tensor, so a step can be replayed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.algorithms.context import Terms
from fedlib.engine.replica import check_flat
from fedlib.recipe import Recipe


@dataclass(frozen=True)
class SGD:
    momentum: float
    decay: float

    @property
    def is_plain(self) -> bool:
        return not self.momentum

    def state_for(self, weights: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weights)] if self.momentum else []

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], rate: Tensor) -> None:
        if self.decay:
            gradient.add_(weights, alpha=self.decay)
        if self.momentum and torch.compiler.is_compiling():
            gradient = state[0].mul_(self.momentum).add_(gradient)
        elif self.momentum:
            gradient = torch.add(gradient, state[0], alpha=self.momentum, out=state[0])
        if torch.compiler.is_compiling():
            weights.sub_(gradient * rate)
        else:
            weights.addcmul_(gradient, rate, value=-1)


@dataclass(frozen=True)
class Adam:
    decay: float
    decoupled: bool  # AdamW
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    is_plain = False

    def state_for(self, weights: Tensor) -> list[Tensor]:
        corrections = weights.new_zeros((*weights.shape[:-1], 2))
        return [torch.zeros_like(weights), torch.zeros_like(weights), corrections]

    def step(self, weights: Tensor, gradient: Tensor, state: list[Tensor], rate: Tensor) -> None:
        mean, square, corrections = state
        if self.decay and self.decoupled:
            weights.mul_(1 - rate * self.decay)
        elif self.decay:
            gradient.add_(weights, alpha=self.decay)
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        # 1 − βᵗ is the same running mean, of ones.
        first = corrections[..., :1].mul_(self.beta1).add_(1 - self.beta1)
        second = corrections[..., 1:].mul_(self.beta2).add_(1 - self.beta2)
        weights.addcdiv_(
            mean * (rate / first), (square / second).sqrt_().add_(self.epsilon), value=-1
        )


Optimiser = SGD | Adam


def optimiser_of(recipe: Recipe) -> Optimiser:
    if recipe.optimiser == "sgd":
        return SGD(recipe.momentum, recipe.weight_decay)
    return Adam(recipe.weight_decay, decoupled=recipe.optimiser == "adamw")


def update(
    correct: Callable[..., Tensor | None] | None,
    optimiser: Optimiser,
    clip_norm: float | None,
    gradient: Tensor,
    weights: Tensor,
    state: list[Tensor],
    rate: Tensor,
    terms: Terms,
) -> None:
    """Clip, correct and step: one client's flat vector, or a row for each client."""
    if compiling := torch.compiler.is_compiling():
        gradient = gradient.clone()  # free when fused, and spares writing the gradient back
    scale = None
    if clip_norm is not None:
        if gradient.ndim > 1:
            norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        else:
            norm = (gradient.square().sum() if compiling else gradient.dot(gradient)).sqrt_()
        scale = norm.add_(1e-6).reciprocal_().mul_(clip_norm).clamp_(max=1)
    if scale is not None and not (correct is None and optimiser.is_plain and gradient.is_cpu):
        gradient, scale = gradient.mul_(scale), None
    corrected = correct(gradient, weights, terms) if correct else None
    if corrected is not None and corrected is not gradient:
        gradient.copy_(check_flat("correct", corrected, weights))
    if scale is None:
        optimiser.step(weights, gradient, state, rate)
    else:  # the same step, in a pass fewer
        if optimiser.decay:
            weights.addcmul_(weights, rate, value=-optimiser.decay)
        weights.addcmul_(gradient, scale.mul_(rate), value=-1)
