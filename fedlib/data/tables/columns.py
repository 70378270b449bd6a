"""How a table's values become a model's inputs, found from summaries of each client's rows."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.labels import encode, rows_of_each
from fedlib.data.tables import cells
from fedlib.data.tables.schema import FEWEST_ROWS, Column, Schema
from fedlib.data.tables.sheets import Sheet, read_sheet
from fedlib.errors import InputError
from fedlib.memory import check_memory

Message = dict[str, np.ndarray]
Ask = Callable[[Message], Iterable[Message]]  # puts a question to every client
SIGN = np.uint64(1 << 63)


class Summariser:
    """A client's half. It holds training rows as `Schema.read_inputs` gives them, and counts."""

    def __init__(self, schema: Schema, values: np.ndarray) -> None:
        self.inputs = schema.inputs
        self.values = values
        numbers = np.ascontiguousarray(values.T[_is_numeric(self.inputs)])
        self.present = ~np.isnan(numbers)
        bits = numbers.view(np.uint64)
        self.keys = np.where(bits >= SIGN, ~bits, bits | SIGN)  # integers in the numbers' order

    def answer(self, question: Message) -> Message:
        """To an empty question: the count of rows, each column's gaps and each category's rows."""
        if question:
            return {"counts": self._count_next_byte(question["prefixes"], int(question["known"]))}
        counts = [
            np.bincount(codes[codes >= 0].astype(int), minlength=len(column.categories) + 1)
            for column, codes in zip(self.inputs, self.values.T, strict=True)
            if column.kind == "category"
        ]
        return {
            "rows": np.array(len(self.values)),
            "gaps": np.isnan(self.values).sum(0),
            "categories": np.concatenate([np.zeros(0, int), *counts]),
        }

    def _count_next_byte(self, prefixes: np.ndarray, known: int) -> np.ndarray:
        """Of each column's numbers that begin with its two prefixes, which are `known` bytes."""
        beginnings = self.keys >> np.uint64(56 - 8 * known)
        counts = []
        for prefix in np.asarray(prefixes, np.uint64):
            chosen = self.present & (beginnings >> np.uint64(8) == prefix[:, None])
            starts = np.repeat(256 * np.arange(len(prefix)), chosen.sum(1))
            bins = starts + beginnings[chosen].astype(np.uint8)
            counts.append(np.bincount(bins, minlength=256 * len(prefix)).reshape(-1, 256))
        return np.stack(counts)


def _is_numeric(inputs: list[Column]) -> np.ndarray:
    return np.array([column.kind != "category" for column in inputs], bool)


def ask_each(schema: Schema, values: np.ndarray, owners: np.ndarray | None) -> Ask:
    """Questions to clients whose rows are all at hand."""
    names, positions = encode(np.zeros(len(values), int) if owners is None else owners)
    clients = [Summariser(schema, values[rows]) for rows in rows_of_each(positions, len(names))]
    return lambda question: (client.answer(question) for client in clients)


def _total(answers: Iterable[Message]) -> Message:
    return functools.reduce(lambda a, b: {key: np.add(a[key], b[key]) for key in a}, answers)


