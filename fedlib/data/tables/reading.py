"""A federation's tables as rows: one table with a client column, or one for each client."""

import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedlib.data import names
from fedlib.data.labels import UNLABELLED
from fedlib.data.names import Reading
from fedlib.data.rows import Rows
from fedlib.data.tables import cells, inference, sheets
from fedlib.data.tables.cells import column_key
from fedlib.data.tables.schema import FEWEST_ROWS, MOST_CATEGORIES, Schema
from fedlib.data.tables.sheets import Sheet
from fedlib.errors import InputError

NO_CLIENT = ("?", "#n/a")  # NA and None can be names


class Placed(NamedTuple):
    """A table, with the split and the client that its file's name stands for."""

    sheet: Sheet
    split: str | None = None
    client: str = ""


def open_files(root: Path, files: list[Path], reading: Reading) -> list[Placed]:
    sheets.check_size(root, files)
    places = names.locate(root, files, reading.layout)
    return [Placed(sheets.read_sheet(file, reading.label_names), *places[file]) for file in places]


def open_frames(train: pd.DataFrame, test: pd.DataFrame | None) -> list[Placed]:
    tested = [] if test is None else [Placed(Sheet("the test table", test), "test")]
    return [Placed(Sheet("the table", train)), *tested]


def read(tables: list[Placed], reading: Reading) -> Rows:
    schema = reading.declared or infer(tables, reading)
    for table in tables:
        if _is_unlabelled_test(table, reading):
            warnings.warn(f"{table.sheet.source} has no labels, and is not used", stacklevel=2)
    tables = _with_labels(tables, reading)
    several = len({table.client for table in tables if table.split in (None, "train")}) > 1
    parts = [read_table(t if several else t._replace(client=""), schema) for t in tables]
    x, y, clients, split = (np.concatenate([part[i] for part in parts]) for i in range(4))
    groups = schema.read_groups([table.sheet for table in tables])
    if groups is not None:
        _warn_of_shared_people(groups[y != UNLABELLED], split[y != UNLABELLED])
    return Rows(
        x,
        y,
        _one_spelling(clients, y != UNLABELLED, split),
        split,
        parts[0].class_names,
        schema=schema,
        groups=groups,
        missing=sum((part.missing or Counter() for part in parts), Counter()),
    )


def _is_unlabelled_test(table: Placed, reading: Reading) -> bool:
    return table.split == "test" and not any(name in table.sheet for name in reading.label_names)


def _with_labels(tables: list[Placed], reading: Reading) -> list[Placed]:
    kept = [table for table in tables if not _is_unlabelled_test(table, reading)]
    if not kept:
        raise InputError("the data has a test split but nothing to train on")
    return kept


def infer(tables: list[Placed], reading: Reading) -> Schema:
    tables = _with_labels(tables, reading)
    roles = {}
    for sheet, split, _ in tables:
        trains = split in (None, "train")
        if (
            "split" in sheet
            and _splits_in(sheet.source, sheet.column("split").dropna()) is not None
        ):
            roles["split"] = "split"
        if reading.group_column and trains:
            group = names.find(sheet.source, sheet.names, [reading.group_column], "group_column")
            roles[column_key(group)] = "group"
        if client := names.find_clients(sheet.source, sheet.names, reading, trains):
            roles[column_key(client)] = "client"
        roles[column_key(names.find_labels(sheet.source, sheet.names, reading))] = "label"
    if reading.group_column and "group" not in roles.values():
        raise InputError("group_column must be another column than the label's and the client's")
    everywhere = [name for table in tables for name in table.sheet.names]
    for option in ("ignore", "categories"):
        for name in getattr(reading, option):
            if not any(name in table.sheet for table in tables):
                names.find(tables[0].sheet.source, everywhere, [name], option)
    return inference.infer([t.sheet for t in tables], roles, reading.categories, reading.ignore)


def read_table(table: Placed, schema: Schema) -> Rows:
    """One site's rows. Those without a label are kept in their places, and not read."""
    sheet = table.sheet
    y = schema.read_labels(sheet)
    labelled = sheet.take(y != UNLABELLED)
    values = schema.read_inputs(labelled)
    x = np.full((len(y), values.shape[1]), np.nan)
    x[y != UNLABELLED] = values
    split = np.full(len(y), table.split or "train")
    if "split" in sheet and "split" not in {column_key(c.name) for c in schema.inputs}:
        said = _splits_in(sheet.source, labelled.column("split"))
        if said is not None:
            split = split.astype(object)
            split[y != UNLABELLED] = said
    clients = np.full(len(y), table.client or None, object)
    for column in schema.with_role("client"):
        if column.name in sheet:
            clients[y != UNLABELLED] = _clients(labelled, column.name, split[y != UNLABELLED])
    _check_columns(table, schema)
    missing = _check_values(labelled, schema, values, split[y != UNLABELLED] == "train")
    classes = schema.with_role("label")[0].categories
    return Rows(x, y, clients, split, classes, schema=schema, missing=missing)


