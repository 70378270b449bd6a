"""What each column of a table is, and the strict reading of its cells."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedlib.data import holdout
from fedlib.data.tables import cells
from fedlib.data.tables.cells import BadCell, column_key
from fedlib.data.tables.sheets import Sheet
from fedlib.errors import InputError, check_choice, check_count
from fedlib.store.files import atomic_write, check_format

FORMAT = 1
ROLES = ("input", "label", "client", "group", "split", "ignored")
KINDS = ("number", "category", "date", "duration")
MISSING = tuple("? na n/a #n/a n.a. nan -nan null <na> none missing - -- – — .".split())  # noqa: SIM905
ERROR = r"^#([A-Z/0]+[!?])$"  # as spreadsheets write them
DATE_FORMAT = r"\*|([^%]*%[aAbBdfHIjmMpSyYz])+[^%]*"
SETTINGS = {"unit": "number", "formats": "date", "last_year": "date", "categories": "category"}
FEWEST_ROWS = 5  # of a category whose name is stored
MOST_CATEGORIES = 100


@dataclass(frozen=True)
class Column:
    """`missing` adds to the schema's marks. A value among the `categories` is never missing."""

    name: str
    role: str = "input"
    kind: str = ""
    unit: str = ""
    formats: tuple[str, ...] = ()
    last_year: int | None = None
    categories: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    note: str = ""

    def __post_init__(self) -> None:
        check_choice(f"role of {self.name!r},", self.role, ROLES)
        if self.role == "input":
            check_choice(f"kind of {self.name!r},", self.kind, KINDS)
            for setting, kind in SETTINGS.items():
                if getattr(self, setting) and kind != self.kind:
                    raise InputError(f"{self.name!r} is no {kind}, so it takes no `{setting}`")
        if self.last_year is not None:
            check_count(f"last_year of {self.name!r}", self.last_year, 1969)
        for field in ("formats", "categories", "missing"):
            object.__setattr__(self, field, _as_names(field, getattr(self, field)))
        if not isinstance(self.unit, str):
            raise InputError(f'the `unit` of {self.name!r} must be text, such as "kg"')
        if not all(re.fullmatch(DATE_FORMAT, form) for form in self.formats):
            raise InputError(f'the `formats` of {self.name!r} must be like "%d/%m/%Y"')


def _as_names(field: str, values: Any) -> tuple[str, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"`{field}` must be a list, such as [{values!r}]")
    return tuple(dict.fromkeys(map(cells.tidy_name, values)))


@dataclass(frozen=True)
class Schema:
    """`decimal` is the mark of a file whose own numbers do not show one."""

    columns: tuple[Column, ...]
    missing: tuple[str, ...] = MISSING
    decimal: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", _as_names("missing", self.missing))
        if self.decimal:
            check_choice("decimal mark", self.decimal, (".", ","))
        if len({column_key(column.name) for column in self.columns}) < len(self.columns):
            raise InputError("two columns have the same name")
        for role in ("label", "client"):
            if len(self.with_role(role)) > 1:
                raise InputError(f"only one column can be the {role}")

    def with_role(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    @property
    def inputs(self) -> list[Column]:
        """In order of name where it describes whole files, whose own order must decide nothing."""
        inputs = self.with_role("input")
        return (
            sorted(inputs, key=lambda c: column_key(c.name)) if self.with_role("label") else inputs
        )

    def to_dict(self) -> dict[str, Any]:
        def said(column: Column) -> dict[str, Any]:
            return {key: value for key, value in vars(column).items() if value and key != "name"}

        columns = {column.name: said(column) for column in self.columns}
        return {"format": FORMAT, **vars(self), "columns": columns}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        for key in stored:
            check_choice("setting", key, ("format", "missing", "decimal", "columns"))
        for name, said in stored["columns"].items():
            for key in said:
                check_choice(f"setting of {name!r},", key, list(Column.__annotations__)[1:])
        columns = tuple(Column(name, **said) for name, said in stored["columns"].items())
        return cls(columns, stored.get("missing", MISSING), stored.get("decimal", ""))

    def save(self, path: str | os.PathLike) -> None:
        """As TOML, for people to read, edit and send to other sites."""
        import tomlkit

        with atomic_write(Path(path)) as file:
            file.write(tomlkit.dumps(self.to_dict()).encode())

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Schema":
        try:
            stored = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
            check_format(Path(path), stored.get("format", FORMAT), FORMAT)
            return cls.from_dict({"columns": {}} | stored)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a usable schema: {error}") from error

    def present(self, given: pa.Array, column: Column) -> pa.Array:
        """With a null for each cell that is missing."""
        marks = {mark.lower() for mark in (*self.missing, *column.missing)}
        return cells.without(given, marks - set(map(str.lower, column.categories)))

    def read_inputs(self, sheet: Sheet) -> np.ndarray:
        """Rows × input columns, with NaN for a gap.

        A date or duration is in days. A category is its position in the column's list, and
        whatever is not listed comes after the last.
        """
        inputs = self.inputs
        sheet.require([column.name for column in inputs])
        mark = sheet.decimal_mark([column.name for column in inputs if column.kind == "number"])
        values = np.empty((len(sheet.frame), len(inputs)), order="F")
        for place, column in enumerate(inputs):
            values[:, place] = self._read(sheet, column, mark)
        return values

    def read_labels(self, sheet: Sheet) -> np.ndarray:
        """Each row's position among the label's categories, or −1 where it has no label."""
        [label] = self.with_role("label")
        positions = self._read(sheet, label, "")
        strangers = positions == len(label.categories)
        if strangers.any():
            problem = "is not among the label's `categories` in the schema"
            raise sheet.misfit(label.name, int(strangers.argmax()), problem)
        return np.nan_to_num(positions, nan=-1).astype(int)

    def read_groups(self, sheets: Sequence[Sheet]) -> np.ndarray | None:
        """A number for each row of the sheets, shared by one person's rows in whichever of them."""
        ids = []
        for column in self.with_role("group"):
            pieces = [
                sheet.cells(column.name) if column.name in sheet else pa.nulls(len(sheet.frame))
                for sheet in sheets
            ]
            text = pc.utf8_lower(self.present(cells.joined(pieces), column))
            keys = pc.replace_substring_regex(text, r"^0+\B|\.0+$|\s", "")
            ids.append(keys.dictionary_encode().indices.fill_null(-1).to_numpy())
        return holdout.linked(ids) if ids else None

    def _read(self, sheet: Sheet, column: Column, mark: str) -> np.ndarray:
        given = self.present(sheet.cells(column.name), column)
        try:
            if column.role == "label" or column.kind == "category":
                return _as_positions(cells.as_text(given), column.categories)
            if column.kind == "date":
                return cells.as_dates(cells.as_text(given), column.formats, column.last_year)
            if column.kind == "duration":
                return cells.as_durations(cells.as_text(given))
            mark = "." if sheet.stores_fractions(column.name) else mark
            return cells.as_numbers(given, column.unit, mark, self.decimal)
        except BadCell as error:
            raise sheet.misfit(column.name, error.position, str(error)) from error


def _as_positions(given: pa.Array, categories: tuple[str, ...]) -> np.ndarray:
    names, positions = cells.distinct_names(given)
    places = np.array([*cells.look_up(names, categories), np.nan])
    errors = cells.matches(pa.array([*names, ""]), ERROR) & (places < 0)
    if errors.any():
        raise BadCell(errors[positions], "is a spreadsheet's error; correct or empty the cell")
    return np.where(places < 0, len(categories), places)[positions]
