"""The clients' half of a round: from a broadcast, its own state and its own rows, an upload."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import MappingProxyType
from typing import cast

import torch
from torch import Tensor, nn

from fedlib.algorithms.authorship import is_built_in
from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Client, Server, Snapshot, Tensors, Terms, Upload, check_upload
from fedlib.engine import hardware
from fedlib.engine.personal import Personal
from fedlib.engine.plan import Setup
from fedlib.engine.randomness import Draw, Generators, derived_seed
from fedlib.engine.server import Broadcast
from fedlib.engine.spare import Spare
from fedlib.engine.step import NOTHING, Steps, Trained, Worker
from fedlib.errors import InputError


class ClientHalf:
    """The clients whose rows are in the feed: all of them in a simulation, and one at a site."""

    def __init__(self, setup: Setup, first_server: Server, personal: Personal | None) -> None:
        self.setup = setup
        self.algorithm = setup.algorithm
        self.feed = setup.feed
        self.plan = setup.plan
        self.seed = setup.seed
        self.first_server = first_server
        self.personal = personal
        first_server.personal = len(personal.places["weights"]) if personal else 0
        self.unsent = (
            personal.take(first_server.snapshot, first_server.counters) if personal else {}
        )
        self.states: dict[int, Tensors] = {}  # each one's `client.state`
        self.kept: dict[int, Tensors] = {}  # each one's personal layers
        self.forgers: dict[int, float] = {}  # simulated attackers, and what scales their updates
        self.spares: dict[int, Spare] = {}  # by the id of a lane's worker
        self.best: dict[int, Tensors] = {}  # those of the round that validation picked
        self.begins = overrides(self.algorithm, "begin")
        self.finishes = overrides(self.algorithm, "finish", "send")
        self.may_draw = not is_built_in(self.algorithm)

    def train(self, worker: Worker, group: list[int], broadcast: Broadcast) -> Steps[list[Upload]]:
        server = self.server_in(broadcast)
        clients = [self._begin(worker, index, broadcast, server) for index in group]
        uploads = {}

        def finish(client: Client, trained: Trained) -> None:
            uploads[client.index] = self._finish(client, trained, server)

        yield from worker.train(clients, broadcast.round, finish)
        return [uploads[index] for index in group]

    def predict(
        self,
        worker: Worker,
        x: Tensor,
        broadcast: Broadcast,
        index: int | None = None,
        **options: object,
    ) -> Tensor:
        """The log-probabilities of one client's model, or of the shared one."""
        model, counters = self.model_of(index, broadcast)
        models = Snapshot(model.weights[None], model.buffers[None])
        [logits] = worker.logits(models, counters, self.test_transform(broadcast), x, **options)
        return logits.double().log_softmax(1)

    def offsets(self, broadcast: Broadcast) -> Tensor:
        """A row for each client, and a last one for strangers."""
        kept = self.best if broadcast.is_best else self.kept
        shared = {"weights": broadcast.weights[self.first_server.slices["offsets"]]}
        rows = [
            kept.get(index, shared)["weights"] for index in range(self.first_server.clients + 1)
        ]
        hardware.record_stream(rows)
        return torch.stack(rows)

    def model_of(self, index: int | None, broadcast: Broadcast) -> tuple[Snapshot, list[Tensor]]:
        shared = Snapshot(broadcast.weights, broadcast.buffers)
        kept = self.best if broadcast.is_best else self.kept
        if self.personal is None or index not in kept:
            return shared, broadcast.counters
        hardware.record_stream(kept[index].values())
        return self.personal.put(kept[index], shared, broadcast.counters)

    def test_transform(self, broadcast: Broadcast) -> nn.Module | None:
        if not overrides(self.algorithm, "test_transform"):
            return None
        with self._seeded(Draw.SCORING, broadcast.round):
            return self.algorithm.test_transform(self.server_in(broadcast))

    def server_in(self, broadcast: Broadcast) -> Server:
        """The server as the clients' hooks see it."""
        return dataclasses.replace(
            self.first_server,
            round=broadcast.round,
            cohort=broadcast.cohort,
            weights=broadcast.weights,
            buffers=broadcast.buffers,
            counters=broadcast.counters,
            state=cast(Tensors, MappingProxyType(broadcast.state)),  # a change would be lost
            logged=None,
            rng=None,
        )

    def _begin(self, worker: Worker, index: int, broadcast: Broadcast, server: Server) -> Client:
        samples = len(self.feed.rows[index])
        start, counters = self.model_of(index, broadcast)
        client = Client(
            index=index,
            label_counts=self.feed.label_counts[index],
            share=_share(samples, broadcast.all_samples, server.clients),
            weight=_share(samples, broadcast.cohort_samples, server.cohort),
            steps=self.feed.steps(index, self.plan.least_batch),
            state=self.states.pop(index, {}),
            start=start,
            counters=counters,
            round=broadcast.round,
            spare=partial(self._spare_of, id(worker)),
        )
        hardware.record_stream(client.state.values())
        terms = {}
        if self.begins:
            with self._seeded(Draw.BEGIN, server.round, index):
                terms = self.algorithm.begin(client, server)
        if not isinstance(terms, dict):
            raise InputError(f"`begin` must return a dict of terms, not {type(terms).__name__}")
        vars(client)["terms"] = terms
        return client

    def _finish(self, client: Client, trained: Trained, server: Server) -> Upload:
        vars(client)["terms"] = trained.terms
        if self.personal:
            self.kept[client.index] = self.personal.take(trained.model, trained.counters)
        if self.personal and self.personal.only_offsets:  # no hook can send them
            distance = client.steps * server.recipe.rate(server.round)
            self.personal.shrink(
                self.kept[client.index], distance, len(self.feed.rows[client.index])
            )
            trained = self._without_personal(trained)
            if self.finishes:
                start, _ = self.personal.put(self.unsent, client.start, client.counters)
                vars(client)["start"] = start
        with self._seeded(Draw.FINISH, server.round, client.index) if self.finishes else NOTHING:
            if client.index in self.forgers:
                upload = self._forged_upload(client, trained, server)
            else:
                upload = self._upload(client, trained, server)
            if self.finishes:
                upload = check_upload("send", self.algorithm.send(client, upload, server), server)
        if client.state:
            self.states[client.index] = self._as_tensors(client.state)
        return upload

    def _upload(self, client: Client, trained: Trained, server: Server) -> Upload:
        extras = self._as_tensors(self.algorithm.finish(client, trained.model, server) or {})
        if self.personal and not self.personal.only_offsets:
            trained = self._without_personal(trained)
        model, counters = trained.model, trained.counters
        samples = len(self.feed.rows[client.index])
        return Upload(model.weights, model.buffers, counters, extras, trained.loss, samples)

    def _without_personal(self, trained: Trained) -> Trained:
        """What is personal never leaves: the starting values take its place."""
        if self.personal is None:
            return trained
        model, counters = self.personal.put(self.unsent, trained.model, trained.counters)
        return trained._replace(model=model, counters=counters)

    def _forged_upload(self, client: Client, trained: Trained, server: Server) -> Upload:
        """All that it sends follows from the scaled update, and its own state from the true one."""
        twin = copy.copy(client)
        twin.state = copy.deepcopy(client.state)
        self.algorithm.finish(client, trained.model, server)
        factor = self.forgers[client.index]

        def train_forged(start: Snapshot, terms: Terms) -> Snapshot:
            model = Client.train(twin, start, terms)
            return model._replace(weights=start.weights.lerp(model.weights, factor))

        vars(twin)["train"] = train_forged
        vars(client)["train"] = train_forged  # for `send`
        weights = server.weights.lerp(trained.model.weights, factor)
        loss = trained.loss + 0 * weights.sum()
        forged = trained._replace(model=trained.model._replace(weights=weights), loss=loss)
        return self._upload(twin, forged, server)

    def _spare_of(self, lane: int) -> Spare:
        if lane not in self.spares:
            self.spares[lane] = Spare(self.setup)
        return self.spares[lane]

    def _as_tensors(self, named: Mapping[str, object]) -> Tensors:
        device = self.feed.device
        return {name: torch.as_tensor(v, device=device).detach() for name, v in named.items()}

    def _seeded(self, purpose: Draw, round_: int, index: int = 0) -> AbstractContextManager:
        if not self.may_draw:
            return NOTHING
        return Generators(self.feed.device, derived_seed(self.seed, purpose, round_, index))


def _share(samples: int, total: int | None, clients: int) -> float:
    """Where the total is withheld, the clients count alike."""
    return 1 / clients if total is None else samples / total