def _medians(ask: Ask, sizes: np.ndarray) -> np.ndarray:
    """Exact. Each of eight rounds of counts finds one more byte of the two middle values."""
    ranks = np.stack([(sizes - 1) // 2, sizes // 2])
    prefixes = np.zeros(ranks.shape, np.uint64)
    for known in range(8 if len(sizes) else 0):
        answers = ask({"prefixes": prefixes, "known": np.array(known)})
        counts = np.asarray(_total(answers)["counts"])
        below = counts.cumsum(2) <= ranks[..., None]
        ranks = ranks - (counts * below).sum(2)
        prefixes = prefixes << np.uint64(8) | below.sum(2).astype(np.uint8)
    middle = np.where(prefixes >= SIGN, prefixes ^ SIGN, ~prefixes).view(float)
    return np.where(sizes > 0, middle.mean(0), 0)


@dataclass(frozen=True)
class Encoding:
    """One column's inputs. A number has one, and a flag if it has gaps.

    A category has one for gaps if it has any, one for each that is `kept`, and one for all that
    are `pooled`. `gaps` and `pooled` count training rows. One that teaches nothing has none.
    """

    gaps: int = 0
    fill: float | None = None
    kept: tuple[str, ...] = ()
    pooled: int = 0

    def names(self, column: str) -> list[str]:
        flag = [f"{column}: missing"] if self.gaps else []
        if self.fill is not None:
            return [column, *flag]
        rare = [f"{column}: (rare)"] if self.pooled else []
        return [*flag, *(f"{column}: {name}" for name in self.kept), *rare]

    def write(self, column: Column, values: np.ndarray, x: np.ndarray) -> None:
        if self == Encoding():
            return
        gaps = np.isnan(values)
        if self.fill is not None:
            x[:, 0] = np.where(gaps, self.fill, values)
            x[:, 1:] = gaps[:, None]
            return
        own = {name: place for place, name in enumerate(self.kept, 1 if self.gaps else 0)}
        rare = x.shape[1] - 1 if self.pooled else -1
        places = [own.get(name, rare) for name in column.categories]
        places += [rare, 0 if self.gaps else -1]  # for what is not listed, and for a gap
        chosen = np.array(places)[np.where(gaps, -1, values).astype(int)]
        x[chosen >= 0, chosen[chosen >= 0]] = 1

    def describe(self, column: Column) -> str:
        if self == Encoding():
            return "left out: the training rows do not differ in it"
        if self.fill is None:
            shown = [*self.kept[:5], "…"] if len(self.kept) > 5 else self.kept
            text = f"an input for each of {len(self.kept)} categories: {', '.join(shown)}"
            text += f"; {self.pooled:,} rows of rare ones, pooled" if self.pooled else ""
            return text + (f"; {self.gaps:,} missing, flagged" if self.gaps else "")
        kinds = {"date": "a date, as days since 1970", "duration": "a duration, in days"}
        text = kinds.get(column.kind, f"a number, in {column.unit}" if column.unit else "a number")
        gaps = f"; {self.gaps:,} missing, flagged and set to {self.fill:g}"
        return text + (gaps if self.gaps else "")


class Encoded(np.ndarray):
    """A table's rows as a model reads them, which no plain array can be known to be."""


@dataclass(frozen=True)
class Table:
    """A schema, and an encoding for each of its inputs. Scaling follows in the model."""

    schema: Schema
    encodings: tuple[Encoding, ...]
    reordered: bool = False  # by name, so that the order of a file's columns decides nothing

    @classmethod
    def merged(cls, schema: Schema, ask: Ask) -> "Table":
        """The server's half. It sees only sums of the clients' counts."""
        inputs = schema.inputs
        total = _total(ask({}))
        sizes = total["rows"] - np.asarray(total["gaps"], int)
        medians = iter(_medians(ask, sizes[_is_numeric(inputs)]).tolist())
        counts = iter(total["categories"])
        encodings = []
        for column, size in zip(inputs, sizes.tolist(), strict=True):
            gaps = int(total["rows"]) - size
            if column.kind == "category":
                own = {name: next(counts) for name in column.categories}
                kept = tuple(name for name in own if own[name] >= FEWEST_ROWS)
                pooled = next(counts) + sum(n for n in own.values() if n < FEWEST_ROWS)
                encoding = Encoding(gaps, kept=kept, pooled=int(pooled))
            else:
                encoding = Encoding(gaps, fill=next(medians))
            is_constant = column.kind == "category" and len(encoding.names("")) == 1
            encodings.append(encoding if size and not is_constant else Encoding())
        if set(encodings) <= {Encoding()}:
            raise InputError("the table has no column to learn from")
        return cls(schema, tuple(encodings), reordered=inputs != schema.with_role("input"))

    def _columns(self) -> Iterable[tuple[Column, Encoding, slice]]:
        """Each input column, its encoding, and where its inputs lie."""
        start = 0
        for column, encoding in zip(self.schema.inputs, self.encodings, strict=True):
            end = start + len(encoding.names(column.name))
            yield column, encoding, slice(start, end)
            start = end

    @property
    def inputs(self) -> list[str]:
        return [name for column, own, _ in self._columns() for name in own.names(column.name)]

    def encode(self, values: np.ndarray) -> np.ndarray:
        shape = (len(values), len(self.inputs))
        check_memory("encoding the table", 12.0 * shape[0] * shape[1], "use fewer rows or columns")
        x = np.zeros(shape, np.float32, order="F")
        for own, (column, encoding, places) in zip(values.T, self._columns(), strict=True):
            encoding.write(column, own, x[:, places])
        return np.ascontiguousarray(x)

    def refilled(self, x: np.ndarray, rows: np.ndarray) -> tuple["Table", np.ndarray]:
        """With the medians of these rows of the encoded `x`, and `x` filled with them.

        The inputs stay the same, so that a model built for this table fits the result.
        """
        x = np.array(x)
        encodings = []
        for _, encoding, places in self._columns():
            if encoding.fill is not None and encoding.gaps:
                numbers, gaps = x[:, places.start], x[:, places.start + 1] == 1
                known = numbers[rows & ~gaps]
                fill = float(np.median(known)) if len(known) else 0.0
                numbers[gaps] = fill
                encoding = replace(encoding, fill=fill)
            encodings.append(encoding)
        return replace(self, encodings=tuple(encodings)), x

    def sheet(self, given: Any) -> Sheet:
        """From a path, a DataFrame, or one or more dicts."""
        if isinstance(given, Sheet):
            return given
        if isinstance(given, str | os.PathLike):
            return read_sheet(Path(given), [column.name for column in self.schema.columns])
        is_row = isinstance(given, dict) and not any(map(np.ndim, given.values()))
        rows = [given] if is_row or isinstance(given, pd.Series) else given
        return Sheet("the table", pd.DataFrame(rows))

    def __call__(self, given: Any) -> np.ndarray:
        sheet = self.sheet(given)
        values = self.schema.read_inputs(sheet)
        for own, (column, encoding, _) in zip(values.T, self._columns(), strict=True):
            strangers = own == len(column.categories)
            if encoding.kept and not encoding.pooled and strangers.any():
                problem = "is a category that training never saw, and sets no input"
                told = sheet.misfit(column.name, int(strangers.argmax()), problem)
                warnings.warn(str(told), stacklevel=2)
        return self.encode(values)

    def report(self) -> pd.DataFrame:
        """What was done to each column."""
        done = {column.name: own.describe(column) for column, own, _ in self._columns()}
        for column in self.schema.with_role("group"):
            done[column.name] = "left out: it is an id, and rows that share one stay together"
        for column in self.schema.with_role("ignored"):
            done[column.name] = f"left out: {column.note or 'the schema says so'}"
        return pd.DataFrame({"column": list(done), "treatment": list(done.values())})

    def to_dict(self) -> dict[str, Any]:
        """Without the names of categories that too few of the training rows hold."""
        schema = self.schema.to_dict()
        for column, encoding, _ in self._columns():
            told = {name.lower() for name in (*encoding.kept, *self.schema.missing)}
            if column.categories:
                common = [name for name in column.categories if name.lower() in told]
                schema["columns"][column.name]["categories"] = common
        return vars(self) | {"schema": schema, "encodings": list(map(vars, self.encodings))}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Table":
        if "schema" not in stored:
            return _from_format_2(stored)
        encodings = (Encoding(**e | {"kept": tuple(e["kept"])}) for e in stored["encodings"])
        return cls(Schema.from_dict(stored["schema"]), tuple(encodings), stored["reordered"])


def _from_format_2(stored: dict[str, Any]) -> Table:
    """Those runs stored no units, and of a date's format only whether its day came first."""
    firsts = {True: ["%d"], False: ["%m"], None: []}[stored["day_first"]]
    said: dict[str, dict[str, Any]] = {
        "number": {"unit": cells.ANY},
        "date": {"formats": [cells.ANY, *firsts], "last_year": 2068},
    }
    columns, encodings = [], []
    for old in stored["columns"]:
        if old["kind"] == "category":
            kept = tuple(filter(None, old["values"]))
            columns.append(Column(old["name"], kind="category", categories=kept))
            encodings.append(Encoding(old["values"].count(""), kept=kept))
        else:
            columns.append(Column(old["name"], kind=old["kind"], **said[old["kind"]]))
            encodings.append(Encoding(old["gaps"], old["fill"]))
    client = stored["client_column"]
    left_out = {name: why for name, why in stored["left_out"].items() if name != client}
    columns += [Column(name, "ignored", note=why) for name, why in left_out.items()]
    columns += [Column(client, "client")] if client else []
    schema = Schema(tuple(columns), decimal=stored["decimal"] or "")
    return Table(schema, tuple(encodings), stored["reordered"])
