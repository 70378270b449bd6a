"""Labelled samples in memory, checked once."""

import unicodedata
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch

from fedlib.errors import InputError, check_memory
from fedlib.identity import array_digest

HELD_OUT_SHARE = 0.2


class Dataset:
    """Training and test samples, from NumPy arrays or tensors.

    uint8 arrays are images, N×H×W or N×H×W×C. Float arrays go to the model as they are.
    Labels may be any integers or strings; they become 0…C−1 in the order of `class_names`.
    `clients` names each training sample's owner. Without a test set, a fifth of each class is
    held out. The arrays are copied, unless `copy=False` promises that they will not change.
    """

    def __init__(
        self,
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        clients: Any = None,
        copy: bool = True,
    ) -> None:
        if (x_test is None) != (y_test is None):
            raise InputError("give both x_test and y_test, or neither")
        x, labels = _samples("x_train", x_train, copy), as_column("y_train", y_train)
        _check_lengths("x_train", x, "y_train", labels)
        owners = None if clients is None else as_column("clients", clients)
        if owners is not None:
            _check_lengths("x_train", x, "clients", owners)
        values, y = encode(labels)
        if len(values) < 2:
            raise InputError("y_train holds one class; classification needs at least two")
        self.class_names = _class_names(values, class_names)

        # Which of the given rows are trained on; None when the user brought a test set.
        self.kept_rows: np.ndarray | None = None
        if x_test is None:
            held = hold_out(y, owners)
            self.kept_rows = ~held
            x, y, test, test_y = x[~held], y[~held], x[held], y[held]
            owners = None if owners is None else owners[~held]
        else:
            test, test_labels = _samples("x_test", x_test, copy), as_column("y_test", y_test)
            _check_lengths("x_test", test, "y_test", test_labels)
            test_y = pd.Index(values).get_indexer(test_labels)
            if (test_y < 0).any():
                stranger = str(test_labels[test_y < 0][0])
                raise InputError(f"the test set has a class {stranger!r} that training lacks")
            if (x.dtype, x.shape[1:]) != (test.dtype, test.shape[1:]):
                raise InputError(
                    f"x_train holds {x.dtype} samples of shape {x.shape[1:]}, "
                    f"but x_test {test.dtype} of shape {test.shape[1:]}"
                )
        self.clients = owners
        self.tensors = tuple(map(torch.from_numpy, (x, y, test, test_y.astype(np.int64))))
        self.name = "arrays"
        self._expose()
        self.tell_of_hold_out()

    def tell_of_hold_out(self) -> None:
        if self.kept_rows is not None:
            held = f"{len(self.y_test):,} of {len(self.kept_rows):,} samples"
            warnings.warn(f"no test set was given: {held} are held out as one", stacklevel=3)

    def _expose(self) -> None:
        # Read-only, so that the digest stays true.
        arrays = [tensor.numpy() for tensor in self.tensors]
        for array in arrays:
            array.flags.writeable = False
        self.x_train, self.y_train, self.x_test, self.y_test = arrays

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[:2] not in ("x_", "y_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._expose()

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def is_images(self) -> bool:
        return self.x_train.dtype == np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample, as the model reads it: C×H×W for images."""
        shape = self.x_train.shape[1:]
        return (shape[2], *shape[:2]) if self.is_images else shape

    @cached_property
    def digest(self) -> str:
        owners = [] if self.clients is None else [encode(self.clients)[1]]
        return array_digest(self.x_train, self.y_train, self.x_test, self.y_test, *owners)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self.y_train):,} training and {len(self.y_test):,} "
            f"{'test' if self.kept_rows is None else 'held-out'} samples of "
            f"{'×'.join(map(str, self.shape))}, {self.classes} classes)"
        )


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def as_column(name: str, values: Any) -> np.ndarray:
    """Labels or client ids as integers where they are whole numbers, and as text otherwise."""
    column = _to_numpy(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.ndim != 1:
        raise InputError(f"{name} must hold one value a sample, but has shape {column.shape}")
    if pd.isna(column).any():
        raise InputError(f"{name} has a missing value (NaN) in row {pd.isna(column).argmax()}")
    if column.dtype.kind in "OSU":
        texts = (item.decode() if isinstance(item, bytes) else str(item) for item in column)
        column = np.array([unicodedata.normalize("NFC", text).strip() for text in texts], str)
        if not all(text.isdecimal() and str(int(text)) == text for text in np.unique(column)):
            return column
    elif column.dtype.kind == "f" and not (np.isfinite(column) & (column == column.round())).all():
        raise InputError(f"{name} must hold whole numbers or names, not fractions")
    return column.astype(np.int64)


def encode(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order, and each row's position among them."""
    values, positions = np.unique(column, return_inverse=True)
    return values, positions.astype(np.int64)


def stratified(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows, ascending, in which each class keeps its share as nearly as it can."""
    order = rng.permutation(len(labels))
    rank = pd.Series(order).groupby(labels[order]).cumcount().to_numpy()
    quantile = (rank + 0.5) / np.bincount(labels)[labels[order]]
    return np.sort(order[np.argsort(quantile, kind="stable")[:count]])


def hold_out(labels: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
    """A mask of test rows that leaves every class and every client something to train on."""
    count = max(1, round(HELD_OUT_SHARE * len(labels)))
    held = np.zeros(len(labels), bool)
    held[stratified(labels, count, np.random.default_rng(0))] = True
    for groups in (labels,) if owners is None else (labels, owners):
        values, first = np.unique(groups, return_index=True)
        held[first[~np.isin(values, groups[~held])]] = False
    if not held.any():
        raise InputError(f"{len(labels)} samples are too few to hold out a test set")
    return held


def as_samples(name: str, values: Any) -> np.ndarray:
    """uint8 N×H×W×C images, or floats of any shape."""
    try:
        x = _to_numpy(values)
    except ValueError as error:
        raise InputError(f"the samples of {name} differ in shape") from error
    if x.ndim < 2 or not x.size:
        raise InputError(f"{name} must hold samples along its first axis, but has shape {x.shape}")
    if x.dtype.kind == "f":
        return x
    if x.dtype != np.uint8 or x.ndim not in (3, 4):
        raise InputError(
            f"{name} is {x.dtype} of shape {x.shape}: give images as uint8, N×H×W or N×H×W×C, "
            "and anything else as float32"
        )
    if x.ndim == 3:
        return x[..., None]
    return x.transpose(0, 2, 3, 1) if x.shape[1] in (1, 3) and x.shape[3] > 4 else x


def check_fits(what: str, size: float) -> None:
    remedy = "use fewer samples, or a smaller image_size"
    check_memory(what, size, psutil.virtual_memory().available, remedy)


def _samples(name: str, values: Any, copy: bool) -> np.ndarray:
    x = as_samples(name, values)
    dtype = np.dtype(np.uint8 if x.dtype == np.uint8 else np.float32)
    if copy:
        check_fits(name, x.size * dtype.itemsize)
    x = np.array(x, dtype, order="C", copy=copy or not x.flags.writeable or None)
    if dtype == np.float32 and not np.isfinite([x.min(), x.max()]).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise InputError(f"{name} has a NaN or infinite value in row {row}")
    return x


def _check_lengths(name: str, x: np.ndarray, other: str, column: np.ndarray) -> None:
    if len(x) != len(column):
        raise InputError(f"{name} has {len(x):,} rows, but {other} has {len(column):,}")


def _class_names(values: np.ndarray, names: Sequence[str] | None) -> tuple[str, ...]:
    if names is None:
        return tuple(map(str, values))
    if len(names) == len(values):
        return tuple(map(str, names))
    if values.dtype.kind == "i" and values[0] >= 0 and values[-1] < len(names):
        return tuple(str(names[value]) for value in values)
    raise InputError(f"class_names has {len(names)} names for {len(values)} classes")
