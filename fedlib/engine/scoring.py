"""Scoring: the run's model on the test set, each client's on its own samples, or many at once."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlib import metrics
from fedlib.data.labels import rows_of_each
from fedlib.display import NamedTable
from fedlib.engine import hardware
from fedlib.engine.fast.lanes import Steps
from fedlib.engine.replica import Replica, Snapshot, check_flat
from fedlib.engine.simulation import Simulation
from fedlib.engine.step import Lane
from fedlib.runs.model import Model

CACHED_BYTES = 2**21  # of a batch's activations
# A way to make some models, each a row, with their counters; and the samples to give them.
Task = tuple[Callable[[], tuple[Snapshot, list[Tensor]]], Tensor]


def batch_size(simulation: Simulation) -> int:
    least = max(simulation.recipe.batch_size, 32)
    if simulation.device.type == "cuda":
        return 20 * least
    return max(
        2 * least,
        0 if simulation.plan.random_eval else CACHED_BYTES // (simulation.needs.sample + 64),
    )


def _run(
    simulation: Simulation, tasks: Sequence[Task], reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    transform, size = simulation.algorithm.test_transform(simulation.server), batch_size(simulation)

    def work(lane: Lane, task: Task) -> Steps[Tensor]:
        yield
        if simulation.using.cancel.is_set():
            raise KeyboardInterrupt
        return reduce(
            lane.logits(*task[0](), transform, list(task[1].split(size))).double().log_softmax(2)
        )

    found = torch.cat(list(simulation.backend.map(work, tasks))).cpu()
    if not found.isfinite().all():
        raise simulation.diverged("on the test set")
    return found


def scored(simulation: Simulation) -> Snapshot:
    server = simulation.server
    weights = check_flat("scored", simulation.algorithm.scored(server), server.weights)
    return Snapshot(weights, server.buffers)


def answers(simulation: Simulation, x: Tensor) -> np.ndarray:
    """The global model's log-probabilities."""
    model, size = Snapshot(*(part[None] for part in scored(simulation))), batch_size(simulation)
    each = size * -(-len(x) // (size * len(simulation.backend.lanes)))
    tasks = [(lambda: (model, simulation.server.counters), part) for part in x.split(each)]
    return _run(simulation, tasks, lambda found: found[0]).numpy()


def answers_of_clients(simulation: Simulation) -> tuple[np.ndarray, np.ndarray]:
    """The test samples that have a client, and the log-probabilities of that client's model."""
    owners, x = simulation.federation.test_owners, simulation.feed.x_test_of_clients
    personal, shared = simulation.personal, scored(simulation)
    if personal is None:
        return np.flatnonzero(owners >= 0), answers(simulation, x)[owners >= 0]

    def task(client: int, rows: np.ndarray) -> Task:
        def make() -> tuple[Snapshot, list[Tensor]]:
            own = simulation.state.personal.get(client)
            hardware.share((own or {}).values())
            model, counters = personal.put(own, shared, simulation.server.counters)
            return Snapshot(model.weights[None], model.buffers[None]), counters

        return make, x[rows]

    each = rows_of_each(owners + 1, len(simulation.sizes) + 1)[1:]
    tasks = [task(client, rows) for client, rows in enumerate(each) if len(rows)]
    rows = np.concatenate(each)
    return np.sort(rows), _run(simulation, tasks, lambda found: found[0]).numpy()[rows.argsort()]


def score(simulation: Simulation, rows: Any = slice(None)) -> dict[str, float]:
    """A row of the history. A personalised run answers each sample with its client's model."""
    if simulation.personal:
        rows, found = answers_of_clients(simulation)
    else:
        found = answers(simulation, simulation.feed.x_test[rows])
    return metrics.measure(
        simulation.federation.dataset.y_test[rows], found, simulation.recipe.metric
    )


def by_client(simulation: Simulation, rows: np.ndarray, found: np.ndarray) -> pd.DataFrame:
    """A row a client: its sizes, and its metrics on its own test samples."""
    federation, metric = simulation.federation, simulation.recipe.metric
    (names, owners), labels = federation.assignment, federation.dataset.y_test[rows]
    each = rows_of_each(federation.test_owners[rows], len(names))
    scores = [metrics.measure(labels[own], found[own], metric) if len(own) else {} for own in each]
    table = NamedTable(scores, pd.Index(names, name="client"))
    table.insert(0, "train_samples", np.bincount(owners))
    table.insert(1, "test_samples", list(map(len, each)))
    return table


def score_mixtures(
    simulation: Simulation, models: Snapshot, shares: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """The score and the loss of each average of the `models`, with a row of `shares` as weights."""
    feed, labels = simulation.feed, simulation.federation.dataset.y_test[rows]
    weights = torch.tensor(metrics.sample_weights(labels, simulation.recipe.metric)).to(feed.device)
    x, y, counters = feed.x_test[rows], feed.y_test[rows], simulation.server.counters
    constant = (models.buffers == models.buffers[0]).all(0)
    varying = models.buffers.masked_fill(constant, 0)

    def task(part: Tensor) -> Task:
        def make() -> tuple[Snapshot, list[Tensor]]:
            buffers = torch.where(constant, models.buffers[0], part @ varying)
            return Snapshot(part @ models.weights, buffers), counters

        return make, x

    def reduce(found: Tensor) -> Tensor:
        losses = -found.gather(2, y.expand(len(found), -1)[..., None]).mean((1, 2))
        return torch.stack([((found.argmax(2) == y) * weights).sum(1), losses], 1)

    each = (
        min(batch_size(simulation), len(rows)) * simulation.needs.sample + models.weights[0].nbytes
    )
    at_once = 1 if simulation.plan.stack == 1 else max(1, CACHED_BYTES // each)
    parts = torch.tensor(shares).to(models.weights).split(at_once)
    return _run(simulation, [task(part) for part in parts], reduce).numpy()


def trained_model(simulation: Simulation) -> Model:
    """The scored network, behind whatever was done to its test inputs."""
    server, data, personal = simulation.server, simulation.federation.dataset, simulation.personal
    replica = Replica(simulation.model, simulation.device)
    replica.load(scored(simulation), server.counters)
    steps = [simulation.algorithm.test_transform(server), simulation.feed.standardise]
    model = (
        Model(*(copy.deepcopy(step) for step in steps if step is not None), replica.export())
        .cpu()
        .eval()
    )
    model.class_names, model.preparation = data.class_names, data.preparation
    model.integers = simulation.feed.x.dtype == torch.int64
    if personal:
        own = {index: personal.by_name(kept) for index, kept in simulation.state.personal.items()}
        names = simulation.federation.assignment[0]
        model.personal = {str(name): own.get(index, {}) for index, name in enumerate(names)}
    return model
