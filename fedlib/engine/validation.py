"""Picking the best round by the log loss of each member on the fold that it holds out."""

from typing import cast

import numpy as np

from fedlib.algorithms.base import is_calibrated
from fedlib.engine.folds import FoldedFeed
from fedlib.engine.scoring import own_predictions
from fedlib.engine.server import Broadcast
from fedlib.engine.simulation import Simulation
from fedlib.engine.state import History
from fedlib.errors import InputError

LEAST_GAIN = 2e-4
SHARE_FITS = 10
COLUMN = "validation_loss"


def validate(simulation: Simulation) -> float:
    """The latest round's loss. The best round is kept."""
    broadcast = simulation.server_half.for_validation()
    rows, predictions = _held_out(simulation, broadcast)
    labels = simulation.federation.training_labels[rows]
    if not is_calibrated(simulation.algorithm):
        predictions = _with_true_shares(predictions, labels)
    loss = -float(predictions[np.arange(len(rows)), labels].mean())
    history = simulation.state.history
    if best_round([*history, {COLUMN: loss}]) > len(history):
        simulation.server_half.best["weights"] = broadcast.weights
        simulation.client_half.best.update(simulation.client_half.kept)
    return loss


def best_round(history: History) -> int:
    best, least = 0, np.inf
    for round_, row in enumerate(history, 1):
        if row.get(COLUMN, np.inf) < least - LEAST_GAIN:
            best, least = round_, row[COLUMN]
    return best


def has_stalled(history: History, patience: int | None) -> bool:
    """A run that has been improving for long gets a third of that time more."""
    return patience is not None and len(history) >= best_round(history) * 4 // 3 + patience


def out_of_fold(simulation: Simulation) -> np.ndarray:
    """Each training row's log-probabilities, by the member that held it out. NaN if none did."""
    rows, predictions = _held_out(simulation, simulation.server_half.for_scoring(), every=True)
    whole = np.full((len(simulation.feed.y), simulation.feed.classes), np.nan)
    whole[rows] = predictions
    return whole


def _with_true_shares(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A loss may favour a class on purpose, which must not count against it."""
    counts = np.bincount(labels, minlength=predictions.shape[1])
    for _ in range(SHARE_FITS):
        predictions = predictions + np.log((counts + 0.5) / (np.exp(predictions).sum(0) + 0.5))
        predictions -= np.logaddexp.reduce(predictions, 1, keepdims=True)
    return predictions


def _held_out(
    simulation: Simulation, broadcast: Broadcast, every: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    feed = cast(FoldedFeed, simulation.feed)
    rows, owners = feed.held_out(every)
    if not len(rows):
        raise InputError(
            "no client has rows of two people to validate on; name a model, such as 'mlp'"
        )
    predictions = own_predictions(
        simulation, broadcast, feed.x[feed.to_device(rows)], owners, apart=True
    )
    return rows[rows >= 0], predictions[rows >= 0]
