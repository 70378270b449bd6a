"""What a run is set against: each client alone, and all data pooled, on rows that none has seen."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from fedlib import algorithms
from fedlib.data import sources
from fedlib.data.dataset import Samples
from fedlib.data.federation import Federation
from fedlib.data.labels import rows_of_each
from fedlib.data.preparation import to_pixels
from fedlib.display import bar
from fedlib.engine.randomness import Draw, derived_seed
from fedlib.ensemble import MEMBERS
from fedlib.errors import InputError
from fedlib.partition import ById
from fedlib.runs.training import Run, train

FOLDS = 5
MOST_ROWS_IN_FOLDS = 50_000
INVERSE_PENALTIES = (0.01, 0.1, 1, 10)  # scikit-learn's C
THUMBNAIL = 8  # the side of an image, as the linear model sees it
MOST_POOLED_STEPS = 10
MOST_CLIENTS_RETRAINED = 20
FEWEST_ROWS_FOR_A_NETWORK = 100


class Answers(NamedTuple):
    """The rows that judge a run."""

    labels: np.ndarray
    owners: np.ndarray
    folds: np.ndarray
    own_prior: np.ndarray  # each class's share of the rows that the owner trained on
    by_way: dict[str, np.ndarray]  # log-probabilities: "federated", "pooled", and each way alone


def uses_folds(federation: Federation) -> bool:
    """Where the test rows were drawn from the clients' own, and training five times is cheap."""
    data = federation.dataset
    drawn = data.held_out or sources.origin(federation.data) == "heart"
    plain = isinstance(federation.partition, ById) and not federation.validation
    cheap = len(data.shape) == 1 and len(data.y_train) + len(data.y_test) <= MOST_ROWS_IN_FOLDS
    return drawn and plain and cheap and federation.names_test_clients


def answers(run: Run, **options: Any) -> Answers:
    """The run's own test rows are the first fold. The `options` go to `train`."""
    if not isinstance(run, Run):
        raise InputError(f"give the run that `train` returned, not a {type(run).__name__}")
    federation = run.federation
    if federation.pooled:
        raise InputError("a pooled run has no clients to judge")
    if federation.names_clients and not federation.names_test_clients:
        raise InputError(
            "each client must be judged on its own rows, but the test set names none of them; "
            "add its clients, or give no test set"
        )
    runs = _with_rivals(run, options)
    each = [_tested(runs, 0)]
    is_crowded = len(federation.sizes) > MOST_CLIENTS_RETRAINED
    if uses_folds(federation) and not is_crowded:
        others = bar(_other_folds(federation, run.seed), "folds", options.get("progress", True))
        for fold, other in enumerate(others, 1):
            again = train(other, run.algorithm, run.recipe, run.seed, **options)
            each.append(_tested(_with_rivals(again, options), fold))
    elif uses_folds(federation) and run.recipe.is_folded:
        each += _out_of_fold(runs)
    *columns, ways = zip(*each, strict=True)
    labels, owners, folds, priors = map(np.concatenate, columns)
    by_way = {way: np.concatenate([own[way] for own in ways]) for way in ways[0]}
    return Answers(labels, owners, folds, priors, by_way)


def _other_folds(federation: Federation, seed: int) -> list[Federation]:
    """Each tests on a quarter of the training rows, and trains on the rest and the test rows."""
    data = federation.dataset
    x = np.concatenate([data.x_train, data.x_test])
    labels = np.r_[data.y_train, data.y_test]
    clients = federation.assignment[0][np.r_[federation.assignment[1], federation.test_owners]]
    samples = Samples(x, labels, clients)
    folds = np.r_[federation.folds(FOLDS - 1, seed), np.full(len(data.y_test), -1)]
    groups = data.groups
    if groups is not None:  # a data set forgets who its test rows are, so a client's stay as one
        groups = np.r_[groups, groups.max() + 1 + federation.test_owners]
    federations = []
    for fold in range(FOLDS - 1):
        held = folds == fold
        for kinds in (labels, clients):  # each needs a row to train on
            held &= np.isin(kinds, kinds[~held])
        if held.any():
            people = None if groups is None else groups[~held]
            parted = data.with_parts(people, train=samples.take(~held), test=samples.take(held))
            federations.append(dataclasses.replace(federation, data=parted, partition=ById()))
    return federations


