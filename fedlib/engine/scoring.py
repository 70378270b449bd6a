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
from fedlib.engine.server import Broadcast
from fedlib.engine.simulation import Simulation
from fedlib.engine.step import Steps, Worker

Item = TypeVar("Item")
Rows = np.ndarray | slice
EVERY_ROW: Rows = slice(None)


def score(simulation: Simulation, rows: Rows = EVERY_ROW) -> dict[str, float]:
    """A row of the history. A personalised run answers each sample with its client's model."""
    if _answers_by_client(simulation):
        owners = simulation.federation.test_owners
        predictions = _own_predictions(simulation)
        strangers, *tallies = _tallies(simulation, owners + 1, predictions)
        if simulation.personal and simulation.personal.only_offsets:
            tallies.append(strangers)
        tally = metrics.merge(tallies)
    else:  # one model answers all, so they are tallied as if one client held them
        labels = simulation.federation.dataset.y_test[rows]
        predictions = _shared_predictions(simulation, simulation.x_test[rows])
        tally = metrics.tally(labels, predictions, simulation.recipe.metric, simulation.prior)
    measured = metrics.measure(tally)
    if np.count_nonzero(tally.samples) < 2:  # always answering that class would score 100%
        measured["balanced_accuracy"] = math.nan
    return measured


def predictions_of_clients(simulation: Simulation) -> tuple[np.ndarray, np.ndarray]:
    """The test samples that have a client, and the log-probabilities of that client's model."""
    rows = np.flatnonzero(simulation.federation.test_owners >= 0)
    if _answers_by_client(simulation):
        return rows, _own_predictions(simulation)[rows]
    return rows, _shared_predictions(simulation, simulation.x_test_of_clients)[rows]


def by_client(simulation: Simulation, rows: np.ndarray, predictions: np.ndarray) -> pd.DataFrame:
    """A row a client: its sizes, and its metrics on its own test samples."""
    names, owners = simulation.federation.assignment
    tested = simulation.federation.test_owners[rows]
    tallies = _tallies(simulation, tested, predictions, rows)[: len(names)]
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
    prior = np.ones(1) if simulation.prior is None else simulation.prior
    log_prior = torch.tensor(prior).log().to(simulation.device)
    constant = (models.buffers == models.buffers[0]).all(0)
    varying = models.buffers.masked_fill(constant, 0)

    def measure(worker: Worker, some: Tensor) -> Tensor:
        buffers = torch.where(constant, models.buffers[0], some @ varying)
        mixtures = Snapshot(some @ models.weights, buffers)
        logits = worker.logits(mixtures, simulation.server.counters, None, x)
        predictions = logits.double().log_softmax(2)
        scores = (((predictions - log_prior).argmax(2) == y) * worth).sum(1)
        losses = -predictions.gather(2, y.expand(len(some), -1)[..., None]).mean((1, 2))
        return torch.stack([scores, losses], 1)

    at_once = 1
    if simulation.plan.stack > 1:
        activations = min(simulation.plan.scoring_batch, len(rows)) * simulation.needs.sample
        at_once = max(1, CACHED_BYTES // (activations + models.weights[0].nbytes))
    return _on_lanes(simulation, measure, torch.tensor(shares).to(models.weights).split(at_once))


def _answers_by_client(simulation: Simulation) -> bool:
    """Test samples that were dealt out by their classes would tell a site's offsets the answer."""
    if simulation.personal is None:
        return False
    return simulation.federation.names_test_clients or not simulation.personal.only_offsets


def _tallies(
    simulation: Simulation, owners: np.ndarray, predictions: np.ndarray, rows: Rows = EVERY_ROW
) -> list[metrics.Tally]:
    labels, metric = simulation.federation.dataset.y_test[rows], simulation.recipe.metric
    each = rows_of_each(owners, len(simulation.federation.assignment[0]) + 1)
    return [metrics.tally(labels[own], predictions[own], metric, simulation.prior) for own in each]


def own_predictions(
    simulation: Simulation, broadcast: Broadcast, x: Tensor, owners: np.ndarray, **options: bool
) -> np.ndarray:
    """Each sample's log-probabilities by its owner's model. The owner −1 has the shared one."""
    half, personal, size = (
        simulation.client_half,
        simulation.personal,
        simulation.plan.scoring_batch,
    )
    offsets = half.offsets(broadcast) if personal and personal.only_offsets else None
    groups = [np.arange(len(owners))]  # where clients differ by offsets alone, they go together
    if personal and offsets is None:
        groups = rows_of_each(owners + 1, len(simulation.sizes) + 1)
    batches = [rows[start : start + size] for rows in groups for start in range(0, len(rows), size)]

    def predict(worker: Worker, rows: np.ndarray) -> Tensor:
        if offsets is None:
            return half.predict(worker, x[rows], broadcast, owners[rows[0]], **options)
        return half.predict(worker, x[rows], broadcast, offsets=offsets[owners[rows]], **options)

    return _on_lanes(simulation, predict, batches)[np.concatenate(batches).argsort()]


def _own_predictions(simulation: Simulation) -> np.ndarray:
    broadcast, owners = simulation.server_half.for_scoring(), simulation.federation.test_owners
    return own_predictions(simulation, broadcast, simulation.x_test_of_clients, owners)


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
