"""A federation's tables as rows: one table with a client column, or one for each client."""

import itertools
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedlib.data import holdout, names
from fedlib.data.labels import UNLABELLED
from fedlib.data.names import Reading
from fedlib.data.rows import Rows, by_split
from fedlib.data.tables import cells, inference, sheets
from fedlib.data.tables.cells import column_key
from fedlib.data.tables.classes import infer_label
from fedlib.data.tables.schema import FEWEST_ROWS, MOST_CATEGORIES, Column, Schema
from fedlib.data.tables.sheets import Misfit, Sheet
from fedlib.errors import InputError

NO_CLIENT = ("?", "#n/a")  # NA and None can be names


class Placed(NamedTuple):
    """A table, with the split and the client that its file's name stands for."""

    sheet: Sheet
    split: str | None = None
    client: str = ""


def open_files(root: Path, files: list[Path], reading: Reading) -> list[Placed]:
    sheets.check_size(root, files)
    tables = []
    for file, place in names.locate(root, files, reading.layout).items():
        sheet = sheets.read_sheet(file, reading.label_names)
        tables.append(Placed(sheet.take(sheet.frame.notna().any(axis=1).to_numpy()), *place))
    return _with_labels(tables, reading)


def open_frames(train: pd.DataFrame, test: pd.DataFrame | None, reading: Reading) -> list[Placed]:
    tested = [] if test is None else [Placed(Sheet("the test table", test), "test")]
    return _with_labels([Placed(Sheet("the table", train)), *tested], reading)


def _with_labels(tables: list[Placed], reading: Reading) -> list[Placed]:
    kept = []
    for table in tables:
        if table.split == "test" and not any(name in table.sheet for name in reading.label_names):
            warnings.warn(f"{table.sheet.source} has no labels, and is not used", stacklevel=2)
        else:
            kept.append(table)
    if not kept:
        raise InputError("the data has a test split but nothing to train on")
    return kept


def infer(tables: list[Placed], reading: Reading) -> Schema:
    given = Schema(tuple(_given_columns([table.sheet for table in tables], reading)))
    training = []
    for table in tables:
        _, sheet, split = _labelled(table, given)
        if (split == "train").any():
            training.append(sheet.take(split == "train"))
    return inference.infer(training, given.columns, reading.categories, reading.ignore)


def _given_columns(files: list[Sheet], reading: Reading) -> list[Column]:
    """Those whose roles the options give, or their names."""
    source = files[0].source
    present = [name for sheet in files for name in sheet.names]
    for option in ("ignore", "categories"):
        for name in getattr(reading, option):
            names.find(source, present, [name], option)
    ignored = set(map(column_key, reading.ignore))
    label = names.find_labels(source, present, reading)
    is_coded = names.find(source, reading.categories, [label]) is not None
    given = [infer_label(files, label, is_coded)]
    client = names.find_clients(source, present, reading, needed=True)
    if client and (reading.client_column or column_key(client) not in ignored):
        given.append(Column(client, "client"))
    if group := reading.group_column:
        if names.find(source, [label, client], [group]):
            raise InputError(
                "group_column must be another column than the label's and the client's"
            )
        given.append(Column(names.find(source, present, [group], "group_column"), "group"))
    said = [sheet.column("split").unique() for sheet in files if "split" in sheet]
    if any(names.split_in(str(value))[0] for value in itertools.chain(*said)):
        given.append(Column("split", "ignored" if "split" in ignored else "split"))
    return given


def read(tables: list[Placed], reading: Reading) -> Rows:
    """Its samples are what `Schema.read_inputs` gives."""
    schema = reading.declared or infer(tables, reading)
    if len({table.client for table in tables if table.split in (None, "train")}) < 2:
        tables = [table._replace(client="") for table in tables]
    missing = Counter[str]()
    try:
        parts = [_read_table(table, schema, missing) for table in tables]
    except Misfit as error:
        if reading.declared or error.column not in [column.name for column in schema.inputs]:
            raise
        advice = "or name the column in `ignore`, `categories` or (for people) group_column"
        raise Misfit(f"{error}; {advice}", error.column) from error
    x, y, clients, split = map(np.concatenate, zip(*parts, strict=True))
    groups = schema.read_groups([table.sheet for table in tables])
    if groups is not None:
        holdout.warn_of_shared_people(groups[y != UNLABELLED], split[y != UNLABELLED])
        groups = groups[split == "train"]
    classes = schema.with_role("label")[0].categories
    samples = by_split(x, y, _one_spelling(clients), split)
    return Rows(samples, classes, schema=schema, groups=groups, missing=missing)


