"""The samples on which trials are judged: one hold-out, or five folds where that is too small."""

import dataclasses

import numpy as np

from fedlib import metrics
from fedlib.data import holdout
from fedlib.data.federation import Federation
from fedlib.partition import ById, Noise

FOLDS = 5
FEW = 200  # validation samples, counting those of a common class for less where classes are uneven


def folds(federation: Federation, metric: str) -> tuple[list[Federation], np.ndarray | None]:
    """Federations that score on validation data, and the person of each sample that they score."""
    whole = dataclasses.replace(federation, validation=False).reread(federation.source)
    data = whole.dataset
    if "validation" in data.parts:
        return [federation], None
    weights = metrics.sample_weights(federation.dataset.y_test, metric)
    names, owners = whole.assignment
    if 1 / (weights @ weights) > FEW:
        if data.groups is None:
            return [federation], None
        held = holdout.hold_out(data.y_train, names[owners], data.groups, federation.seed)
        return [federation], data.groups[held]
    dealt = whole.folds(FOLDS, federation.seed)
    masks = [_sparing(dealt == fold, data.y_train, owners) for fold in range(FOLDS)]
    masks = [held for held in masks if held.any()]
    groups = None if data.groups is None else np.hstack([data.groups[held] for held in masks])
    return [scored_on(whole, ~held, held) for held in masks], groups


def _sparing(held: np.ndarray, labels: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Without the samples of any class or client that would have nothing left to train on."""
    return held & np.isin(labels, labels[~held]) & np.isin(owners, owners[~held])


def scored_on(federation: Federation, trained: np.ndarray, scored: np.ndarray) -> Federation:
    """The same clients, with some of their training samples to train on, and some to score."""
    data = federation.dataset
    names, owners = federation.assignment
    samples = data.parts["train"]._replace(clients=names[owners])
    groups = None if data.groups is None else data.groups[trained]
    part = data.with_parts(groups, train=samples.take(trained), test=samples.take(scored))
    given = federation.partition
    partition = Noise(given.sigma, ById()) if isinstance(given, Noise) else ById()
    return dataclasses.replace(federation, data=part, partition=partition)
