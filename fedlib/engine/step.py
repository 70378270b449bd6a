"""A lane trains one client at a time on its own replica. The local step is written here, once."""

from collections.abc import Callable, Generator, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Client, Server, Tensors, Terms
from fedlib.data.preparation import to_pixels
from fedlib.engine import hardware
from fedlib.engine.fast.graphs import Graphs
from fedlib.engine.fast.internals import SafeConvolutions
from fedlib.engine.fast.tapes import Tapes
from fedlib.engine.feed import Draw, torch_seed
from fedlib.engine.optimisers import optimiser_of, update
from fedlib.engine.plan import Work
from fedlib.engine.replica import Replica, Snapshot, check_flat
from fedlib.errors import InputError
from fedlib.runs.model import logits_in

Drawn = tuple[np.ndarray, list[int]]  # a client's samples, and the sizes of their batches


class Upload(NamedTuple):
    model: Snapshot
    counters: list[Tensor]
    extras: Tensors
    loss: Tensor  # NaN if any weight is


def kind_of(terms: Terms) -> tuple:
    """What two clients' terms must share for one recorded step to serve both."""

    def form(value: Any) -> Any:
        if isinstance(value, slice):
            return value.start, value.stop, value.step
        return (value.shape, value.dtype) if isinstance(value, Tensor | np.ndarray) else type(value)

    return tuple((name, form(value)) for name, value in terms.items())


