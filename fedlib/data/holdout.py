"""Drawing samples to score on: from every class and client, and no copy of a training row."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.labels import encode
from fedlib.errors import InputError

SHARE = 0.2


def _ranks(groups: np.ndarray) -> np.ndarray:
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def stratified(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows, ascending, in which each class keeps its share as nearly as it can."""
    order = rng.permutation(len(labels))
    quantile = (_ranks(labels[order]) + 0.5) / np.bincount(labels)[labels[order]]
    return np.sort(order[np.argsort(quantile, kind="stable")[:count]])


def _from_every_client(labels: np.ndarray, owners: np.ndarray, rng: Any) -> np.ndarray:
    strata = encode(owners * (labels.max() + 1) + labels)[1]
    order, sizes = rng.permutation(len(labels)), np.bincount(strata)
    quantile = (_ranks(strata[order]) + rng.random(len(sizes))[strata[order]]) / sizes[
        strata[order]
    ]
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

    Rows with the same number in `groups` stay on one side.
    """
    groups = np.arange(len(labels)) if groups is None else pd.factorize(groups)[0]
    first, rng = np.unique(groups, return_index=True)[1], np.random.default_rng(seed)
    held = np.zeros(len(first), bool)
    if owners is None:
        held[stratified(labels[first], max(1, round(SHARE * len(first))), rng)] = True
    else:
        owners = encode(owners)[1]
        held[_from_every_client(labels[first], owners[first], rng)] = True
    for kinds in (labels,) if owners is None else (labels, owners):
        values, rows = np.unique(kinds, return_index=True)
        held[groups[rows[~np.isin(values, kinds[~held[groups]])]]] = False
    if not held.any():
        raise InputError(f"{len(first)} distinct samples are too few to hold some out for scoring")
    return held[groups]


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
