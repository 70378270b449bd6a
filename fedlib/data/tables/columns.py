"""A table's preparation: what each column is, and how its cells become a model's inputs."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.tables import cells
from fedlib.data.tables.cells import column_key, key_of
from fedlib.errors import InputError
from fedlib.memory import check_memory

MOST_CATEGORIES = 100
IDENTIFIER = (
    r"(?i:^(|unnamed.*|index|row|no\.?|nr|#|mrn|[gu]uid|(.*[ _.-])?id|id[ _.-].*)$)|[a-z]I[dD]$"
)
IDENTIFIER += (
    r"|(?i:^(patient|subject|record|case|sample|row|person|customer)[ _.-]?(id|no|nr|number)?$)"
)


def find(frame: pd.DataFrame, *names: str) -> Any:
    """The first of these columns that the frame has, whatever its case and spacing."""
    present = {column_key(name): name for name in frame.columns}
    return next((present[key] for key in map(column_key, names) if key in present), None)


def typed(
    frame: pd.DataFrame, categories: Collection[str] = (), known: "Table | None" = None
) -> pd.DataFrame:
    """One file's columns as floats, dates or text. `attrs` says how the file spells them."""
    mark = cells.decimal_mark(frame) or (known.decimal if known else None)
    day_first, columns = known.day_first if known else None, {}
    kinds = {column_key(c["name"]): c["kind"] for c in known.columns} if known else {}
    kinds |= dict.fromkeys(map(column_key, categories), "category")
    for name, column in frame.items():
        kind = kinds.get(column_key(name))
        if kind == "category" or isinstance(column.dtype, pd.CategoricalDtype) and not kind:
            columns[name] = column.astype(object)
        elif kind != "number" and (dates := cells.as_dates(column, day_first)):
            columns[name], day_first = dates[0], day_first if dates[1] is None else dates[1]
        elif not kind and is_named_as_an_id(name):
            columns[name] = column.astype(object)  # a code is no quantity
        else:
            numbers = cells.as_numbers(column, mark, bool(kind))
            columns[name] = column if numbers is None else numbers
            if numbers is not None and np.isinf(numbers).any():
                raise InputError(f"column {name!r} has an infinite value; correct or empty it")
    result = pd.DataFrame(columns, frame.index)
    result.attrs = {"decimal": mark, "day_first": day_first}
    result.attrs["client_column"] = frame.attrs.get("client_column")
    return result


def is_named_as_an_id(name: Any) -> bool:
    return bool(re.search(IDENTIFIER, str(name)))


def identifies_rows(column: pd.Series) -> bool:
    distinct, present = column.nunique(), column.count()
    if is_named_as_an_id(column.name):
        return distinct > min(max(20, present / 50), present / 2)
    if column.dtype.kind == "f":  # a running number
        counted = distinct == present > 20 and column.max() - column.min() < 1.25 * present
        return bool(counted and (column.dropna() % 1 == 0).all())
    return column.dtype.kind != "M" and distinct > max(20, present / 2)


