"""The round loop's body: sample clients, train them on lanes, aggregate, score."""

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.base import Client, FedAvg, Tensors
from fedlib.data.federation import Federation
from fedlib.engine import hardware
from fedlib.engine.feed import Draw, Feed, random_stream, torch_seed
from fedlib.engine.lane import Lane, Upload
from fedlib.engine.pool import Pool
from fedlib.engine.probe import check_step_fits, initial_model, new_server, probe
from fedlib.errors import Diverged, InputError, check_count, check_memory
from fedlib.recipe import Recipe
from fedlib.replica import Replica, Snapshot

COMPILE_FROM_STEPS = 500_000  # on a GPU, about where a faster step repays half a minute
MEMORY_SHARE = 0.8
Batches = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Resources:
    """Where and how a run executes. None of it changes the result beyond rounding."""

    device: str | torch.device | None = None
    lanes: int | None = None
    compile: bool | None = None
    spread: bool = True  # a client with most of a round's work may take several cores
    cancel: threading.Event = field(default_factory=threading.Event)


class Simulation:
    """A federation being trained. Use it in a `with` block, which owns the lanes."""

    def __init__(
        self, federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int, using: Resources
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise InputError(f"recipe must be an fl.Recipe, not {type(recipe).__name__}")
        check_count("seed", seed, 0)
        if using.lanes is not None:
            check_count("lanes", using.lanes)
        self.federation, self.algorithm, self.recipe = federation, algorithm, recipe
        self.seed, self.using = seed, using
        self.device = hardware.pick_device(using.device)
        self.sizes = federation.sizes
        self.states: dict[int, Tensors] = {}

    def __enter__(self) -> "Simulation":
        with ExitStack() as stack:
            stack.enter_context(hardware.engine_settings())
            stack.enter_context(torch.enable_grad())
            data, free = self.federation.dataset, hardware.free_memory(self.device)
            if self.device.type == "cuda":
                size = sum(tensor.nbytes for tensor in data.tensors)
                check_memory("the data", size, free, "use a smaller image_size, or the CPU")
            self.model = initial_model(self.recipe, data, self.seed)
            self.feed = Feed(self.federation, self.recipe, self.device)
            self.pool = self._open_lanes()
            stack.callback(self.pool.close)
            self.server = new_server(self.model, self.feed, self.plan)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _open_lanes(self) -> Pool:
        recipe, clients = self.recipe, len(self.sizes)
        plan, needs = probe(self.model, self.algorithm, self.feed)
        cohort = recipe.cohort_size(clients)
        steps = recipe.rounds * recipe.local_epochs * cohort * self.sizes.mean() / recipe.batch_size
        pays = plan.captured and steps >= COMPILE_FROM_STEPS
        compiled = pays if self.using.compile is None else self.using.compile
        self.plan = dataclasses.replace(plan, compiled=bool(compiled))

        free = MEMORY_SHARE * hardware.free_memory(self.device) - 4 * needs.upload
        if needs.client_state:
            trained = len(np.unique([self.cohort(r + 1) for r in range(recipe.rounds)]))
            what = f"{self.algorithm.name}'s state for {trained:,} clients"
            remedy = "use fewer clients or rounds, a smaller model, or a stateless algorithm"
            check_memory(what, trained * needs.client_state, free, remedy)
            free -= trained * needs.client_state
        check_step_fits(needs.lane, free)
        count = int(min(self.using.lanes or hardware.most_lanes(self.device), free // needs.lane))
        lanes = [Lane(self.model, self.algorithm, self.feed, self.plan) for _ in range(count)]
        # While the longest client trains, the other lanes' uploads wait their turn to be summed.
        spare = min(free - count * needs.lane, 2**28)
        return Pool(lanes, 2 * count + int(min(spare // needs.upload, 256)))

    def cohort(self, round_: int, size: int | None = None) -> np.ndarray:
        clients = len(self.sizes)
        rng = random_stream(self.seed, Draw.COHORT, round_)
        return np.sort(rng.choice(clients, size or self.recipe.cohort_size(clients), replace=False))

    def train_round(
        self, size: int | None = None, observe: Callable[[int, Snapshot], None] | None = None
    ) -> float:
        """Run the next round, and return its mean training loss. `observe` sees each upload."""
        server, sizes = self.server, self.sizes
        cohort = self.cohort(server.round + 1, size)
        server.round, server.cohort = server.round + 1, len(cohort)
        # Longest first fills the lanes evenly, and a fixed order makes the sums repeatable.
        order = cohort[np.argsort(-sizes[cohort], kind="stable")].tolist()
        everyone, weights = sizes.sum(), sizes / sizes[cohort].sum()

        def work(lane: Lane, index: int) -> Upload:
            if self.using.cancel.is_set():
                raise KeyboardInterrupt
            batches = self.feed.batches(self.seed, server.round, index, self.plan.lone_ok)
            shares = float(sizes[index] / everyone), float(weights[index])
            state = self.states.get(index, {})
            client = Client(index, self.feed.label_counts(index), *shares, len(batches), state)
            seed = torch_seed(self.seed, Draw.STEP, server.round, index)
            upload = lane.train(client, server, batches, seed)
            if client.state:
                self.states[index] = client.state
            return upload

        spread = self.using.spread and self.device.type == "cpu"
        cores = hardware.most_lanes(self.device) if spread else 1

        def threads(index: int) -> int:
            return max(1, int(cores * weights[index] + 0.25))

        mean, buffers = torch.zeros_like(server.weights), torch.zeros_like(server.buffers)
        sums: Tensors = {}
        counters: list[Tensor] = []
        loss = 0.0
        for index, upload in zip(order, self.pool.map(work, order, threads), strict=True):
            if not math.isfinite(upload.loss):
                raise self.diverged(f"on client {self.federation.label_counts.index[index]}")
            mean.add_(upload.weights, alpha=weights[index])
            buffers.add_(upload.buffers, alpha=weights[index])
            pairs = zip(counters or upload.counters, upload.counters, strict=True)
            counters = [torch.maximum(*pair) for pair in pairs]
            for name, tensor in upload.extras.items():
                sums[name] = sums[name].add_(tensor) if name in sums else tensor.clone()
            loss += weights[index] * upload.loss
            if observe:
                observe(index, Snapshot(upload.weights, upload.buffers))
            hardware.wait(self.device)  # before the lane's stream may reuse this memory
        seed = torch_seed(self.seed, Draw.SERVER, server.round)
        with hardware.drawing_from(torch.Generator(self.device).manual_seed(seed)):
            server.weights = self.algorithm.aggregate(server, mean, sums)
        server.buffers, server.counters = buffers, counters
        if not server.weights.sum().isfinite():
            raise self.diverged("on the server")
        return float(loss)

    def diverged(self, where: str) -> Diverged:
        remedy = f"lower learning_rate={self.recipe.learning_rate}"
        remedy += " or momentum" if self.recipe.momentum else ""
        remedy += ", or set clip_norm" if self.recipe.clip_norm is None else ""
        return Diverged(
            f"{self.algorithm.name} diverged in round {self.server.round}, {where}; {remedy}"
        )

    def test_batches(self, rows: Any = slice(None)) -> Batches:
        size = max(self.recipe.batch_size, 32) * (8 if self.device.type == "cuda" else 2)
        x, y = self.feed.x_test[rows], self.feed.y_test[rows]
        return list(zip(x.split(size), y.split(size), strict=True))

    def score(self, batches: Batches) -> tuple[float, float]:
        """The global model's accuracy and mean loss."""
        chunks = np.array_split(np.arange(len(batches)), min(self.pool.size, len(batches)))
        tasks = [(lambda: self._scored, [batches[i] for i in chunk]) for chunk in chunks]
        accuracy, loss = self._mean(torch.cat(self._score(tasks)), batches)
        return accuracy, loss

    def score_each(self, models: Sequence[Callable[[], Snapshot]], batches: Batches) -> np.ndarray:
        """Rows of accuracy and mean loss. Each model is made only when a lane is ready for it."""
        totals = self._score([(model, batches) for model in models])
        return np.array([self._mean(total, batches) for total in totals])

    def _score(self, tasks: Sequence[tuple[Callable[[], Snapshot], Batches]]) -> list[Tensor]:
        transform, counters = self.algorithm.test_transform(self.server), self.server.counters

        def work(lane: Lane, task: tuple[Callable[[], Snapshot], Batches]) -> Tensor:
            return lane.score(task[0](), counters, transform, task[1])

        return list(self.pool.map(work, tasks))

    def _mean(self, totals: Tensor, batches: Batches) -> list[float]:
        if not totals.isfinite().all():
            raise self.diverged("on the test set")
        return (totals.sum(0) / sum(len(y) for _, y in batches)).tolist()

    @property
    def _scored(self) -> Snapshot:
        return Snapshot(self.algorithm.scored(self.server), self.server.buffers)

    def scored_model(self) -> nn.Module:
        """The scored network, behind whatever was done to its test inputs."""
        replica = Replica(self.model, self.device, self.plan.channels_last)
        replica.load(self._scored, self.server.counters)
        steps = [self.algorithm.test_transform(self.server), self.feed.standardise]
        before = [step for step in steps if step is not None]
        network = replica.export()
        return nn.Sequential(*before, network).cpu().eval() if before else network
