"""Scoring a simulation. Clients predict and tally, and the server merges their tallies."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlib import metrics
from fedlib.algorithms.context import Snapshot
from fedlib.data.labels import rows_of_each
from fedlib.display import NamedTable
from fedlib.engine.fast.planning import CACHED_BYTES
from fedlib.engine.simulation import Simulation
from fedlib.engine.step import Steps, Worker

Item = TypeVar("Item")
Rows = np.ndarray | slice
EVERY_ROW: Rows = slice(None)


def score(simulation: Simulation, rows: Rows = EVERY_ROW) -> dict[str, float]:
    """A row of the history. A personalised run answers each sample with its client's model."""
    if simulation.personal:
        tally = metrics.merge(_tallies(simulation, *predictions_of_clients(simulation)))
    else:  # one model answers all, so they are tallied as if one client held them
        labels = simulation.federation.dataset.y_test[rows]
        predictions = _shared_predictions(simulation, simulation.x_test[rows])
        tally = metrics.tally(labels, predictions, simulation.recipe.metric, simulation.prior)
    return metrics.measure(tally)


def predictions_of_clients(simulation: Simulation) -> tuple[np.ndarray, np.ndarray]:
    """The test samples that have a client, and the log-probabilities of that client's model."""
    owners, x = simulation.federation.test_owners, simulation.x_test_of_clients
    if simulation.personal is None:
        return np.flatnonzero(owners >= 0), _shared_predictions(simulation, x)[owners >= 0]
    broadcast = simulation.server_half.for_scoring()
    each = rows_of_each(owners + 1, len(simulation.sizes) + 1)[1:]

    def predict(worker: Worker, client: int) -> Tensor:
        return simulation.client_half.predict(worker, x[each[client]], broadcast, client)

    tested = [client for client, rows in enumerate(each) if len(rows)]
    rows = np.concatenate(each)
    return np.sort(rows), _on_lanes(simulation, predict, tested)[rows.argsort()]


def by_client(simulation: Simulation, rows: np.ndarray, predictions: np.ndarray) -> pd.DataFrame:
    """A row a client: its sizes, and its metrics on its own test samples."""
    names, owners = simulation.federation.assignment
    tallies = _tallies(simulation, rows, predictions)
    table = NamedTable(list(map(metrics.measure, tallies)), pd.Index(names, name="client"))
    table.insert(0, "train_samples", np.bincount(owners))
    table.insert(1, "test_samples", [tally.samples.sum() for tally in tallies])
    return table


def score_mixtures(
    simulation: Simulation, models: Snapshot, shares: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """The score and the loss of each average of the `models`, with a row of `shares` as weights."""
    labels = simulation.federation.dataset.y_test[rows]
    weights = metrics.sample_weights(labels, simulation.recipe.metric)
    y, worth = (torch.tensor(array).to(simulation.device) for array in (labels, weights))
    x = simulation.x_test[rows]
    constant = (models.buffers == models.buffers[0]).all(0)
    varying = models.buffers.masked_fill(constant, 0)

    def measure(worker: Worker, some: Tensor) -> Tensor:
        buffers = torch.where(constant, models.buffers[0], some @ varying)
        mixtures = Snapshot(some @ models.weights, buffers)
        logits = worker.logits(mixtures, simulation.server.counters, None, x)
        predictions = logits.double().log_softmax(2)
        scores = ((predictions.argmax(2) == y) * worth).sum(1)
        losses = -predictions.gather(2, y.expand(len(some), -1)[..., None]).mean((1, 2))
        return torch.stack([scores, losses], 1)

    at_once = 1
    if simulation.plan.stack > 1:
        activations = min(simulation.plan.scoring_batch, len(rows)) * simulation.needs.sample
        at_once = max(1, CACHED_BYTES // (activations + models.weights[0].nbytes))
    return _on_lanes(simulation, measure, torch.tensor(shares).to(models.weights).split(at_once))


def _tallies(
    simulation: Simulation, rows: np.ndarray, predictions: np.ndarray
) -> list[metrics.Tally]:
    federation, metric = simulation.federation, simulation.recipe.metric
    labels = federation.dataset.y_test[rows]
    each = rows_of_each(federation.test_owners[rows], len(federation.assignment[0]))
    return [metrics.tally(labels[own], predictions[own], metric, simulation.prior) for own in each]


def _shared_predictions(simulation: Simulation, x: Tensor) -> np.ndarray:
    broadcast = simulation.server_half.for_scoring()
    batch = simulation.plan.scoring_batch
    batches_each = math.ceil(len(x) / batch / len(simulation.lanes.workers))

    def predict(worker: Worker, part: Tensor) -> Tensor:
        return simulation.client_half.predict(worker, part, broadcast)

    return _on_lanes(simulation, predict, x.split(batch * batches_each))


def _on_lanes(
    simulation: Simulation, work: Callable[[Worker, Item], Tensor], items: Sequence[Item]
) -> np.ndarray:
    def steps(worker: Worker, item: Item) -> Steps[Tensor]:
        yield
        simulation.check_cancelled()
        return work(worker, item)

    cores = simulation.cores_for(0)
    results = torch.cat(list(simulation.lanes.map(steps, items, lambda _: cores))).cpu()
    if not results.isfinite().all():
        raise simulation.server_half.diverged("on the test set")
    return results.numpy()
