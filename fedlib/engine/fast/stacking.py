"""Many clients take a step together: the algorithm's own hooks, under vmap over their weights.

Batches are padded to one size, so the loss is taken sample by sample and the padding given no
weight. That is right only for a loss that is a mean over samples. So each kind of step is first
held against the lane's, on random terms and ragged batches, and what differs runs on the lane.
"""

import contextlib
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import vmap

from fedlib.algorithms.context import Client, Server, Terms
from fedlib.engine.fast.lanes import Steps, to_the_end
from fedlib.engine.fast.lending import PlainRules, lending
from fedlib.engine.feed import Draw, torch_seed
from fedlib.engine.optimisers import update
from fedlib.engine.plan import Work
from fedlib.engine.replica import Snapshot
from fedlib.engine.step import Drawn, Lane, Upload, kind_of
from fedlib.runs.model import logits_in

WORTH_STACKING = 3  # clients in the average step: a stacked step costs about as much as theirs


class Stack(Lane):
    """A lane that can also train `plan.stack` clients at once, each in a row of its tensors."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.weights = self.replica.weights.new_empty(self.plan.stack, len(self.replica.weights))
        self.gradient, self.losses = torch.empty_like(self.weights), self.weights[:, 0].clone()
        self.states = self.optimiser.state_for(self.weights)
        shape = (self.plan.stack, self.recipe.batch_size * self.feed.x[0].numel())
        self.noise = self.weights.new_zeros(shape) if self.feed.noisy else None
        self.rows: dict[Hashable, Tensor] = {}  # the terms, a row for each client
        self.exact: dict[Hashable, bool] = {}

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Where no hook sees them, matrices lie transposed, as their stacked gradients come out."""
        views = self.replica.views(flat)
        turn = [self.correct is None and p.ndim == 2 for p in self.replica.parameters]
        return [v.view(v.mT.shape).mT if t else v for v, t in zip(views, turn, strict=True)]

    def _in_order(self, flat: Tensor) -> Tensor:
        copy = torch.empty_like(flat)
        torch._foreach_copy_(self.replica.views(copy), self._views(flat))
        return copy

    def groups(self, clients: list[int]) -> list[list[int]]:
        """Of even size. The clients come longest first, so those of a group finish together."""
        count = -(-len(clients) // self.plan.stack)
        return [group.tolist() for group in np.array_split(clients, count)]

    def training(self, clients: list[Client], server: Server) -> Steps[list[Upload]]:
        begun = {client.index: self.begin(client, server) for client in clients}
        by_kind, uploads = defaultdict(list), {}
        for client in sorted(clients, key=lambda client: -client.steps):
            by_kind[kind_of(begun[client.index])].append(client)
        for kind, group in by_kind.items():
            while group and not self._pays(group, kind, begun, server):
                client = group.pop(0)
                self.seed_for(client, server)
                drawn = self.draw(client, server)
                uploads[client.index] = yield from self.alone(
                    client, server, begun[client.index], drawn
                )
            if group:
                terms, draws = (
                    [begun[c.index] for c in group],
                    [self.draw(c, server) for c in group],
                )
                yield from self.together(group, server, terms, draws)
                uploads |= self._uploads(group, server, draws)
        return [uploads[client.index] for client in clients]

    def _pays(self, group: list[Client], kind: Hashable, begun: dict, server: Server) -> bool:
        if sum(client.steps for client in group) < WORTH_STACKING * group[0].steps:
            return False
        if kind not in self.exact:
            self.exact[kind], graphs, self.graphs = False, self.graphs, None
            with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError):
                self.exact[kind] = self._equals_the_lane(group[0], server, begun[group[0].index])
            self.graphs = graphs
        return self.exact[kind]

    def _equals_the_lane(self, client: Client, server: Server, terms: Terms) -> bool:
        rng, most = np.random.default_rng(0), self.recipe.batch_size

        def jitter(value: Any) -> Any:
            if isinstance(value, Snapshot):
                return value._replace(weights=value.weights * jitter(0 * value.weights + 1))
            if (
                isinstance(value, slice)
                or not (tensor := torch.as_tensor(value)).is_floating_point()
            ):
                return value
            moved = tensor + torch.tensor(rng.uniform(0.1, 0.6, tensor.shape)).to(tensor)
            return float(moved) if isinstance(value, float) else moved

        table = self.draw(client, server)[0][:1].repeat(size := min(most, 8), 0)
        table[:, 0] = rng.integers(len(self.feed.y), size=size)
        draws = [(table[:count], [count]) for count in (size, max(1, size - 3))]
        jittered, expected = [{name: jitter(v) for name, v in terms.items()} for _ in draws], []
        for own, drawn in zip(jittered, draws, strict=True):
            self.seed_for(client, server)
            next(self.alone(client, server, own, drawn))
            expected.append(torch.cat([self.gradients[0][0], self.total_loss[None]]))
        to_the_end(self.together([client, client], server, jittered, draws))
        ours, theirs = (
            torch.cat([self._in_order(self.gradient[:2]), self.losses[:2, None]], 1),
            torch.stack(expected),
        )
        errors = [(ours - theirs)[:, at].norm() / theirs[:, at].norm() for at in (slice(-1), -1)]
        return all(error < (0.05 if self.plan.mixed else 1e-4) for error in errors)

    def together(
        self, group: list[Client], server: Server, terms: list[Terms], draws: list[Drawn]
    ) -> Steps[None]:
        starts = [client.start.weights for client in group]
        shared = all(start is starts[0] for start in starts)
        start = starts[0] if shared else torch.stack(starts)
        turned = torch.empty_like(start)
        torch._foreach_copy_(self._views(turned), self.replica.views(start))
        self.weights[: len(group)] = turned
        self.replica.load(group[0].start, group[0].counters)
        self.replica.train(True)
        torch._foreach_zero_([self.losses, *self.states])
        self.rate.fill_(self.recipe.rate(server.round))
        kind = self._hold_rows(terms)

        # Steps × clients × samples. Padding repeats one sample, with a 0 in the last column.
        sizes = np.zeros((len(group), len(draws[0][1])), np.int64)
        for row, (_, listed) in enumerate(draws):
            sizes[row, : len(listed)] = listed
        real = np.arange(sizes.max()) < sizes[..., None]
        table = np.zeros((*real.shape, draws[0][0].shape[1] + 1), np.int64)
        table[..., 0], table[..., -1] = draws[0][0][0, 0], real
        table[real, :-1] = np.concatenate([samples for samples, _ in draws])
        generators = [self._generator(c, server) for c in group] if self.feed.noisy else []
        for batch, own in zip(self.feed.send(table).unbind(1), sizes.T, strict=True):
            for row, generator in enumerate(generators[: np.count_nonzero(own)]):
                self.noise[row, : own[row] * self.feed.x[0].numel()].normal_(generator=generator)  # type: ignore[index]
            # Clients that have finished are dropped. Few widths keep the recorded steps few.
            self.take(
                self.step_together, batch[: np.count_nonzero(own), : -(-own.max() // 8) * 8], kind
            )
            yield

    def _generator(self, client: Client, server: Server) -> torch.Generator:
        seed = torch_seed(self.seed, Draw.STEP, server.round, client.index)
        return torch.Generator(self.device).manual_seed(seed)

    def _hold_rows(self, terms: list[Terms]) -> Hashable:
        self.stacked_terms: Terms = {}
        for key, (name, first) in zip(kind := kind_of(terms[0]), terms[0].items(), strict=True):
            if isinstance(first, slice):
                self.stacked_terms[name] = first
                continue
            frozen = isinstance(first, Snapshot)
            values = torch.stack(
                [t[name].weights if frozen else torch.as_tensor(t[name]) for t in terms]
            )
            if key not in self.rows:
                self.rows[key] = values.new_empty(
                    (self.plan.stack, *values.shape[1:]), device=self.device
                )
            self.rows[key][: len(terms)] = values
            self.stacked_terms[name] = (
                (self.frozen(key), self.rows[key]) if frozen else self.rows[key]
            )
        return kind

    def _uploads(
        self, group: list[Client], server: Server, draws: list[Drawn]
    ) -> dict[int, Upload]:
        weights, uploads = self._in_order(self.weights[: len(group)]), {}
        samples = self.feed.send(np.array([len(table) for table, _ in draws]))
        losses = self.losses[: len(group)] / samples + 0 * weights.sum(1)
        for row, (client, own, loss) in enumerate(zip(group, weights, losses, strict=True)):
            # A client may keep its row, which must not keep the others' alive.
            trained, terms = (
                Snapshot(own.clone() if self.finishes else own, client.start.buffers),
                {},
            )
            for name, held in self.stacked_terms.items() if self.finishes else ():
                if isinstance(held, tuple):
                    held[0].weights.copy_(held[1][row])
                terms[name] = (
                    held[0].model
                    if isinstance(held, tuple)
                    else held
                    if isinstance(held, slice)
                    else held[row]
                )
            extras = self.finish(client, trained, server, terms)
            uploads[client.index] = Upload(trained, client.counters, extras, loss)
        return uploads

    def step_together(self, batch: Tensor) -> None:
        (count, size), algorithm, held = batch.shape[:2], self.algorithm, self.stacked_terms
        x, y = self.feed.read(flat := batch.flatten(0, 1))
        if self.noise is not None:
            noise = self.noise[:count, : size * x[0].numel()].contiguous()
            x.addcmul_(noise.as_strided(x.shape, x.stride()), self.feed.noise_levels[flat[:, 0]])
        weights, gradient = self.weights[:count], self.gradient[:count]
        leaves = [view.detach().requires_grad_() for view in self._views(weights)]
        frozen = {name: pair for name, pair in held.items() if isinstance(pair, tuple)}
        fixed = {name: value for name, value in held.items() if isinstance(value, slice)}
        fixed |= {name: replica.model for name, (replica, _) in frozen.items()}
        rows = {name: value[:count] for name, value in held.items() if isinstance(value, Tensor)}
        replicas = [self.replica, *(replica for replica, _ in frozen.values())]
        values = [leaves, *(replica.views(own[:count]) for replica, own in frozen.values())]

        def loss(terms: Terms, x: Tensor, y: Tensor) -> Tensor:
            x = algorithm.transform(x[None], terms)
            x = x if self.feed.standardise is None else self.feed.standardise.forward(x)
            return algorithm.loss(self.replica.model, x, y[None], terms)

        def losses_of_client(values: list, rows: Terms, x: Tensor, y: Tensor) -> Tensor:
            return lending(replicas, values, lambda: vmap(partial(loss, rows | fixed))(x, y))

        def correct(gradient: Tensor, weights: Tensor, rows: Terms) -> Tensor:
            corrected = algorithm.correct(gradient, weights, rows | fixed)
            return gradient if corrected is None else corrected

        with self.autocast(), PlainRules():
            each = vmap(losses_of_client)(
                values, rows, *(t.unflatten(0, (count, size)) for t in (x, y))
            )
        real = batch[..., -1].float()
        sums = (each * real).sum(1)
        parts = torch.autograd.grad((sums / real.sum(1)).sum(), leaves, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_copy_(self._views(gradient), list(parts))
            hook = vmap(correct) if self.correct else None
            states = [state[:count] for state in self.states]
            update(
                hook,
                self.optimiser,
                self.recipe.clip_norm,
                gradient,
                weights,
                states,
                self.rate,
                rows,
            )
            self.losses[:count].add_(sums)

    @torch.no_grad()
    def logits(
        self, models: Snapshot, counters: list[Tensor], transform: nn.Module | None, x: list[Tensor]
    ) -> Tensor:
        if len(models.weights) < WORTH_STACKING or not any(self.exact.values()):
            return super().logits(models, counters, transform, x)
        self.replica.train(False)

        def answers(batch: Tensor, values: list[Tensor]) -> Tensor:
            return lending(
                [self.replica],
                [values],
                lambda: logits_in(self.replica.model(batch), self.feed.classes),
            )

        with self.autocast():
            batches = (self.test_input(batch, transform) for batch in x)
            views = self.replica.views(models.weights)
            return torch.cat([vmap(partial(answers, b))(views).float() for b in batches], 1)
