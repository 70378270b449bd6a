"""A worker trains one client at a time on its own replica. This is the plain local step."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Client, Snapshot, Terms
from fedlib.data.preparation import to_pixels
from fedlib.engine.fast.convolutions import SafeConvolutions
from fedlib.engine.fast.internals import copy_each, zero_each
from fedlib.engine.feed import Batches
from fedlib.engine.networks import logits_in
from fedlib.engine.optimisers import Optimiser
from fedlib.engine.plan import Setup
from fedlib.engine.randomness import (
    GLOBAL_GENERATORS,
    Draw,
    Generators,
    derived_seed,
    random_stream,
)
from fedlib.engine.replica import Replica, check_flat, slices_of
from fedlib.engine.watchful import WatchfulReplica

Result = TypeVar("Result")
# Work that pauses after each step, so that one thread can drive many workers on a GPU.
Steps = Generator[None, None, Result]
NOTHING = nullcontext()


class Trained(NamedTuple):
    model: Snapshot
    counters: list[Tensor]
    loss: Tensor  # NaN if any weight is not finite
    terms: Terms  # as the steps left them


Finish = Callable[[Client, Trained], None]


class Worker:
    def __init__(self, setup: Setup) -> None:
        self.template, self.algorithm, self.feed, self.plan, self.seed = setup
        self.device = self.feed.device
        self.recipe = self.feed.recipe
        self.unwraps = self.plan.wrapped and not self.plan.own_step
        self.replica = self._new_replica()
        self.frozen: dict[str, Replica] = {}  # the models among the terms
        self.terms: Terms = {}
        self.generators = Generators(self.device, host=self.plan.own_code)
        self.seeded: AbstractContextManager = self.generators if self.plan.random else NOTHING

        weights = self.replica.weights
        self.spans = list(slices_of(self.replica.named).values())
        self.gradients: list[tuple[Tensor, list[Tensor]]] = []  # one for each backward() of a step
        self.optimiser = Optimiser.of(self.recipe)
        self.optimiser_state = self.optimiser.state_for(weights, may_skip=self.plan.as_written)
        self.rate = weights.new_zeros(())
        self.total_loss = weights.new_zeros(())
        self.correct = self.algorithm.correct if overrides(self.algorithm, "correct") else None
        self.loss: Callable[..., Tensor] = self.algorithm.loss
        self.update: Callable[..., None] = self.optimiser.update
        if self.plan.compiled:
            self.loss = torch.compile(self.loss, dynamic=False)
            self.update = torch.compile(self.update, dynamic=False)
        self.stopped = False

    def groups(self, clients: list[int]) -> list[list[int]]:
        """The clients, in the lots that `train` takes at once."""
        return [[client] for client in clients]

    def train(self, clients: list[Client], round_: int, finish: Finish) -> Steps[None]:
        for client in clients:
            self.start(client, round_)
            self.terms = {name: self.placed(name, term) for name, term in client.terms.items()}
            table, sizes = self.batches_of(client, round_)
            for batch in self.feed.to_device(table).split_with_sizes(sizes):
                if self.stopped:
                    raise KeyboardInterrupt
                self.take_step(batch)
                yield
            model = self.replica.snapshot()
            loss = self.total_loss / len(table) + 0 * model.weights.sum()
            finish(client, Trained(model, self.replica.counters(), loss, self.terms))

    def start(self, client: Client, round_: int) -> None:
        self.replica.load(client.start, client.counters)
        self.replica.train(True)
        zero_each([self.total_loss, *self.optimiser_state])
        self.rate.fill_(self.recipe.rate(round_))
        if self.plan.random or self.feed.noise is not None:
            self.generators.seed(derived_seed(self.seed, Draw.STEP, round_, client.index))

    def batches_of(self, client: Client, round_: int) -> Batches:
        rng = random_stream(self.seed, Draw.BATCHES, round_, client.index)
        return self.feed.draw(rng, client.index, client.steps, self.plan.least_batch)

    def placed(self, name: str, term: Any) -> Any:
        """A term as the steps get it: a frozen model, or a tensor that they may change."""
        if isinstance(term, Snapshot):
            is_new = name not in self.frozen
            frozen = self.frozen[name] = self._new_replica() if is_new else self.frozen[name]
            frozen.load(term)
            if is_new or self.plan.own_code:
                frozen.model.eval().requires_grad_(False)
            return frozen.model
        if term is None or isinstance(term, slice | str) or self.plan.as_written and callable(term):
            return term
        return self.own_copy(name, torch.as_tensor(term))

    def own_copy(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, copy=True).requires_grad_(tensor.requires_grad)

    def take_step(self, batch: Tensor) -> None:
        compiling = GLOBAL_GENERATORS if self.plan.compiled else NOTHING
        # Only code that nobody vouches for may draw in its backward pass, as checkpointing does.
        with compiling, self.seeded if self.plan.as_written else NOTHING, self.guard():
            self.step(batch)

    def step(self, batch: Tensor) -> None:
        x, y = self._read(batch)
        losses: list[Tensor] = []
        unused = set(range(len(self.spans)))

        def backward() -> Tensor:
            for parameter in self.replica.parameters:
                parameter.grad = None
            with self.seeded, self.autocast():
                loss = self._loss_of(x, y)
            flat, reached = self._gradient_of(loss, len(losses))
            losses.append(loss.detach())
            unused.difference_update(reached)
            return flat

        with self.seeded if overrides(self.algorithm, "gradient") else NOTHING:
            gradient = self.algorithm.gradient(self.replica, backward)
        weights = self.replica.weights
        gradient = check_flat("gradient", gradient, weights)
        spans = [self.spans[index] for index in sorted(unused)]
        with self.seeded if self.correct else NOTHING:
            state = self.optimiser_state
            self.update(weights, gradient, state, self.rate, self.correct, self.terms, spans)
        if losses:
            self.total_loss.add_(losses[0].reshape(()), alpha=len(batch))

    def _read(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self.feed.read(batch)
        with self.seeded:
            if self.feed.noise is not None:
                generator = None if self.plan.random else self.generators.on_device
                normal = torch.randn(x.numel(), generator=generator, device=self.device)
                self.feed.add_noise(x, batch, normal)
            x = self.algorithm.transform(x.contiguous() if self.plan.own_step else x, self.terms)
        return self.as_input(x), y

    def _loss_of(self, x: Tensor, y: Tensor) -> Tensor:
        # Each other size of batch would be compiled again.
        loss = self.loss if len(x) == self.recipe.batch_size else self.algorithm.loss
        try:
            return loss(self.replica.model, x, y, self.terms)
        except (TypeError, AttributeError):
            if self.unwraps or not self.plan.wrapped:
                raise
        # A user's loss may take the model's whole output. This one expects logits alone.
        self.unwraps = True
        for replica in (self.replica, *self.frozen.values()):
            self._give_logits(replica.model)
        return self._loss_of(x, y)

    def _gradient_of(self, loss: Tensor, call: int) -> tuple[Tensor, list[int]]:
        """The flat gradient, and the places of the parameters that the loss reached."""
        if call == len(self.gradients):
            flat = self.rate.new_empty(self.spans[-1].stop)
            self.gradients.append((flat, self.replica.views(flat)))
        flat, views = self.gradients[call]
        parameters = self.replica.parameters
        if self.plan.own_code:  # which may read `.grad`, or call backward() itself
            loss.backward()
            found = tuple(parameter.grad for parameter in parameters)
        else:
            found = torch.autograd.grad(loss, parameters, allow_unused=True)
        parts = {place: part for place, part in enumerate(found) if part is not None}
        with torch.no_grad():
            if len(parts) < len(views):
                flat.zero_()
            dense = [part.to_dense() if part.is_sparse else part for part in parts.values()]
            copy_each([views[place] for place in parts], dense)
        return flat, list(parts)

    @torch.no_grad()
    def logits(
        self,
        models: Snapshot,
        counters: list[Tensor],
        transform: nn.Module | None,
        x: Tensor,
        **options: object,
    ) -> Tensor:
        """Models × samples × classes, for models that each have a row. They get the `options`."""
        found = []
        for weights, buffers in zip(*models, strict=True):
            self.replica.load(Snapshot(weights, buffers), counters)
            self.replica.train(False)
            found += [
                self._logits_of(b, transform, options) for b in x.split(self.plan.scoring_batch)
            ]
        return torch.cat(found).view(len(models.weights), -1, self.feed.classes)

    def _logits_of(self, batch: Tensor, transform: nn.Module | None, options: dict) -> Tensor:
        if self.plan.random_eval:
            self.generators.seed(0)
        with self.generators if self.plan.random_eval else NOTHING:
            x = self.test_input(batch, transform)
            with self.autocast(), self.guard():
                return logits_in(self.replica.model(x, **options), self.feed.classes).float()

    def test_input(self, x: Tensor, transform: nn.Module | None) -> Tensor:
        x = to_pixels(x) if x.dtype == torch.uint8 else x.clone()
        return self.as_input(transform(x) if transform else x)

    def as_input(self, x: Tensor) -> Tensor:
        x = self.feed.scaled(x)
        if self.plan.channels_last and x.ndim == 4:
            return x.contiguous(memory_format=torch.channels_last)
        return x.contiguous()

    def autocast(self) -> AbstractContextManager:
        if not self.plan.mixed:
            return NOTHING
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def guard(self) -> AbstractContextManager:
        return SafeConvolutions() if self.plan.guarded else NOTHING

    def close(self) -> None:
        """Free whatever must not wait for the garbage collector."""

    def _new_replica(self) -> Replica:
        if not self.plan.own_code:
            return Replica(self.template, self.device, self.plan.packed)
        replica = WatchfulReplica(self.template, self.device, self.plan.packed, self.plan.captured)
        if self.unwraps or self.plan.own_step and not self.plan.wrapped:
            self._give_logits(replica.model)
        return replica

    def _give_logits(self, model: nn.Module) -> None:
        model.register_forward_hook(partial(_float_logits, self.feed.classes))


def _float_logits(classes: int, model: nn.Module, inputs: object, output: object) -> Tensor:
    return logits_in(output, classes).float()
