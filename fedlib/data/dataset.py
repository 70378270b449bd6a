"""Labelled samples in memory, checked once."""

import copy as copying
import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fedlib.data import holdout
from fedlib.data.labels import as_column, encode, is_labelled, name_classes, positions_in, to_numpy
from fedlib.data.preparation import (
    Images,
    Numbers,
    Preparation,
    Standardise,
    as_samples,
    check_finite,
    shape_of,
)
from fedlib.data.tables.columns import Encoded, Table, ask_each
from fedlib.data.tables.inference import infer
from fedlib.data.tables.schema import Schema
from fedlib.data.tables.sheets import Sheet
from fedlib.display import as_html
from fedlib.errors import InputError
from fedlib.memory import check_data_fits
from fedlib.store.identity import array_digest


class Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    clients: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Samples":
        clients = None if self.clients is None else self.clients[rows]
        return Samples(self.x[rows], self.y[rows], clients)


class Dataset:
    """Training and test samples, from NumPy arrays, tensors or DataFrames.

    uint8 and uint16 arrays are images, N×H×W or N×H×W×C; others are numbers of any shape. Labels
    may be any integers or strings, and −1 marks a sample without one. They become 0…C−1 in the
    order of `class_names`. `clients` and `test_clients` name each sample's owner. `validation` is
    (x, y) or (x, y, clients), to choose settings on. Without a test set, the `seed` draws a fifth
    to hold out, and training samples with the same id in `groups` stay on one side. DataFrames are
    read by the `schema`, or by one that is inferred. The arrays are copied, unless `copy=False`
    promises that they will not change.
    """

    preparation: Preparation
    fills_are_pinned = False  # its records go by name, so validation may not change its medians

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
        groups: Any = None,
        schema: Schema | None = None,
        seed: int = 0,
        copy: bool = True,
    ) -> None:
        if (x_test is None) != (y_test is None):
            raise InputError("give both x_test and y_test, or neither")
        self.name = "arrays"
        self.notes: list[str] = []
        self.missing = Counter[str]()  # the marks that a table's reader took for gaps
        self.held_out = False
        self.given_count = len(y_train)
        self.given_rows: np.ndarray | None = None  # of the training samples, then any held out
        self.groups: np.ndarray | None = None  # a number that a person's training samples share
        self.parts: dict[str, Samples] = {}
        given: dict[str, tuple] = {
            "train": (x_train, y_train, clients),
            "test": (x_test, y_test, test_clients),
            "validation": (*(validation or (None, None)), None)[:3],
        }
        sheets = {
            part: Sheet(f"x_{part}", x)
            for part, (x, _, _) in given.items()
            if isinstance(x, pd.DataFrame)
        }
        if "train" in sheets:
            schema = schema or infer([sheets["train"]])
            groups = _people(schema, sheets) if groups is None else groups
        for part, (x, y, owners) in given.items():
            if x is not None and schema is not None:
                self._add(part, _read(part, sheets.get(part, x), schema), y, owners)
            elif x is not None:
                self._add(part, self._as_array(f"x_{part}", x, copy), y, owners)
        self._check_parts()
        self._number_classes(class_names)
        if groups is not None:
            self._set_groups(as_column("groups", groups))
        if "test" not in self.parts:
            self._hold_out(seed)
        if schema is not None:
            self._prepare_table(schema)
        self._seal()
        self._tell()

    def _as_array(self, name: str, given: Any, copy: bool) -> np.ndarray:
        x, is_images = as_samples(name, given)
        dtype = np.dtype(np.float32) if x.dtype.kind == "f" else x.dtype
        check_data_fits(name, x.size * dtype.itemsize if copy else 0)
        x = np.array(x, dtype, order="C", copy=copy or not x.flags.writeable or None)
        shape = shape_of(check_finite(name, x))
        deep = x.dtype != np.uint8
        self.preparation = (
            Images(shape, (shape[1], shape[2]), deep) if is_images else Numbers(shape)
        )
        return x

    def _add(self, part: str, x: np.ndarray, y: Any, owners: Any) -> None:
        owners_name = "clients" if part == "train" else f"{part}_clients"
        y = as_column(f"y_{part}", y)
        owners = None if owners is None else np.atleast_1d(to_numpy(owners))
        for name, column in ((f"y_{part}", y), (owners_name, owners)):
            if column is not None and len(column) != len(x):
                raise InputError(f"x_{part} has {len(x):,} rows, but {name} has {len(column):,}")
        samples = Samples(x, y, owners)
        labelled = is_labelled(y)
        if not labelled.all():
            count = (~labelled).sum()
            self.notes.append(f"{count:,} {part} samples have no label, and are left out")
            samples = samples.take(labelled)
        if owners is not None:
            samples = samples._replace(clients=as_column(owners_name, samples.clients))
        if part == "train":
            self.given_rows = np.flatnonzero(labelled)
        if labelled.any():
            self.parts[part] = samples

    def _check_parts(self) -> None:
        if "train" not in self.parts:
            raise InputError("no training sample has a label")
        if "test" not in self.parts and "validation" in self.parts:
            self.parts["test"] = self.parts.pop("validation")
        ours = self.parts["train"].x
        for part, (x, _, _) in self.parts.items():
            if (ours.dtype, ours.shape[1:]) != (x.dtype, x.shape[1:]):
                raise InputError(
                    f"x_train holds {ours.dtype} samples of shape {ours.shape[1:]}, "
                    f"but x_{part} {x.dtype} of shape {x.shape[1:]}"
                )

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

    def _set_groups(self, ids: np.ndarray) -> None:
        if len(ids) != self.given_count:
            raise InputError(f"x_train has {self.given_count:,} rows, but groups has {len(ids):,}")
        distinct, groups = encode(ids[self.given_rows])
        owners = self.parts["train"].clients
        pairs = set() if owners is None else set(zip(owners, groups, strict=True))
        if len(pairs) == len(distinct) == len({owner for owner, _ in pairs}):
            self.notes.append("each client is one person, who is both trained and scored on")
        elif len(distinct) < len(groups):
            self.groups = groups

    def together(self) -> np.ndarray | None:
        """A number shared by training samples that must not be parted: a person's, or copies."""
        copies = holdout.copies(self.parts["train"].x)
        if copies is None or self.groups is None:
            return self.groups if copies is None else copies
        # Through people with several rows, copies could chain everyone together.
        has_several = np.bincount(self.groups)[self.groups] > 1
        return holdout.linked([self.groups, np.where(has_several, -1, copies)])

    def _hold_out(self, seed: int) -> None:
        samples = self.parts["train"]
        held = holdout.hold_out(samples.y, samples.clients, self.together(), seed)
        self.parts |= {"train": samples.take(~held), "test": samples.take(held)}
        self.groups = None if self.groups is None else self.groups[~held]
        self.given_rows = np.asarray(self.given_rows)[np.argsort(held, kind="stable")]
        self.held_out = True

    def _prepare_table(self, schema: Schema) -> None:
        train = self.parts["train"]
        table = Table.merged(schema, ask_each(schema, train.x, train.clients))
        for name, part in self.parts.items():
            self.parts[name] = part._replace(x=table.encode(part.x))
        self.preparation = table

    def _tell(self) -> None:
        untested = np.setdiff1d(self.y_train, self.y_test)
        if len(untested):
            names = _listed([repr(self.class_names[label]) for label in untested])
            cause = "too rare to be tested" if self.held_out else "not in the test set"
            self.notes.append(f"no score says anything of the classes that are {cause}: {names}")
        for text in self.notes:
            warnings.warn(text, stacklevel=3)
        if self.held_out:
            share = f"{len(self.y_test):,} of {len(self.y_test) + len(self.y_train):,}"
            text = f"no test set was given: {share} samples are held out as one"
            warnings.warn(text, stacklevel=3)

    def _seal(self) -> None:
        arrays = [*self.parts["train"][:2], *self.parts["test"][:2]]
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self.tensors = tuple(map(torch.from_numpy, arrays))
        for array in arrays:
            array.flags.writeable = False  # so that the digest stays true
        self.x_train, self.y_train, self.x_test, self.y_test = arrays
        if isinstance(self.preparation, Table) and self.preparation.reordered:
            self.x_train, self.x_test = (x.view(Encoded) for x in arrays[::2])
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
            if len(np.unique(self.parts["validation"].y)) < 2:
                raise InputError("the validation split holds one class, so it can choose nothing")
            return self.with_parts(self.groups, train=train, test=self.parts["validation"])
        held = holdout.hold_out(train.y, owners, self.together(), seed)
        preparation = self.preparation
        if isinstance(preparation, Table) and not self.fills_are_pinned:
            preparation, x = preparation.refilled(train.x, ~held)
            train = train._replace(x=x)
        groups = None if self.groups is None else self.groups[~held]
        data = self.with_parts(groups, train=train.take(~held), test=train.take(held))
        data.preparation = preparation
        return data

    @property
    def schema(self) -> Schema:
        if not isinstance(self.preparation, Table):
            raise InputError("only a table has a schema")
        return self.preparation.schema

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def is_images(self) -> bool:
        return isinstance(self.preparation, Images)

    @property
    def is_table(self) -> bool:
        return isinstance(self.preparation, Table)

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
        counts = f"{len(self.y_train):,} training"
        if "validation" in self.parts:
            counts += f", {len(self.parts['validation'].y):,} validation"
        counts += f" and {len(self.y_test):,} {'held-out' if self.held_out else 'test'}"
        shape = "×".join(map(str, self.shape))
        samples = f"images of {shape}" if self.is_images else f"samples of {shape} numbers"
        if isinstance(self.preparation, Table):
            samples = f"rows, with {shape} inputs from {len(self.preparation.encodings)} columns"
        return f"Dataset({counts} {samples}, in {self.classes} classes)"

    def _details(self) -> list[str]:
        """Its classes and clients, with their training samples, and what the reader noticed."""
        counts = {"Classes": dict(zip(self.class_names, np.bincount(self.y_train), strict=True))}
        if self.clients is not None:
            names, owners = encode(self.clients)
            counts["Clients"] = dict(zip(map(str, names), np.bincount(owners), strict=True))
        counts["Read as missing"] = {
            repr(mark): count for mark, count in self.missing.items() if mark
        }
        lines = [
            f"{title}: {_listed([f'{name} ({count:,})' for name, count in own.items()])}"
            for title, own in counts.items()
            if own
        ]
        return lines + self.notes

    def __repr__(self) -> str:
        report = self.preparation.report().to_numpy() if isinstance(self.preparation, Table) else []
        columns = [f"  {name}: {done}" for name, done in report]
        return "\n".join([self.summary, *self._details(), *columns])

    def _repr_html_(self) -> str:
        report = [self.preparation.report()] if isinstance(self.preparation, Table) else []
        return as_html(self.summary, *self._details(), *report, index=False)


def _people(schema: Schema, sheets: dict[str, Sheet]) -> np.ndarray | None:
    groups = schema.read_groups(list(sheets.values()))
    if groups is None:
        return None
    split = np.repeat(list(sheets), [len(sheet.frame) for sheet in sheets.values()])
    holdout.warn_of_shared_people(groups, split)
    return groups[split == "train"]


def _read(part: str, x: Any, schema: Schema) -> np.ndarray:
    """A reader gives a table's values. A user gives its DataFrame."""
    if isinstance(x, Sheet):
        return schema.read_inputs(x)
    if not schema.with_role("label") or np.shape(x)[1:] != (len(schema.inputs),):
        raise InputError(f"a table's columns go by name, so x_{part} must be a DataFrame")
    return x


def _listed(names: list[str], most: int = 12) -> str:
    others = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + others
