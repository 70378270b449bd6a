"""Many clients take a step together: the algorithm's own hooks, under vmap over their weights.

Each client's loss sees its own whole batch, so only clients with equal batches go together. Where
the loss is known to be a mean over samples, batches are padded instead, and any clients can.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedlib.algorithms.context import Client, Snapshot, Terms
from fedlib.engine.fast.internals import copy_each, with_parameters, zero_each
from fedlib.engine.fast.replay import ReplayingWorker, kind_of
from fedlib.engine.feed import Batches
from fedlib.engine.networks import logits_in
from fedlib.engine.plan import Setup
from fedlib.engine.randomness import Draw, derived_seed
from fedlib.engine.replica import Replica
from fedlib.engine.step import Finish, Steps, Trained

WORTH_STACKING = 3  # clients in the average step: a stacked step costs about as much as theirs
WIDTH_STEP = 8  # padded batches have few widths, so that few steps are recorded
# vmap refuses what it cannot do, such as a random draw. Then the clients train one by one.
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)
REQUIRES_GRAD = Tensor.requires_grad


class StackingWorker(ReplayingWorker):
    """It can train `plan.stack` clients at once, each in a row of its tensors."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        rows = self.plan.stack
        self.weights = self.replica.weights.new_empty(rows, len(self.replica.weights))
        self.gradient = torch.empty_like(self.weights)
        self.losses = self.weights.new_empty(rows)
        self.states = self.optimiser.state_for(self.weights)
        self.sample_size = math.prod(self.feed.shape)
        noisy = self.feed.noise is not None
        width = (self.recipe.batch_size + 1) * self.feed.members * self.sample_size if noisy else 0
        self.normal = self.weights.new_zeros(rows, width)
        self.shared_terms: Terms = {}  # those that are the same object for every client
        self.term_rows: dict[str, Tensor] = {}  # the others; for a frozen model, its weights
        self.refused: set[Hashable] = set()

    def groups(self, clients: list[int]) -> list[list[int]]:
        """Of even size. The clients come longest first, so those of a group finish together."""
        count = math.ceil(len(clients) / self.plan.stack)
        return [group.tolist() for group in np.array_split(clients, count)]

    def train(self, clients: list[Client], round_: int, finish: Finish) -> Steps[None]:
        alike = defaultdict(list)
        for client in sorted(clients, key=lambda client: -client.steps):
            epoch = () if self.plan.padded else self.feed.epoch(client.index, self.plan.least_batch)
            alike[kind_of(client.terms), tuple(epoch[: client.steps])].append(client)
        for (kind, _), group in alike.items():
            while group and sum(c.steps for c in group) < WORTH_STACKING * group[0].steps:
                yield from super().train([group.pop(0)], round_, finish)
            if group and kind not in self.refused:
                batches = [self.batches_of(client, round_) for client in group]
                try:
                    yield from self._train_together(group, round_, batches, kind)
                except REFUSALS:
                    self.refused.add(kind)
                else:
                    self._finish_together(group, batches, finish)
                    continue
            yield from super().train(group, round_, finish)

    def _train_together(
        self, group: list[Client], round_: int, batches: list[Batches], kind: Hashable
    ) -> Steps[None]:
        self.start(group[0], round_)
        self._load_rows([client.start.weights for client in group])
        self._place_terms([client.terms for client in group])
        zero_each([self.losses, *self.states])
        table, sizes = _padded_table(batches)
        generators = self._noise_generators(group, round_)
        for batch, own in zip(self.feed.to_device(table).unbind(1), sizes.T, strict=True):
            if self.stopped:
                raise KeyboardInterrupt
            training = np.count_nonzero(own)  # clients that have finished are dropped
            for row, generator in enumerate(generators[:training]):
                self.normal[row, : own[row] * self.sample_size].normal_(generator=generator)
            width = own.max() + -own.max() % WIDTH_STEP if self.plan.padded else own.max()
            self.replay(self._step_together, batch[:training, :width], kind)
            if self.unrecordable:
                raise NotImplementedError("one draw on the host would serve all the clients")
            yield

    def _step_together(self, batch: Tensor) -> None:
        count, size = batch.shape[:2]
        lines = batch.flatten(0, 1)
        x, y = self.feed.read(lines)
        if self.feed.noise is not None:
            normal = self.normal[:count, : size * self.sample_size].contiguous()
            self.feed.add_noise(x, lines, normal)
        weights, gradient = self.weights[:count], self.gradient[:count]
        leaves = [view.detach().requires_grad_() for view in self._views(weights)]
        rows = {name: values[:count] for name, values in self.term_rows.items()}
        x, y = x.unflatten(0, (count, size)), y.unflatten(0, (count, size))
        with self.seeded, self.autocast():
            losses = vmap(self._losses_of_client)(leaves, rows, x, y)
        real = batch[..., -1].float()
        sums = (losses.view(count, -1) * real).sum(1)
        parts = torch.autograd.grad((sums / real.sum(1)).sum(), leaves)
        with torch.no_grad(), self.seeded:
            copy_each(self._views(gradient), parts)
            states = [state[:count] for state in self.states]
            correct = vmap(self._correct_client) if self.correct else None
            self.optimiser.update(weights, gradient, states, self.rate, correct, rows)
            self.losses[:count].add_(sums)

    def _losses_of_client(self, weights: list[Tensor], rows: Terms, x: Tensor, y: Tensor) -> Tensor:
        """One for each sample where batches are padded, and otherwise one for the batch."""

        def loss(x: Tensor, y: Tensor) -> Tensor:
            x = self.feed.scaled(self.algorithm.transform(x, terms))
            return self.algorithm.loss(self.replica.model, x, y, terms)

        with ExitStack() as stack:
            stack.enter_context(_with_values(self.replica, weights))
            terms = self._terms_of_client(rows, stack)
            stack.enter_context(VmapRules(plain_labels=not self.plan.own_step))
            return vmap(loss)(x[:, None], y[:, None]) if self.plan.padded else loss(x, y)

    def _correct_client(self, gradient: Tensor, weights: Tensor, rows: Terms) -> Tensor:
        with ExitStack() as stack:
            corrected = self.algorithm.correct(
                gradient, weights, self._terms_of_client(rows, stack)
            )
        return gradient if corrected is None else corrected

    def _terms_of_client(self, rows: Terms, stack: ExitStack) -> Any:
        for name in rows.keys() & self.shared_terms.keys():
            frozen = self.frozen[name]
            stack.enter_context(_with_values(frozen, frozen.views(rows[name])))
        return MappingProxyType(rows | self.shared_terms)  # a new entry would be lost

    def _place_terms(self, terms: list[Terms]) -> None:
        self.shared_terms, self.term_rows = {}, {}
        for name, first in terms[0].items():
            if first is None or isinstance(first, Snapshot | slice | str):
                self.shared_terms[name] = self.placed(name, first)
            if isinstance(first, Snapshot):
                values = torch.stack([own[name].weights for own in terms])
            elif name not in self.shared_terms:
                values = torch.stack([torch.as_tensor(own[name]) for own in terms])
            else:
                continue
            key = ("rows", name, values.shape[1:], values.dtype)
            if key not in self.slots:
                shape = (self.plan.stack, *values.shape[1:])
                self.slots[key] = values.new_empty(shape, device=self.device)
            self.term_rows[name] = self.slots[key]
            self.slots[key][: len(terms)] = values.detach()

    def _finish_together(self, group: list[Client], batches: list[Batches], finish: Finish) -> None:
        count = len(group)
        weights = torch.empty_like(self.weights[:count])
        copy_each(self.replica.views(weights), self._views(self.weights[:count]))
        samples = self.feed.to_device(np.array([len(table) for table, _ in batches]))
        losses = self.losses[:count] / samples + 0 * weights.sum(1)
        for row, (client, own, loss) in enumerate(zip(group, weights, losses, strict=True)):
            terms = {}
            if self.has_finish:
                own = own.clone()  # a client may keep its row, but not the others' with it
            if self.terms_are_read:
                terms = {
                    name: self.placed(name, term)
                    if name in self.shared_terms
                    else self.term_rows[name][row].clone()
                    for name, term in client.terms.items()
                }
            finish(
                client, Trained(Snapshot(own, client.start.buffers), client.counters, loss, terms)
            )

    def _load_rows(self, starts: list[Tensor]) -> None:
        shared = all(start is starts[0] for start in starts)
        start = starts[0] if shared else torch.stack(starts)
        turned = torch.empty_like(start)
        copy_each(self._views(turned), self.replica.views(start))
        self.weights[: len(starts)] = turned

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Unless `correct` sees them, matrices lie transposed, as their stacked gradients do."""
        views = self.replica.views(flat)
        if self.correct:
            return views
        pairs = zip(views, self.replica.parameters, strict=True)
        return [view.view(view.mT.shape).mT if p.ndim == 2 else view for view, p in pairs]

    def _noise_generators(self, group: list[Client], round_: int) -> list[torch.Generator]:
        if self.feed.noise is None:
            return []
        seeds = [derived_seed(self.seed, Draw.STEP, round_, client.index) for client in group]
        return [torch.Generator(self.device).manual_seed(seed) for seed in seeds]

    @torch.no_grad()
    def logits(
        self,
        models: Snapshot,
        counters: list[Tensor],
        transform: nn.Module | None,
        x: Tensor,
        **options: object,
    ) -> Tensor:
        if len(models.weights) < WORTH_STACKING or self.plan.own_code:
            return super().logits(models, counters, transform, x, **options)

        def logits_of_model(batch: Tensor, values: list[Tensor]) -> Tensor:
            with _with_values(self.replica, values):
                return logits_in(self.replica.model(batch), self.feed.classes)

        self.replica.train(False)
        views = self.replica.views(models.weights)
        batches = [self.test_input(batch, transform) for batch in x.split(self.plan.scoring_batch)]
        try:
            with self.autocast():
                return torch.cat(
                    [vmap(partial(logits_of_model, b))(views).float() for b in batches], 1
                )
        except REFUSALS:
            return super().logits(models, counters, transform, x)


def _with_values(replica: Replica, values: list[Tensor]) -> Any:
    return with_parameters(replica.model, dict(zip(replica.parameters, values, strict=True)))


def _padded_table(batches: list[Batches]) -> tuple[np.ndarray, np.ndarray]:
    """Clients × steps × samples, and each batch's size. A last column marks the real samples."""
    first = batches[0]
    sizes = np.zeros((len(batches), len(first.sizes)), np.int64)
    for row, own in enumerate(batches):
        sizes[row, : len(own.sizes)] = own.sizes
    real = np.arange(sizes.max()) < sizes[..., None]
    table = np.zeros((*real.shape, first.table.shape[1] + 1), np.int64)
    table[..., 0] = first.table[0, 0]
    table[..., -1] = real
    table[real, :-1] = np.concatenate([own.table for own in batches])
    return table, sizes


class VmapRules(TorchFunctionMode):
    """Stands in for those of vmap's own rules that are slow, or wrong."""

    def __init__(self, plain_labels: bool) -> None:
        super().__init__()
        self.plain_labels = plain_labels  # cross-entropy has no options, and ignores no label

    def __torch_function__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and len(args) == 3 and args[2] is not None:
            return args[0] @ args[1].mT + args[2]
        if function is F.cross_entropy and self.plain_labels:
            picked = args[0].log_softmax(1).gather(1, args[1][:, None])
            return -picked.view(()) if len(picked) == 1 else -picked.mean()
        if getattr(function, "__self__", None) is REQUIRES_GRAD:
            raise NotImplementedError("under vmap, no tensor seems to require a gradient")
        if function in (F.embedding, F.embedding_bag):
            options = ("max_norm", "scale_grad_by_freq", "sparse")
            if kwargs.get("padding_idx") is not None or any(map(kwargs.get, options)):
                raise NotImplementedError("vmap takes an embedding's options for one client's")
        return function(*args, **kwargs)
