"""Drawing samples to score on: from every class and client, and no copy of a training row."""

import hashlib
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.labels import encode, rows_of_each
from fedlib.errors import InputError, check_count

SHARE = 0.2


def _ranks(groups: np.ndarray) -> np.ndarray:
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def stratified(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows, ascending, in which each class keeps its share as nearly as it can."""
    order = rng.permutation(len(labels))
    quantile = (_ranks(labels[order]) + 0.5) / np.bincount(labels)[labels[order]]
    return np.sort(order[np.argsort(quantile, kind="stable")[:count]])


def _from_every_client(
    labels: np.ndarray, owners: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    strata = encode(owners * (labels.max() + 1) + labels)[1]
    order = rng.permutation(len(labels))
    sizes = np.bincount(strata)
    offsets = rng.random(len(sizes))
    quantile = (_ranks(strata[order]) + offsets[strata[order]]) / sizes[strata[order]]
    order = order[np.argsort(quantile, kind="stable")]
    shares = np.maximum(1, np.round(SHARE * np.bincount(owners)))
    return order[_ranks(owners[order]) < shares[owners[order]]]


def hold_out(
    labels: np.ndarray,
    owners: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    seed: int = 0,
) -> np.ndarray:
    """A mask of a fifth of the rows, which leaves every class and client something to train on.

    Rows with the same number in `groups` stay on one side. A class that two groups hold is tested.
    """
    groups = np.arange(len(labels)) if groups is None else pd.factorize(groups)[0]
    first = np.unique(groups, return_index=True)[1]
    rng = np.random.default_rng(seed)
    held = np.zeros(len(first), bool)
    if owners is None:
        held[stratified(labels[first], max(1, round(SHARE * len(first))), rng)] = True
    else:
        owners = encode(owners)[1]
        held[_from_every_client(labels[first], owners[first], rng)] = True
    for untested in np.setdiff1d(labels, labels[held[groups]]):
        holders = np.unique(groups[labels == untested])
        if len(holders) > 1:
            held[rng.choice(holders)] = True
    for kinds in (labels,) if owners is None else (labels, owners):
        values, rows = np.unique(kinds, return_index=True)
        held[groups[rows[~np.isin(values, kinds[~held[groups]])]]] = False
    if not held.any():
        raise InputError(
            f"{len(first)} people or distinct samples are too few to hold some out for scoring, "
            "and leave each client and class some to train on; give a test set"
        )
    return held[groups]


def folds(
    labels: np.ndarray,
    owners: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    count: int = 5,
    seed: int = 0,
) -> np.ndarray:
    """Each row's fold, from 0. A group stays together, and each client's classes are spread evenly.

    A client's folds depend on its own rows alone, so a site can deal them by itself. A group that
    has rows at several clients is dealt by the first.
    """
    check_count("the number of folds", count, 2)
    groups = np.arange(len(labels)) if groups is None else pd.factorize(groups)[0]
    _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    names, clients = encode(np.zeros(len(first), int) if owners is None else owners[first])
    dealt = np.empty(len(first), int)
    for own in rows_of_each(clients, len(names)):
        rng = np.random.default_rng([seed, *labels[first[own[:32]]]])
        order = np.lexsort((rng.random(len(own)), sizes[own], labels[first[own]]))
        dealt[own[order]] = (rng.integers(count) + np.arange(len(own))) % count
    return dealt[groups]


def linked(ids: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, shared by rows that any chain of ids links. −1 is no id."""
    from scipy import sparse

    rows = np.arange(len(ids[0]))
    firsts = []
    for own in ids:
        _, first, positions = np.unique(own, return_index=True, return_inverse=True)
        firsts.append(np.where(own < 0, rows, first[positions]))
    links = np.tile(rows, len(ids)), np.concatenate(firsts)
    graph = sparse.coo_array((np.ones(len(links[0])), links), (len(rows), len(rows)))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def warn_of_shared_people(groups: np.ndarray, split: np.ndarray) -> None:
    for first, second in itertools.combinations(("train", "validation", "test"), 2):
        if shared := np.isin(groups[split == second], groups[split == first]).sum():
            text = f"{shared:,} of the given {second} rows share an id with a {first} row"
            warnings.warn(f"{text}; if they are the same people, scores are too high", stacklevel=2)


def copies(x: np.ndarray | pd.DataFrame) -> np.ndarray | None:
    """A number for each row, shared by its copies. None if rows repeat only as chance has it."""
    if isinstance(x, pd.DataFrame):
        hashes: Any = pd.util.hash_pandas_object(x, index=False)
        sample = x.iloc[:: 1 + len(x) // 2000]
    else:
        flat = np.ascontiguousarray(x).reshape(len(x), -1)
        hashes = np.array([hashlib.blake2b(row, digest_size=8).digest() for row in flat], object)
        sample = pd.DataFrame(flat[:: 1 + len(x) // 2000, :: 1 + flat.shape[1] // 256])
    groups, distinct = pd.factorize(hashes)
    if len(distinct) == len(x):
        return None
    # Sex, ward and age band repeat in different people. Holding out whole patterns of those would
    # test only on what training never saw.
    agree = [(c.value_counts(True, dropna=False) ** 2).sum() for _, c in sample.items()]
    return groups if len(distinct) * np.prod(agree) < 0.1 else None
