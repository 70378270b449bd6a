"""The samples on which trials are judged: one hold-out, or folds where that would be too small."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fedlib import metrics
from fedlib.data import holdout
from fedlib.data.dataset import Dataset
from fedlib.data.federation import Federation
from fedlib.partition import ById, Noise
from fedlib.recipe import Recipe

FOLDS = 5
FEW = 200  # validation samples; where classes are uneven, a common class counts for less


class Fold(NamedTuple):
    federation: Federation  # it holds no test sample
    people: np.ndarray  # for each sample that it judges, a number that a person's samples share


def folds(federation: Federation, recipe: Recipe) -> list[Fold]:
    whole = dataclasses.replace(federation, validation=False).reread(federation.source)
    data = whole.dataset
    if "validation" in data.parts:
        return [Fold(federation, np.arange(len(federation.dataset.y_test)))]
    people = np.arange(len(data.y_train)) if data.groups is None else data.groups
    if recipe.is_folded:  # its members judge every training sample, so any will do as a test set
        samples = data.parts["train"]
        untested = data.with_parts(data.groups, train=samples, test=samples.take(np.arange(2)))
        if whole.names_clients:
            return [Fold(_on(whole, untested), people)]
        return [Fold(dataclasses.replace(whole, data=untested), people)]
    names, owners = whole.assignment
    weights = metrics.sample_weights(federation.dataset.y_test, recipe.metric)
    if 1 / (weights @ weights) > FEW:
        held = holdout.hold_out(data.y_train, owners, data.together(), whole.seed)  # as it drew
        return [Fold(federation, people[held])]
    samples = data.parts["train"]._replace(clients=names[owners])
    dealt = whole.folds(FOLDS, whole.seed)
    found = []
    for fold in range(FOLDS):
        held = dealt == fold
        for kinds in (data.y_train, owners):  # each class and client keeps something to train on
            held &= np.isin(kinds, kinds[~held])
        if held.any():
            part = data.with_parts(train=samples.take(~held), test=samples.take(held))
            found.append(Fold(_on(whole, part), people[held]))
    return found


def _on(federation: Federation, data: Dataset) -> Federation:
    """On other data, which names its own clients."""
    given = federation.partition
    partition = Noise(given.sigma, ById()) if isinstance(given, Noise) else ById()
    return dataclasses.replace(federation, data=data, partition=partition)
