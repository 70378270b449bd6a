"""The local optimisers, as torch.optim has them, on flat vectors: one client's, or a row for each.

Their state starts from zero in each round. All that changes is a tensor, so a step can be replayed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.algorithms.context import Terms
from fedlib.engine.replica import check_flat
from fedlib.recipe import Recipe

Correction = Callable[[Tensor, Tensor, Terms], Tensor | None]
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Optimiser:
    name: str
    momentum: float
    decay: float
    clip_norm: float | None

    @classmethod
    def of(cls, recipe: Recipe) -> "Optimiser":
        given = recipe.settings()
        return cls(given["optimiser"], given["momentum"], given["weight_decay"], given["clip_norm"])

    def state_for(self, weights: Tensor, may_skip: bool = False) -> list[Tensor]:
        """If a parameter `may_skip` some steps, Adam counts each value's steps apart."""
        if self.name == "sgd":
            return [torch.zeros_like(weights)] if self.momentum else []
        counted = weights if may_skip else weights[..., :1]
        return [torch.zeros_like(like) for like in (weights, weights, counted, counted)]

    def update(
        self,
        weights: Tensor,
        gradient: Tensor,
        state: list[Tensor],
        rate: Tensor,
        correct: Correction | None,
        terms: Terms,
        unused: Sequence[slice] = (),
    ) -> None:
        """Clip, correct and step. `unused` are the parameters that the loss did not reach."""
        if torch.compiler.is_compiling():
            gradient = gradient.clone()  # free when fused, and spares writing the gradient back
        if self.clip_norm is not None:
            scale = _clipping_scale(gradient, self.clip_norm)
            if gradient.is_cpu and not (correct or state or unused):  # a pass fewer
                if self.decay:
                    weights.addcmul_(weights, rate, value=-self.decay)
                weights.addcmul_(gradient, scale.mul_(rate), value=-1)
                return
            gradient.mul_(scale)
        corrected = correct(gradient, weights, terms) if correct else None
        if corrected is not None and corrected is not gradient:
            gradient.copy_(check_flat("correct", corrected, weights))
        step = self._sgd if self.name == "sgd" else self._adam
        if not unused:
            step(weights, gradient, state, rate)
            return
        with _skipping(unused, gradient, [weights, *state]):
            step(weights, gradient, state, rate)

    def _sgd(self, weights: Tensor, gradient: Tensor, state: list[Tensor], rate: Tensor) -> None:
        if self.decay:
            gradient.add_(weights, alpha=self.decay)
        if torch.compiler.is_compiling():  # which fuses these, and cannot trace the others
            direction = state[0].mul_(self.momentum).add_(gradient) if state else gradient
            weights.sub_(direction * rate)
            return
        if state:
            gradient = torch.add(gradient, state[0], alpha=self.momentum, out=state[0])
        weights.addcmul_(gradient, rate, value=-1)

    def _adam(self, weights: Tensor, gradient: Tensor, state: list[Tensor], rate: Tensor) -> None:
        mean, square, first_bias, second_bias = state
        if self.decay and self.name == "adamw":
            weights.mul_(1 - rate * self.decay)
        elif self.decay:
            gradient.add_(weights, alpha=self.decay)
        mean.lerp_(gradient, 1 - BETA1)
        square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        # 1 − βᵗ is the same running mean, of ones.
        first_bias.mul_(BETA1).add_(1 - BETA1)
        second_bias.mul_(BETA2).add_(1 - BETA2)
        deviation = (square / second_bias).sqrt_().add_(EPSILON)
        weights.addcdiv_(mean * (rate / first_bias), deviation, value=-1)


def _clipping_scale(gradient: Tensor, clip_norm: float) -> Tensor:
    if gradient.ndim > 1 or torch.compiler.is_compiling():
        norm = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
    else:
        norm = gradient.dot(gradient).sqrt_()  # several times as fast on a CPU
    return norm.add_(1e-6).reciprocal_().mul_(clip_norm).clamp_(max=1)


@contextmanager
def _skipping(unused: Sequence[slice], gradient: Tensor, tensors: list[Tensor]) -> Iterator[None]:
    """Like torch.optim, leave alone a parameter with no gradient, unless a hook gave it one."""
    saved = []
    for span in unused:
        has_gradient = gradient[span].any()
        parts = [tensor[span] for tensor in tensors if tensor.shape == gradient.shape]
        saved += [(part, part.clone(), has_gradient) for part in parts]
    yield
    for part, before, has_gradient in saved:
        part.copy_(part.where(has_gradient, before))
