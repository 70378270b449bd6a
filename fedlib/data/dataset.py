"""Labelled samples in memory, checked once."""

import copy as copying
import dataclasses
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fedlib.data import holdout
from fedlib.data.labels import as_column, encode, is_labelled, name_classes, positions_in
from fedlib.data.preparation import (
    Images,
    Numbers,
    Preparation,
    Standardise,
    as_samples,
    check_finite,
    shape_of,
)
from fedlib.data.tables import columns
from fedlib.data.tables.columns import Table
from fedlib.display import as_html
from fedlib.errors import InputError
from fedlib.memory import check_data_fits
from fedlib.store.identity import array_digest


class Samples(NamedTuple):
    x: Any
    y: np.ndarray
    clients: np.ndarray | None = None

    def take(self, rows: Any) -> "Samples":
        x = self.x.iloc[rows] if isinstance(self.x, pd.DataFrame) else self.x[rows]
        return Samples(x, self.y[rows], None if self.clients is None else self.clients[rows])


class Dataset:
    """Training and test samples, from NumPy arrays, tensors or DataFrames.

    uint8 and uint16 arrays are images, N×H×W or N×H×W×C; others are numbers of any shape. Labels
    may be any integers or strings, and −1 marks a sample without one. They become 0…C−1 in the
    order of `class_names`. `clients` and `test_clients` name each sample's owner. `validation` is
    (x, y) or (x, y, clients), to choose settings on. Without a test set, a fifth is held out. The
    arrays are copied, unless `copy=False` promises that they will not change.
    """

    preparation: Preparation

    def __init__(
        self,
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        clients: Any = None,
        test_clients: Any = None,
        validation: Sequence[Any] | None = None,
        copy: bool = True,
    ) -> None:
        if (x_test is None) != (y_test is None):
            raise InputError("give both x_test and y_test, or neither")
        given: dict[str, Any] = {
            "train": (x_train, y_train, clients),
            "test": (x_test, y_test, test_clients),
        }
        given["validation"] = (*(validation or (None, None)), None)[:3]
        self.name, self.notes = "arrays", list[str]()
        self.given_rows: np.ndarray | None = None  # of the training samples, then any held out
        self.given_count, self.held_out = len(y_train), False
        self.parts: dict[str, Samples] = {}
        self.groups: np.ndarray | None = (
            None  # training rows that belong together, as one patient's
        )
        for part, (x, y, owners) in given.items():
            if x is not None:
                self._add(part, x, y, owners, copy)
        if "train" not in self.parts:
            raise InputError("no training sample has a label")
        if "test" not in self.parts and "validation" in self.parts:
            self.parts["test"] = self.parts.pop("validation")
        self._number_classes(class_names)
        about = self._leave_out_identifiers() if isinstance(x_train, pd.DataFrame) else None
        if "test" not in self.parts:
            self._hold_out(self.parts["train"])
        if about is not None:
            self.preparation = table = Table.fitted_to(self.parts["train"].x, **about)
            self.parts = {k: p._replace(x=table.encode(p.x)) for k, p in self.parts.items()}
        for part, (x, _, _) in self.parts.items():
            ours = self.parts["train"].x
            if (ours.dtype, ours.shape[1:]) != (x.dtype, x.shape[1:]):
                raise InputError(
                    f"x_train holds {ours.dtype} samples of shape {ours.shape[1:]}, "
                    f"but x_{part} {x.dtype} of shape {x.shape[1:]}"
                )
        self._seal()
        self.tell()

    def _add(self, part: str, x: Any, y: Any, owners: Any, copy: bool) -> None:
        if isinstance(x, pd.DataFrame):
            x = x if x.attrs.pop("typed", False) else columns.typed(x)
            for name in self.parts["train"].x if self.parts else ():
                if columns.find(x, name) is None:
                    raise InputError(f"x_{part} lacks the column {name!r}")
        else:
            x, is_images = as_samples(f"x_{part}", x)
            dtype = np.dtype(np.float32) if x.dtype.kind == "f" else x.dtype
            check_data_fits(f"x_{part}", copy * x.size * dtype.itemsize)
            x = np.array(x, dtype, order="C", copy=copy or not x.flags.writeable or None)
            shape = shape_of(check_finite(f"x_{part}", x))
            deep = x.dtype != np.uint8
            self.preparation = (
                Images(shape, (shape[1], shape[2]), deep) if is_images else Numbers(shape)
            )
        owners_name = "clients" if part == "train" else f"{part}_clients"
        owners = None if owners is None else as_column(owners_name, owners)
        samples = Samples(x, as_column(f"y_{part}", y), owners)
        for name, column in ((f"y_{part}", samples.y), (owners_name, owners)):
            if column is not None and len(column) != len(x):
                raise InputError(f"x_{part} has {len(x):,} rows, but {name} has {len(column):,}")
        labelled = is_labelled(samples.y)
        if not labelled.all():
            self.notes.append(
                f"{(~labelled).sum():,} {part} samples have no label, and are left out"
            )
            samples = samples.take(labelled)
        if part == "train":
            self.given_rows = np.flatnonzero(labelled)
        if labelled.any():
            self.parts[part] = samples

    def _number_classes(self, names: Sequence[str] | None) -> None:
        values = encode(self.parts["train"].y)[0]
        if len(values) < 2:
            hint = " (−1 means unlabelled: give that class another number)" * bool(self.notes)
            raise InputError(f"y_train holds one class{hint}; classification needs at least two")
        self.class_names = name_classes(values, names)
        for part, samples in self.parts.items():
            y = positions_in(values, samples.y)
            if (y < 0).any():
                stranger = samples.y[y < 0][0]
                numbered = names is not None and stranger in range(len(names))
                name = str(list(names or ())[stranger] if numbered else stranger)
                raise InputError(f"the {part} set has a class {name!r} that training lacks")
            self.parts[part] = samples._replace(y=y)

    def _leave_out_identifiers(self) -> dict[str, Any]:
        train = self.parts["train"]
        found = [name for name, column in train.x.items() if columns.identifies_rows(column)]
        # Several visits of one patient: a model must not be tested on a patient whom it knows.
        for name in found:
            if columns.is_named_as_an_id(name) and train.x[name].count() > train.x[name].nunique():
                ids = pd.factorize(train.x[name])[0]
                owners = 0 if train.clients is None else encode(train.clients)[1]
                groups = np.where(ids < 0, -1 - np.arange(len(ids)), ids + len(ids) * owners)
                self.groups = groups if len(np.unique(groups)) < len(ids) else self.groups
        self.parts["train"] = train._replace(x=train.x.drop(columns=found))
        left_out = dict.fromkeys(map(str, found), "it identifies rows")
        return train.x.attrs | {"left_out": train.x.attrs.get("left_out", {}) | left_out}

    def draw_held_out(self, samples: Samples, seed: int = 0) -> np.ndarray:
        """A mask of a fifth of the training samples, with a share of every client's."""
        groups = holdout.copies(samples.x) if self.groups is None else self.groups
        return holdout.hold_out(samples.y, samples.clients, groups, seed)

    def _hold_out(self, samples: Samples) -> None:
        held = self.draw_held_out(samples)
        self.parts |= {"train": samples.take(~held), "test": samples.take(held)}
        self.groups = None if self.groups is None else self.groups[~held]
        self.given_rows = np.asarray(self.given_rows)[np.argsort(held, kind="stable")]
        self.held_out = True

    def tell(self) -> None:
        held, total = len(self.y_test), len(self.y_test) + len(self.y_train)
        note = f"no test set was given: {held:,} of {total:,} samples are held out as one"
        for text in self.notes + [note] * self.held_out:
            warnings.warn(text, stacklevel=3)

    def _seal(self) -> None:
        arrays = [*self.parts["train"][:2], *self.parts["test"][:2]]
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self.tensors = tuple(map(torch.from_numpy, arrays))
        for array in arrays:
            array.flags.writeable = False  # so that the digest stays true
        self.x_train, self.y_train, self.x_test, self.y_test = arrays
        if isinstance(self.preparation, Table) and self.preparation.reordered:
            self.x_train, self.x_test = (x.view(columns.Encoded) for x in arrays[::2])
        self.clients, self.test_clients = self.parts["train"].clients, self.parts["test"].clients

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k[:2] not in ("x_", "y_") and k != "tensors"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._seal()

    def with_parts(self, groups: np.ndarray | None = None, **parts: Samples) -> "Dataset":
        """The same classes and preparation, on other samples."""
        other = copying.copy(self)
        for name in ("digest", "needs_scaling"):
            vars(other).pop(name, None)
        other.parts, other.groups, other.given_rows = parts, groups, None
        if isinstance(self.preparation, Images):
            other.preparation = dataclasses.replace(
                self.preparation, shape=shape_of(parts["train"].x)
            )
        other._seal()
        return other

    def with_clients(self, ids: np.ndarray) -> "Dataset":
        """With an owner for each training sample, or for each that was given to be split."""
        parts, rows, size = dict(self.parts), self.given_rows, len(self.y_train)
        if rows is not None and len(ids) == self.given_count:
            everyone, ids = len(np.unique(ids)), ids[rows]
            if self.held_out:
                ids, parts["test"] = ids[:size], parts["test"]._replace(clients=ids[size:])
            if len(np.unique(ids)) < everyone:
                raise InputError(
                    "holding out a test set emptied a client; use Dataset(clients=ids)"
                )
        if len(ids) != size:
            raise InputError(f"ById has {len(ids):,} ids for {size:,} samples")
        return self.with_parts(
            self.groups, **parts | {"train": parts["train"]._replace(clients=ids)}
        )

    def for_validation(self, owners: np.ndarray | None, seed: int = 0) -> "Dataset":
        """Scored on the validation split, or on some of each owner's samples: not the test set."""
        train = self.parts["train"]._replace(clients=owners)
        if "validation" in self.parts:
            return self.with_parts(self.groups, train=train, test=self.parts["validation"])
        held = self.draw_held_out(train, seed)
        groups = None if self.groups is None else self.groups[~held]
        return self.with_parts(groups, train=train.take(~held), test=train.take(held))

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def is_images(self) -> bool:
        return isinstance(self.preparation, Images)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample, as the model reads it: C×H×W for images."""
        return shape_of(self.x_train)

    @cached_property
    def needs_scaling(self) -> bool:
        return Standardise.fitted_to(self.tensors[0]) is not None

    @cached_property
    def digest(self) -> str:
        owners = [] if self.clients is None else [encode(self.clients)[1]]
        return array_digest(self.x_train, self.y_train, self.x_test, self.y_test, *owners)

    @property
    def summary(self) -> str:
        chosen = f", {len(self.parts['validation'].y):,} validation" if len(self.parts) > 2 else ""
        return (
            f"Dataset({len(self.y_train):,} training{chosen} and {len(self.y_test):,} "
            f"{'held-out' if self.held_out else 'test'} samples of "
            f"{'×'.join(map(str, self.shape))}, {self.classes} classes)"
        )

    def __repr__(self) -> str:
        if not isinstance(self.preparation, Table):
            return self.summary
        lines = (f"  {name}: {done}" for name, done in self.preparation.report().to_numpy())
        return "\n".join([self.summary, *lines, *self.notes])

    def _repr_html_(self) -> str:
        report = [self.preparation.report()] if isinstance(self.preparation, Table) else []
        return as_html(self.summary, *self.notes, *report, index=False)
