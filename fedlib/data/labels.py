"""Labels and clients' ids: what they are called, and how they are numbered."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib.errors import InputError

UNLABELLED = -1


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def as_name(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value.decode() if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def as_column(name: str, values: Any) -> np.ndarray:
    """Labels or client ids as integers where they are whole numbers, and as text otherwise."""
    column = to_numpy(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise InputError(f"{name} must hold one value a sample, but has shape {column.shape}")
    if pd.isna(column).any():
        raise InputError(f"{name} has a missing value (NaN) in row {pd.isna(column).argmax()}")
    if column.dtype.kind in "OSU":
        positions, distinct = pd.factorize(column)
        names = np.array([as_name(value) for value in distinct], str)
        whole = all(n == "-1" or n.isdecimal() and str(int(n)) == n and len(n) < 19 for n in names)
        return (names.astype(np.int64) if whole else names)[positions]
    if column.dtype.kind == "f" and not (np.isfinite(column) & (column == column.round())).all():
        raise InputError(f"{name} must hold whole numbers or names, not fractions")
    return column.astype(np.int64)


def is_labelled(labels: np.ndarray) -> np.ndarray:
    return labels != (UNLABELLED if labels.dtype.kind == "i" else str(UNLABELLED))


def encode(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and each row's position among them."""
    positions, values = pd.factorize(column, sort=True)
    return np.asarray(values, column.dtype), positions.astype(np.int64)


def positions_in(known: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Each row's position among the known values, by name; −1 for a stranger."""
    values, positions = encode(column)
    return pd.Index(known.astype(str)).get_indexer(values.astype(str))[positions].astype(np.int64)


def rows_of_each(positions: np.ndarray, groups: int) -> list[np.ndarray]:
    ends = np.bincount(positions, minlength=groups).cumsum()
    return np.split(positions.argsort(kind="stable"), ends[:-1])


def name_classes(values: np.ndarray, names: Sequence[str] | None) -> tuple[str, ...]:
    """Numbers take their names from the list. Text is its own name."""
    own = tuple(map(str, values))
    if names is None:
        return own
    given = tuple(map(as_name, names))
    if values.dtype.kind == "i" and values[0] >= 0 and values[-1] < len(given):
        return tuple(given[value] for value in values)
    if set(own) <= set(given):
        return own
    if values.dtype.kind != "i":
        raise InputError(f"the label {min(set(own) - set(given))!r} is not among the class_names")
    if len(given) != len(values):
        raise InputError(f"class_names has {len(given)} names for {len(values)} classes")
    return given


def under_one_list(parts: Sequence[tuple[Any, Any]]) -> tuple[list[np.ndarray], list[str] | None]:
    """Parts' labels, each with its own list of class names or None, numbered by one list."""
    labels = [as_column("the labels", column) for column, _ in parts]
    lists = [None if names is None else list(map(as_name, names)) for _, names in parts]
    given = [names for names in lists if names is not None]
    if not given:
        return labels, None
    if given.count(given[0]) == len(given) and all(column.dtype.kind == "i" for column in labels):
        return labels, given[0]
    return _under_merged_list(list(map(_by_name, labels, lists)), given)


def _by_name(labels: np.ndarray, names: list[str] | None) -> np.ndarray:
    if labels.dtype.kind != "i" or not is_labelled(labels).any():
        return labels
    if names is None or labels.max() >= len(names):
        raise InputError("the splits name their classes differently, and one has no names")
    return np.array([*names, UNLABELLED], str)[labels]


def _under_merged_list(
    labels: list[np.ndarray], given: list[list[str]]
) -> tuple[list[np.ndarray], list[str]]:
    merged = [name for names in given for name in names]
    merged += [str(name) for column in labels for name in np.unique(column[is_labelled(column)])]
    merged = list(dict.fromkeys(merged))
    return [positions_in(np.array(merged), column) for column in labels], merged
