"""A lane trains one client at a time on its own replica. The local step is written here, once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.algorithms.base import Client, FedAvg, Server, Tensors, Terms
from fedlib.engine import hardware
from fedlib.engine.feed import Feed, to_pixels
from fedlib.engine.graphs import Graphs
from fedlib.replica import Replica, Snapshot


@dataclass(frozen=True)
class Plan:
    """How this model can be run, as found by trying it."""

    mixed: bool
    channels_last: bool
    random: bool = True  # the loss draws from torch's global generator, as dropout does
    random_eval: bool = True  # so does the model in eval mode
    lone_ok: bool = True  # it can train on a batch of one
    captured: bool = False
    compiled: bool = False


class Upload(NamedTuple):
    weights: Tensor
    buffers: Tensor
    counters: list[Tensor]
    extras: Tensors
    loss: float


class Lane:
    def __init__(self, model: nn.Module, algorithm: FedAvg, feed: Feed, plan: Plan) -> None:
        self.template, self.algorithm, self.feed, self.plan = model, algorithm, feed, plan
        self.device, self.recipe = feed.device, feed.recipe
        self.replica = Replica(model, self.device, plan.channels_last)
        weights = self.replica.weights
        self.gradient = torch.zeros_like(weights)
        self.gradient_views = self.replica.views(self.gradient)
        self.velocity = torch.zeros_like(weights if self.recipe.momentum else weights[:0])
        self.rate, self.noise, self.total_loss = (weights.new_zeros(()) for _ in range(3))
        self.generator = torch.Generator(self.device)
        self.graphs = Graphs(self.generator) if plan.captured else None
        self.compiled = torch.compile(algorithm.loss, dynamic=False) if plan.compiled else None
        self.terms: Terms = {}
        self.slots: dict[tuple, Any] = {}
        self.stopped = False

    def train(self, client: Client, server: Server, batches: list[Tensor], seed: int) -> Upload:
        self.replica.load(server.snapshot, server.counters)
        if not self.replica.model.training:
            self.replica.model.train()
        self.generator.manual_seed(seed)
        self.velocity.zero_()
        self.total_loss.zero_()
        self.rate.fill_(self.recipe.rate(server.round))
        self.noise.fill_(self.feed.noise_levels[client.index])
        with self._randomness():
            kind = self._hold(self.algorithm.begin(client, server))
        for batch in batches:
            if self.stopped:
                raise KeyboardInterrupt
            if self.graphs:
                self.graphs.run(self.step, batch, kind)
            else:
                self.step(batch)

        client.terms, trained = self.terms, self.replica.snapshot()
        previous = dict(client.state)  # held until the stream has finished reading it
        with self._randomness():
            extras = self.algorithm.finish(client, trained, server)
        # A hook may hand back the lane's own tensors, which the next client overwrites.
        client.state.update(self._detached(client.state))
        extras, counters = self._detached(extras), [c.clone() for c in self.replica.counters()]
        weights, samples = trained.weights.clone(), sum(map(len, batches))
        loss = (self.total_loss / samples + 0 * weights.sum()).item()  # NaN if a weight is
        del previous
        return Upload(weights, trained.buffers, counters, extras, loss)

    def _detached(self, tensors: Tensors) -> Tensors:
        own = [self.replica.weights, *(t for t in self.terms.values() if isinstance(t, Tensor))]
        homes = {tensor.untyped_storage().data_ptr() for tensor in own}
        given = {name: torch.as_tensor(t, device=self.device) for name, t in tensors.items()}
        return {
            name: t.clone() if t.untyped_storage().data_ptr() in homes else t
            for name, t in given.items()
        }

    def _hold(self, terms: Terms) -> tuple:
        """Copy the terms to addresses that never change, where a graph can read them."""
        self.terms, kind = {}, []
        for name, value in terms.items():
            if isinstance(value, Snapshot):
                key: tuple = (name,)
                if key not in self.slots:
                    self.slots[key] = Replica(self.template, self.device, self.plan.channels_last)
                    self.slots[key].model.eval().requires_grad_(False)
                self.slots[key].load(value)
                self.terms[name] = self.slots[key].model
            else:
                value = torch.as_tensor(value)
                key = (name, value.shape, value.dtype)
                if key not in self.slots:
                    self.slots[key] = torch.empty_like(value, device=self.device)
                self.terms[name] = self.slots[key].copy_(value)
            kind.append(key)
        return tuple(kind)

    def step(self, batch: Tensor) -> None:
        # Compiling is not thread-safe. A replayed step never comes here, so does not wait.
        with hardware.turn if self.compiled else nullcontext():
            self._step(batch)

    def _step(self, batch: Tensor) -> None:
        recipe, algorithm, weights = self.recipe, self.algorithm, self.replica.weights
        x, y = self.feed.read(batch)
        if self.feed.noisy:
            noise = torch.randn(x.numel(), generator=self.generator, device=self.device)
            x = x.addcmul_(noise.as_strided(x.shape, x.stride()), self.noise)
        with self._randomness():
            x = self._prepare(algorithm.transform(x, self.terms))
        full = len(batch) == recipe.batch_size  # each other size would be compiled again
        objective = self.compiled if self.compiled and full else algorithm.loss
        losses: list[Tensor] = []

        def backward() -> Tensor:
            with self._randomness(), self._autocast():
                loss = objective(self.replica.model, x, y, self.terms)
            parts = torch.autograd.grad(loss, self.replica.parameters, materialize_grads=True)
            with torch.no_grad():
                torch._foreach_copy_(self.gradient_views, list(parts))
            losses.append(loss.detach())
            return self.gradient

        gradient = algorithm.gradient(self.replica, backward)
        if recipe.clip_norm is not None:
            norm = gradient.dot(gradient).sqrt_().add_(1e-6)
            gradient.mul_(norm.reciprocal_().mul_(recipe.clip_norm).clamp_(max=1))
        with self._randomness():
            algorithm.correct(gradient, weights, self.terms)
        if recipe.weight_decay:
            gradient.add_(weights, alpha=recipe.weight_decay)
        if recipe.momentum:
            gradient = torch.add(gradient, self.velocity, alpha=recipe.momentum, out=self.velocity)
        weights.addcmul_(gradient, self.rate, value=-1)
        self.total_loss.add_(losses[0], alpha=len(batch))

    def _prepare(self, x: Tensor) -> Tensor:
        if self.feed.standardise is not None:
            x = self.feed.standardise.forward(x)
        last = self.plan.channels_last and x.ndim == 4
        return x.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

    def _autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16, self.plan.mixed, False)

    def _randomness(self) -> AbstractContextManager:
        return hardware.drawing_from(self.generator) if self.plan.random else nullcontext()

    @torch.no_grad()
    def score(
        self,
        snapshot: Snapshot,
        counters: list[Tensor],
        transform: Callable[[Tensor], Tensor] | None,
        batches: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        """For each batch, the number of right answers and the summed loss."""
        self.replica.load(snapshot, counters)
        if self.replica.model.training:
            self.replica.model.eval()
        totals = []
        for x, y in batches:
            x = to_pixels(x) if x.dtype == torch.uint8 else x.clone()
            x = self._prepare(transform(x) if transform else x)
            self.generator.manual_seed(0)
            with self._randomness() if self.plan.random_eval else nullcontext(), self._autocast():
                logits = self.replica.model(x).float()
            loss = F.cross_entropy(logits, y, reduction="sum")
            totals.append(torch.stack([(logits.argmax(1) == y).sum(), loss]))
        return torch.stack(totals).cpu().double()