def _numbers(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return column.to_numpy(float, na_value=np.nan)


def _keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's position among the distinct values, and their keys. Missing is the empty key."""
    positions, distinct = pd.factorize(column)
    keys = [key_of(value) for value in distinct.tolist()]
    return positions, [*("" if key.casefold() in cells.MISSING else key for key in keys), ""]


class Encoded(np.ndarray):
    """A table's rows as a model reads them, which no plain array can be known to be."""


@dataclass(frozen=True)
class Table:
    """Plain data, fitted on training rows. Scaling follows in the model, as for any floats."""

    columns: list[dict[str, Any]]
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    decimal: str | None = None
    day_first: bool | None = None
    client_column: str | None = None
    reordered: bool = False  # by name, so that the order of a file's columns decides nothing

    @classmethod
    def fitted_to(cls, rows: pd.DataFrame, left_out: dict[str, str], **about: Any) -> "Table":
        from sklearn.impute import SimpleImputer
        from sklearn.preprocessing import OneHotEncoder

        columns, left_out = [], dict(left_out)
        for name in sorted(rows.columns, key=column_key) if about.get("reordered") else rows:
            column = rows[name]
            if column.isna().all():
                left_out[str(name)] = "it is empty"
            elif column.dtype.kind in "fM":
                values = _numbers(column)[:, None]
                fill = SimpleImputer(strategy="median").fit(values).statistics_.item()
                kind, gaps = (
                    "date" if column.dtype.kind == "M" else "number",
                    np.isnan(values).sum(),
                )
                columns.append({"name": str(name), "kind": kind, "fill": fill, "gaps": int(gaps)})
            else:
                positions, keys = _keys(column)
                distinct, codes = np.unique(keys, return_inverse=True)
                encoder = OneHotEncoder(max_categories=MOST_CATEGORIES + 1)
                encoder.fit(codes[positions, None])
                rare = encoder.infrequent_categories_[0]
                kept = distinct[np.setdiff1d(encoder.categories_[0], [] if rare is None else rare)]
                columns.append({"name": str(name), "kind": "category", "values": kept.tolist()})
        if not columns:
            raise InputError("the table has no column to learn from")
        return cls(columns, left_out, **about)

    @property
    def inputs(self) -> list[str]:
        names = []
        for column in self.columns:
            name = column["name"]
            if column["kind"] == "category":
                names += [f"{name}: {value or 'missing'}" for value in column["values"]]
            else:
                names += [name, f"{name}: missing"] if column["gaps"] else [name]
        return names

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        shape, start = (len(rows), len(self.inputs)), 0
        check_memory("encoding the table", 12.0 * shape[0] * shape[1], "use fewer rows or columns")
        x = np.zeros(shape, np.float32, order="F")
        for column in self.columns:
            given = rows[find(rows, column["name"])]
            if column["kind"] == "category":
                positions, keys = _keys(given)
                places = pd.Index(column["values"]).get_indexer(keys)[positions]
                x[places >= 0, start + places[places >= 0]] = 1  # a stranger is none of them
                start += len(column["values"])
            else:
                values = _numbers(given)
                x[:, start] = np.where(np.isnan(values), column["fill"], values)
                if column["gaps"]:
                    x[:, start + 1] = np.isnan(values)
                start += 2 if column["gaps"] else 1
        return np.ascontiguousarray(x)

    def rows(self, given: Any) -> pd.DataFrame:
        """A path, a DataFrame, or one or more dicts, as a frame that has every column."""
        from fedlib.data.tables.sheets import read_sheet, tidy

        names = [column["name"] for column in self.columns]
        if isinstance(given, str | os.PathLike):
            frame = read_sheet(Path(given), names)
        else:
            one = isinstance(given, pd.Series) or (
                isinstance(given, dict) and not any(map(np.ndim, given.values()))
            )
            frame = tidy("the rows", pd.DataFrame([given] if one else given))
        if absent := [name for name in names if find(frame, name) is None]:
            raise InputError(f"the rows lack the column {', '.join(map(repr, absent))}")
        return frame

    def __call__(self, given: Any) -> np.ndarray:
        frame = self.rows(given)
        wanted: Sequence[str] = [find(frame, column["name"]) for column in self.columns]
        return self.encode(typed(frame[wanted], known=self))

    def report(self) -> pd.DataFrame:
        """What was done to each column."""
        done = {}
        for column in self.columns:
            if column["kind"] == "category":
                values = [value or "missing" for value in column["values"]]
                text = f"an input for each of {len(values)} categories: {', '.join(values[:5])}"
                text += ", …" * (len(values) > 5)
            else:
                text = "a number" if column["kind"] == "number" else "a date, as days since 1970"
                if column["gaps"]:
                    text += f"; {column['gaps']:,} missing, flagged and set to {column['fill']:g}"
            done[column["name"]] = text
        done |= {name: f"left out: {reason}" for name, reason in self.left_out.items()}
        return pd.DataFrame({"column": list(done), "treatment": list(done.values())})