def splits_of(source: object, frame: pd.DataFrame, split: str | None) -> np.ndarray:
    """Each row's split: by a column called `split`, or else by its file's name."""
    column = names.find(source, frame.columns, ["split"])
    said = None if column is None else _splits_in(source, frame[column])
    return np.full(len(frame), split or "train", object) if said is None else said


def _splits_in(source: object, column: pd.Series) -> np.ndarray | None:
    """None if the column is about something else."""
    positions, values = pd.factorize(column, use_na_sentinel=False)
    said = [names.split_in(str(value))[0] for value in values]
    if any(said) and not all(said):
        stranger = values[said.index(None)]
        raise InputError(f"{source}: the split {stranger!r} is not train, validation or test")
    return np.array(said, object)[positions] if any(said) else None


def _clients(sheet: Sheet, name: str, split: np.ndarray) -> np.ndarray:
    given = cells.without(cells.as_text(sheet.cells(name)), NO_CLIENT)
    spelt, positions = cells.distinct_names(given)
    unowned = positions < 0
    if unowned.any() and ((split[unowned] == "train").any() or (split[~unowned] != "train").any()):
        problem = f"is no name: {unowned.sum():,} rows name no client; fill them in or remove them"
        raise sheet.misfit(name, int(unowned.argmax()), problem)
    return np.array([*spelt, None], object)[positions]


def _one_spelling(clients: np.ndarray, labelled: np.ndarray, split: np.ndarray) -> np.ndarray:
    """Each client in its commonest spelling. A split names a client for every row, or for none."""
    positions, spelt = pd.factorize(clients)
    counts = np.bincount(positions[positions >= 0]).tolist()
    meant = cells.merge_spellings(Counter(dict(zip(spelt, counts, strict=True))))[0]
    for part in names.ROLES:
        rows = split == part
        unowned = positions[rows & labelled] < 0
        if unowned.any() and not unowned.all():
            raise InputError(f"{unowned.sum():,} {part} rows name no client, and others do")
        positions[rows & ~labelled] = -1 if unowned.all() else 0
    return np.array([*map(meant.get, spelt), None], object)[positions]


def _check_columns(table: Placed, schema: Schema) -> None:
    listed = {column_key(column.name) for column in schema.columns} | {"split"}
    if others := [name for name in table.sheet.names if column_key(name) not in listed]:
        text = f"{table.sheet.source} has columns that the schema lacks, and that are left out"
        warnings.warn(f"{text}: {', '.join(others[:10])}", stacklevel=2)
    if table.split in (None, "train"):
        for column in schema.with_role("group"):
            table.sheet.column(column.name)


def _check_values(
    sheet: Sheet, schema: Schema, values: np.ndarray, trains: np.ndarray
) -> Counter[str]:
    """Refuse a common category that the schema lacks, and count the marks read as missing."""
    missing = Counter[str]()
    for column, own in zip(schema.inputs, values.T, strict=True):
        if np.isnan(own).any():
            missing += cells.count_names(sheet.cells(column.name).filter(np.isnan(own)))
        if column.kind == "category" and len(column.categories) < MOST_CATEGORIES:
            rows = np.flatnonzero(trains & (own == len(column.categories)))
            positions = cells.distinct_names(sheet.cells(column.name).take(rows))[1]
            common = np.bincount(positions)[positions] >= FEWEST_ROWS
            if common.any():
                problem = "is not among the column's `categories` in the schema; add or correct it"
                raise sheet.misfit(column.name, rows[common.argmax()], problem)
    return missing


def _warn_of_shared_people(groups: np.ndarray, split: np.ndarray) -> None:
    for part in names.ROLES[1:]:
        shared = np.isin(groups[split == part], groups[split == "train"]).sum()
        if shared:
            text = f"{shared:,} of the given {part} rows share an id with a training row"
            warnings.warn(f"{text}; if they are the same people, scores are too high", stacklevel=2)