def _labelled(table: Placed, schema: Schema) -> tuple[np.ndarray, Sheet, np.ndarray]:
    """Each row's class, the rows that have one, and their splits."""
    y = schema.read_labels(table.sheet)
    sheet = table.sheet.take(y != UNLABELLED)
    if any(column_key(c.name) == "split" and c.role != "split" for c in schema.columns):
        return y, sheet, np.full(len(sheet.frame), table.split or "train", object)
    return y, sheet, splits_of(sheet, table.split)


def _read_table(table: Placed, schema: Schema, missing: Counter[str]) -> tuple[np.ndarray, ...]:
    """Values, classes, clients and splits. Rows without a label keep their places, unread."""
    y, sheet, said = _labelled(table, schema)
    _check_columns(table, schema)
    labelled = y != UNLABELLED
    values = schema.read_inputs(sheet)
    missing += _check_values(sheet, schema, values, said == "train")
    x = np.full((len(y), values.shape[1]), np.nan)
    x[labelled] = values
    split = np.full(len(y), table.split or "train", object)
    split[labelled] = said
    clients = np.full(len(y), table.client or None, object)
    for column in schema.with_role("client"):
        if column.name in sheet:
            clients[labelled] = _clients(sheet, column.name, said)
    return x, y, clients, split


def splits_of(sheet: Sheet, split: str | None) -> np.ndarray:
    """Each row's split: by a column called `split` that names splits, or else its file's."""
    if "split" in sheet:
        positions, values = pd.factorize(sheet.column("split"), use_na_sentinel=False)
        said = [names.split_in(str(value))[0] for value in values]
        if all(said):
            return np.array(said, object)[positions]
        if any(said):
            position = np.argmax(positions == said.index(None))
            raise sheet.misfit("split", int(position), "is not train, validation or test")
    return np.full(len(sheet.frame), split or "train", object)


def _clients(sheet: Sheet, name: str, split: np.ndarray) -> np.ndarray:
    given = cells.without(cells.as_text(sheet.cells(name)), NO_CLIENT)
    spelt, positions = cells.distinct_names(given)
    unowned = positions < 0
    if unowned.any() and ((split[unowned] == "train").any() or (split[~unowned] != "train").any()):
        problem = f"is no name: {unowned.sum():,} rows name no client; fill them in or remove them"
        raise sheet.misfit(name, int(unowned.argmax()), problem)
    return np.array([*spelt, None], object)[positions]


def _one_spelling(clients: np.ndarray) -> np.ndarray:
    positions, spelt = pd.factorize(clients)
    meant, doubtful = cells.merge_spellings(Counter(clients[positions >= 0]))
    if doubtful:
        warnings.warn(f"the clients {doubtful} are kept apart, though they are alike", stacklevel=2)
    return np.array([*map(meant.get, spelt), None], object)[positions]


def _check_columns(table: Placed, schema: Schema) -> None:
    sheet = table.sheet
    listed = {column_key(column.name) for column in schema.columns} | {"split"}
    others = [name for name in sheet.names if column_key(name) not in listed]
    if table.split in (None, "train"):
        if others and not table.client:  # one of them may be the client's, which was mistyped
            sheet.require([column.name for column in schema.with_role("client")])
        for column in schema.with_role("group"):
            if sheet.column(column.name).isna().mean() > 0.5:
                text = f"{sheet.source}: most rows have no {column.name!r}"
                warnings.warn(f"{text}, so each is taken for another person", stacklevel=2)
    if others:
        text = f"{sheet.source} has columns that the schema lacks, and that are left out"
        warnings.warn(f"{text}: {', '.join(others[:10])}", stacklevel=2)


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
                lacking = list(cells.count_names(sheet.cells(column.name).take(rows[common])))
                problem = f"is not among the column's `categories` in the schema; add {lacking}"
                raise sheet.misfit(column.name, rows[common.argmax()], f"{problem}, or correct it")
    return missing