class Lane:
    def __init__(self, work: Work) -> None:
        self.template, self.algorithm, self.feed, self.plan, self.seed = work
        self.device, self.recipe = self.feed.device, self.feed.recipe
        self.replica = self.new_replica()
        weights = self.replica.weights
        self.gradients: list[tuple[Tensor, list[Tensor]]] = []  # one for each backward() of a step
        self.optimiser = optimiser_of(self.recipe)
        self.optimiser_state = self.optimiser.state_for(weights)
        self.rate, self.total_loss = weights.new_zeros(()), weights.new_zeros(())
        self.generator = torch.Generator(self.device)
        self.graphs: Graphs | Tapes | None = None
        if self.plan.captured:
            self.graphs = Graphs(self.generator) if weights.is_cuda else Tapes(self.randomness)
        self.loss: Callable[..., Any] = self.algorithm.loss
        self.update: Callable[..., Any] = update
        if self.plan.compiled:
            self.loss = torch.compile(self.loss, dynamic=False)
            self.update = torch.compile(update, dynamic=False)
        self.correct = self.algorithm.correct if overrides(self.algorithm, "correct") else None
        self.begins = overrides(self.algorithm, "begin")
        self.finishes = overrides(self.algorithm, "finish")
        self.terms: Terms = {}
        self.slots: dict[Hashable, Any] = {}
        self.stopped = False

    def new_replica(self) -> Replica:
        replica, classes = Replica(self.template, self.device, self.plan.packed), self.feed.classes
        if self.plan.unwrap:
            replica.model.register_forward_hook(lambda _, __, output: logits_in(output, classes))
        return replica

    def groups(self, clients: list[int]) -> list[list[int]]:
        """The clients, in the lots that `training` takes at once."""
        return [[client] for client in clients]

    def training(
        self, clients: list[Client], server: Server
    ) -> Generator[None, None, list[Upload]]:
        """Train the clients, pausing after each step so that one thread can drive many lanes."""
        uploads = []
        for client in clients:
            terms = self.begin(client, server)
            uploads.append(
                (yield from self.alone(client, server, terms, self.draw(client, server)))
            )
        return uploads

    def seed_for(self, client: Client, server: Server) -> None:
        if self.plan.random or self.feed.noisy:
            self.generator.manual_seed(torch_seed(self.seed, Draw.STEP, server.round, client.index))

    def begin(self, client: Client, server: Server) -> Terms:
        self.seed_for(client, server)
        if not self.begins:
            return {}
        with self.randomness():
            terms = self.algorithm.begin(client, server)
        if not isinstance(terms, dict):
            raise InputError(f"`begin` must return a dict of terms, not {type(terms).__name__}")
        return terms

    def draw(self, client: Client, server: Server) -> Drawn:
        return self.feed.draw(
            self.seed, server.round, client.index, client.steps, self.plan.lone_ok
        )

    def alone(
        self, client: Client, server: Server, terms: Terms, drawn: Drawn
    ) -> Generator[None, None, Upload]:
        self.replica.load(client.start, client.counters)
        self.replica.train(True)
        torch._foreach_zero_([self.total_loss, *self.optimiser_state])
        self.rate.fill_(self.recipe.rate(server.round))
        kind = self._hold(terms)
        for batch in self.feed.batches(*drawn):
            self.take(self.step, batch, kind)
            yield
        trained, counters = self.replica.snapshot(), [c.clone() for c in self.replica.counters()]
        extras = self.finish(client, trained, server, self.terms)
        loss = self.total_loss / len(drawn[0]) + 0 * trained.weights.sum()
        return Upload(trained, counters, extras, loss)

    def take(self, step: Callable[[Tensor], None], batch: Tensor, kind: Hashable) -> None:
        if self.stopped:
            raise KeyboardInterrupt
        if self.graphs:
            self.graphs.run(step, batch, kind)
        else:
            step(batch)

    def finish(self, client: Client, trained: Snapshot, server: Server, terms: Terms) -> Tensors:
        if not client.state and not self.finishes:
            return {}
        vars(client)["terms"] = terms
        hardware.share(client.state.values())
        with self.randomness():
            extras = self.algorithm.finish(client, trained, server)
        # The terms lie in this lane's memory, which its next client overwrites.
        lent = {t.untyped_storage().data_ptr() for t in terms.values() if isinstance(t, Tensor)}

        def keep(value: Any) -> Tensor:
            tensor = torch.as_tensor(value, device=self.device).detach()
            return tensor.clone() if tensor.untyped_storage().data_ptr() in lent else tensor

        client.state = {name: keep(value) for name, value in client.state.items()}
        return {name: keep(value) for name, value in (extras or {}).items()}

    def _hold(self, terms: Terms) -> Hashable:
        """Copy the terms to addresses that never change, where a recorded step can read them."""
        self.terms, kind = {}, kind_of(terms)
        for key, (name, value) in zip(kind, terms.items(), strict=True):
            if isinstance(value, slice):
                self.terms[name] = value
            elif isinstance(value, Snapshot):
                self.frozen(key).load(value)
                self.terms[name] = self.frozen(key).model
            else:
                if key not in self.slots:
                    self.slots[key] = torch.empty_like(torch.as_tensor(value), device=self.device)
                slot, number = self.slots[key], isinstance(value, int | float)
                self.terms[name] = (
                    slot.fill_(value) if number else slot.copy_(torch.as_tensor(value))
                )
        return kind

    def frozen(self, key: Hashable) -> Replica:
        if key not in self.slots:
            self.slots[key] = self.new_replica()
            self.slots[key].model.eval().requires_grad_(False)
        return self.slots[key]

    def step(self, batch: Tensor) -> None:
        # Compiling is not thread-safe. A replayed step never comes here, so does not wait.
        with hardware.turn if self.plan.compiled else nullcontext(), self.guard():
            self._step(batch)

    def _step(self, batch: Tensor) -> None:
        algorithm, replica, terms = self.algorithm, self.replica, self.terms
        x, y = self.feed.read(batch)
        with self.randomness():
            if self.feed.noisy:
                own = None if self.plan.random else self.generator
                noise = torch.randn(x.numel(), generator=own, device=self.device)
                x.addcmul_(
                    noise.as_strided(x.shape, x.stride()), self.feed.noise_levels[batch[:, 0]]
                )
            x = self.prepare(algorithm.transform(x, terms))
        # Each other size of batch would be compiled again.
        objective = self.loss if len(batch) == self.recipe.batch_size else algorithm.loss
        losses: list[Tensor] = []

        def backward() -> Tensor:
            if len(losses) == len(self.gradients):
                flat = torch.empty_like(replica.weights)
                self.gradients.append((flat, replica.views(flat)))
            flat, views = self.gradients[len(losses)]
            with self.randomness(), self.autocast():
                loss = objective(replica.model, x, y, terms)
            parts = torch.autograd.grad(loss, replica.parameters, materialize_grads=True)
            with torch.no_grad():
                torch._foreach_copy_(views, [p.to_dense() if p.is_sparse else p for p in parts])
            losses.append(loss.detach())
            return flat

        with self.randomness() if overrides(algorithm, "gradient") else nullcontext():
            gradient = check_flat(
                "gradient", algorithm.gradient(replica, backward), replica.weights
            )
        with self.randomness():
            settings = (self.correct, self.optimiser, self.recipe.clip_norm)
            self.update(
                *settings, gradient, replica.weights, self.optimiser_state, self.rate, terms
            )
        self.total_loss.add_(losses[0], alpha=len(batch))

    def prepare(self, x: Tensor) -> Tensor:
        if self.feed.standardise is not None:
            x = self.feed.standardise.forward(x)
        last = self.plan.channels_last and x.ndim == 4
        return x.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

    def autocast(self) -> AbstractContextManager:
        return (
            torch.autocast(self.device.type, torch.bfloat16, True, False)
            if self.plan.mixed
            else nullcontext()
        )

    def randomness(self) -> AbstractContextManager:
        return hardware.drawing_from(self.generator) if self.plan.random else nullcontext()

    def guard(self) -> AbstractContextManager:
        return SafeConvolutions() if self.plan.guarded else nullcontext()

    @torch.no_grad()
    def logits(
        self, models: Snapshot, counters: list[Tensor], transform: nn.Module | None, x: list[Tensor]
    ) -> Tensor:
        """Models × samples × classes, for models that each have a row, on these batches."""
        self.replica.train(False)
        found = []
        for model in zip(*models, strict=True):
            self.replica.load(Snapshot(*model), counters)
            for batch in x:
                batch = self.test_input(batch, transform)
                self.generator.manual_seed(0)
                drawing = (
                    hardware.drawing_from(self.generator)
                    if self.plan.random_eval
                    else nullcontext()
                )
                with drawing, self.autocast(), self.guard():
                    found.append(logits_in(self.replica.model(batch), self.feed.classes).float())
        return torch.cat(found).view(len(models.weights), -1, self.feed.classes)

    def test_input(self, x: Tensor, transform: nn.Module | None) -> Tensor:
        x = to_pixels(x) if x.dtype == torch.uint8 else x.clone()
        return self.prepare(transform(x) if transform else x)
