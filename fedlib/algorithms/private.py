"""Differential privacy for whole clients. docs/threats.md says what it does not cover."""

import functools
import importlib.util
import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlib.algorithms.base import Wrapper, departs, overrides
from fedlib.algorithms.context import Client, Server, Tensors, Upload, check_upload
from fedlib.errors import InputError, check_number
from fedlib.recipe import Recipe


@dataclass(frozen=True)
class Private(Wrapper):
    """mean = w + [Σ clip(u_i − w) + N(0, (noise·clip)²)]/(qK), where each client joins at rate q.

    q is the recipe's `participation`. ε is for the weights, and hides a whole client, so it suits
    thousands of phones and not four hospitals. It does not cover the data's scaling and categories,
    or the scores, and it is void against anyone who knows the seed.
    McMahan et al., "Learning Differentially Private Recurrent Language Models".
    """

    clip: float = 1.0
    noise: float = 1.0
    delta: float = 1e-5
    is_private = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("clip", self.clip, "(0, inf)")
        check_number("noise", self.noise, "[0, inf)")
        check_number("delta", self.delta, "(0, 1)")
        if departs(self, Private, "select", "personal", "send", "combine", "aggregate"):
            raise InputError(
                "ε rests on Private's own select, personal, send, combine and aggregate, so a "
                "subclass cannot replace them; put your hooks in the algorithm that it wraps"
            )
        if overrides(self.algorithm, "combine"):
            raise self.refusal("each has its own way to combine the uploads")
        if overrides(self.algorithm, "select"):
            raise self.refusal("ε holds only if each client joins a round by chance")
        if overrides(self.algorithm, "personal"):
            raise self.refusal("its personal layers would be in the trained model without noise")

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        if recipe.is_folded or recipe.patience is not None:
            raise InputError(
                "Private cannot stop by validation, as `patience` and the models 'ensemble' and "
                "'linear' do, since that has no noise; name another model, such as 'mlp'"
            )
        if not importlib.util.find_spec("dp_accounting"):
            raise InputError("Private needs an accountant: pip install 'fedlib[privacy]'")

    def check_clients(self, clients: int, cohort: int) -> None:
        if self.delta >= 1 / clients:
            raise InputError(f"delta must be well below 1/{clients}, or a whole client may leak")

    def select(self, server: Server, drawn: list[int]) -> list[int]:
        assert server.rng  # torch's generator keeps only 32 bits of a seed, which can be guessed
        chances = server.rng.random(server.clients)
        return np.flatnonzero(chances < server.recipe.participation).tolist()

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        upload = check_upload("send", self.algorithm.send(client, upload, server), server)
        if upload.extras or upload.importance is not None:
            raise self.refusal("its extras, or its own weighting, would reach the model unnoised")
        buffers = [upload.buffers, *upload.counters]
        if not all(map(torch.equal, buffers, [server.buffers, *server.counters])):
            raise InputError(
                "this model's buffers change in training, as BatchNorm's statistics do, and would "
                "reach it without noise; for Private use GroupNorm, as in 'resnet18:norm=group'"
            )
        start = server.weights if upload.indices is None else server.weights[upload.indices]
        update = upload.weights - start
        length = update.norm()
        clipped = (update * (self.clip / length).clamp(max=1)).where(length.isfinite(), 0)
        withheld = torch.zeros_like(upload.loss)
        return upload._replace(weights=start + clipped, importance=1.0, loss=withheld)

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        assert server.rng
        rate = server.recipe.participation
        noise = torch.from_numpy(server.rng.normal(0, self.noise * self.clip, len(mean)))
        total = (mean - server.weights) * server.cohort + noise.to(mean.device)
        noisy = (server.weights + total / (rate * server.clients)).float()
        server.cohort = server.recipe.cohort_size(server.clients)
        weights = self.algorithm.aggregate(server, noisy, {})
        server.log(epsilon=self.epsilon(rate, server.round))
        return weights

    def epsilon(self, participation: float, rounds: int) -> float:
        """What so many rounds spend, by dp-accounting's Rényi accountant."""
        from dp_accounting import rdp

        orders, spent = _one_round(participation, self.noise)
        return float(rdp.compute_epsilon(orders, rounds * spent, self.delta)[0])


@functools.cache
def _one_round(participation: float, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Rényi orders, and the divergence at each, which adds up over rounds."""
    import dp_accounting as dp

    event = dp.PoissonSampledDpEvent(participation, dp.GaussianDpEvent(noise))
    # It logs each order that it leaves out, which is safe, and would set logging up to do so.
    quiet = logging.NullHandler()
    logging.root.addHandler(quiet)
    try:
        accountant = dp.rdp.RdpAccountant().compose(event)
    finally:
        logging.root.removeHandler(quiet)
    return accountant.orders, accountant.rdp