def _with_rivals(run: Run, options: dict[str, Any]) -> dict[str, Run]:
    federation, recipe = run.federation, run.recipe
    # As many steps as all the clients take between them.
    steps = recipe.local_steps and recipe.local_steps * len(federation.sizes)
    if steps and "local_steps" not in recipe.given:
        steps = min(steps, MOST_POOLED_STEPS)
    pooled = train(
        dataclasses.replace(federation, pooled=True),
        algorithms.default_for(federation, recipe),
        dataclasses.replace(recipe, local_steps=steps),
        run.seed,
        **options,
    )
    runs = {"federated": run, "pooled": pooled}
    is_crowded = len(federation.sizes) > MOST_CLIENTS_RETRAINED
    if recipe.is_folded and is_crowded and federation.sizes.max() < FEWEST_ROWS_FOR_A_NETWORK:
        return runs
    everyone = dataclasses.replace(recipe, participation=1)
    alone = train(federation, algorithms.Alone(), everyone, run.seed, **options)
    return runs | {f"{recipe.model_name} alone": alone}


def _tested(runs: dict[str, Run], fold: int) -> Answers:
    federation, rows = runs["federated"].federation, runs["federated"].tested
    data, owners = federation.dataset, federation.test_owners[rows]
    every = np.arange(len(data.y_train))
    priors, linear = _linear(federation, every, data.tensors[2][rows], owners)
    by_way = {way: run.answers for way, run in runs.items()} | linear
    return Answers(data.y_test[rows], owners, np.full(len(rows), fold), priors, by_way)


def _out_of_fold(runs: dict[str, Run]) -> Iterator[Answers]:
    """The training rows, as the members that held them out have answered them already."""
    federation, seed = runs["federated"].federation, runs["federated"].seed
    data, owners = federation.dataset, federation.assignment[1]
    folds = federation.folds(MEMBERS, derived_seed(seed, Draw.FOLDS))
    found = {way: np.asarray(run.out_of_fold) for way, run in runs.items()}
    answered = ~np.isnan(sum(found.values())).any(1)
    for fold in np.unique(folds[answered]):
        rows, known = np.flatnonzero(answered & (folds == fold)), np.flatnonzero(folds != fold)
        priors, linear = _linear(federation, known, data.tensors[0][rows], owners[rows])
        by_way = {way: own[rows] for way, own in found.items()} | linear
        yield Answers(data.y_train[rows], owners[rows], folds[rows] + 1, priors, by_way)


def _linear(
    federation: Federation, rows: np.ndarray, asked: Tensor, askers: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each asker's prior, and its answers by regressions on its own share of the training rows."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    data, clients = federation.dataset, len(federation.sizes)
    labels, owners = federation.training_labels[rows], federation.assignment[1][rows]
    rng = np.random.default_rng(federation.seed)
    x = _flat(data.tensors[0], federation.noise_levels[federation.assignment[1]], rng)[rows]
    new = _flat(asked, federation.noise_levels[askers], rng)
    is_flag = np.isin(x, (0, 1)).all(0)
    # One imagined row of any class keeps a class that a client never saw from being impossible.
    priors = np.full((len(askers), data.classes), 1 / data.classes)
    counts = np.stack([priors] * len(INVERSE_PENALTIES))
    each = zip(rows_of_each(owners, clients), rows_of_each(askers, clients), strict=True)
    for own, tested in each:
        seen = np.bincount(labels[own], minlength=data.classes)
        priors[tested] += seen
        if not len(tested) or np.count_nonzero(seen) < 2:
            counts[:, tested] += seen
            continue
        mean, deviation = x[own].mean(0), x[own].std(0)
        deviation[is_flag | (np.ptp(x[own], 0) == 0)] = 1  # scaled, a rare flag would drown all
        model = LogisticRegression(warm_start=True, tol=1e-3)
        for found, strength in zip(counts, INVERSE_PENALTIES, strict=True):
            model.C = strength
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.fit((x[own] - mean) / deviation, labels[own])
            said = model.predict_proba((new[tested] - mean) / deviation)
            found[np.ix_(tested, model.classes_)] += len(own) * said
    total = priors.sum(1, keepdims=True)
    names = [f"logistic regression, C={strength}" for strength in INVERSE_PENALTIES]
    return priors / total, dict(zip(names, np.log(counts / total), strict=True))


def _flat(x: Tensor, noise_levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row for each sample, with the noise that its client adds."""
    rows = []
    for start in range(0, len(x), 256):
        batch = to_pixels(x[start : start + 256]).float()
        if noise_levels.any():
            noise = rng.normal(size=batch.shape).T * noise_levels[start : start + 256]
            batch = batch + batch.new_tensor(noise.T)
        if batch.ndim == 4 and batch.shape[-1] > THUMBNAIL:
            batch = F.adaptive_avg_pool2d(batch, THUMBNAIL)
        rows.append(batch.flatten(1).double().numpy())
    return np.concatenate(rows)
