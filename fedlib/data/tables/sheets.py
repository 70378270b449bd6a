"""One table from one source: CSV in any dialect, Excel, Parquet or a DataFrame."""

import contextlib
import csv
import itertools
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Number
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedlib.data.tables.cells import column_key, decimal_mark, tidy_name
from fedlib.errors import InputError
from fedlib.memory import check_memory

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
MOST_BYTES = 2 * 2**30
TITLE_ROWS = 30


class Misfit(InputError):
    """A table does not fit its schema. `column` may be shared; the message may quote a cell."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class Sheet:
    """A table's cells, whose columns are found by name, whatever their case and spacing.

    The frame's index is what errors call its rows: a file's own numbers, or a DataFrame's index.
    An index that has a name is a column, as it is in a file.
    """

    def __init__(self, source: object, frame: pd.DataFrame) -> None:
        levels = [name for name in frame.index.names if name and name not in frame]
        self.source = source
        self.frame = frame.reset_index(levels) if levels else frame
        self.names: list[str] = []
        self._columns: dict[str, list[pd.Series]] = defaultdict(list)
        self._cells: dict[str, pa.Array] = {}
        for name, column in self.frame.items():
            if str(name).strip() or column.notna().any():  # not an empty column beside the table
                self.names.append(tidy_name(name) or "unnamed")
                self._columns[column_key(self.names[-1])].append(column)

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._columns

    def require(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self]:
            listed = ", ".join(map(repr, absent[:20]))
            raise Misfit(f"{self.source}: the rows lack the column {listed}", absent[0])

    def column(self, name: str) -> pd.Series:
        self.require([name])
        columns = self._columns[column_key(name)]
        if len(columns) > 1:
            problem = f"has {len(columns)} columns called {column_key(name)!r}"
            raise Misfit(f"{self.source} {problem}; rename one, or name them in `ignore`", name)
        return columns[0]

    def cells(self, name: str) -> pa.Array:
        if name not in self._cells:
            try:
                self._cells[name] = _as_cells(self.column(name))
            except UnicodeError as error:
                problem = f"column {name!r} holds no text or numbers; name it in `ignore`"
                raise Misfit(f"{self.source}: {problem}", name) from error
        return self._cells[name]

    def stores_fractions(self, name: str) -> bool:
        """Whether some of its text was made here from numbers, and so has decimal points."""
        column = self.column(name)
        stored = column.dropna().unique() if column.dtype in (object, "category") else ()
        return any(isinstance(cell, Number) and "." in str(cell) for cell in stored)

    def decimal_mark(self, names: Sequence[str]) -> str:
        return decimal_mark(self.cells(name) for name in names if not self.stores_fractions(name))

    def select(self, names: Sequence[str]) -> pd.DataFrame:
        """Those of these columns that it has, as they were written."""
        found = {name: self._columns[column_key(name)][0] for name in names if name in self}
        columns = {name: column.to_numpy() for name, column in found.items()}
        return pd.DataFrame(columns, range(len(self.frame)))

    def take(self, kept: np.ndarray) -> "Sheet":
        return self if kept.all() else Sheet(self.source, self.frame[kept])

    def misfit(self, name: str, position: int, problem: str) -> Misfit:
        place = f"{self.source}, row {self.frame.index[position]}, column {name!r}"
        cell = self.column(name).iloc[position]
        shown = "an empty cell" if pd.isna(cell) else repr(str(cell)[:80])
        return Misfit(f"{place}: {shown} {problem}", name)


def _as_cells(column: pd.Series) -> pa.Array:
    if column.dtype == object:
        column = column.infer_objects()
    if column.dtype.kind == "f":
        return pa.array(column.to_numpy(float, na_value=np.nan), from_pandas=True)
    if column.dtype.kind in "iu":
        return pa.chunked_array(pa.array(column)).combine_chunks()
    text = pa.chunked_array(pa.array(column.astype("string[pyarrow]").array)).combine_chunks()
    return pc.utf8_trim_whitespace(text.cast(pa.large_string()))


def check_size(source: Path, files: Sequence[Path]) -> None:
    # Packed formats hold about five times their size in text.
    size = sum(f.stat().st_size * (5 if f.suffix.lower() in WORKBOOKS else 1) for f in files)
    if size > MOST_BYTES:
        raise InputError(f"{source} holds {size / 2**30:.1f} GiB; the limit for tables is 2 GiB")
    check_memory(f"reading {source}", 6 * size, "use fewer rows or columns")


def read_sheet(file: Path, expected: Sequence[str]) -> Sheet:
    """The table under the header, which is found by the `expected` names."""
    check_size(file, [file])
    keys = set(map(column_key, expected))
    if file.suffix.lower() == ".parquet":
        frame = read_parquet(file).to_pandas(ignore_metadata=True)  # an index is a column too
        return Sheet(file, frame.set_axis(range(1, len(frame) + 1)))
    read = _read_workbook if file.suffix.lower() in WORKBOOKS else _read_text
    names, body = read(file, keys)
    if body.empty:
        raise InputError(f"{file} has a header, and no rows under it")
    for name, (_, column) in zip(names, body.items(), strict=True):
        if not name.strip() and 0 < column.count() < len(body) / 2:
            row = column.first_valid_index()
            raise InputError(f"row {row} of {file} has a cell that is under no column's name")
    return Sheet(file, body.set_axis(names, axis=1))


def _find_header(rows: Iterable[Sequence[Any]], keys: set[str]) -> tuple[tuple[int, int], int]:
    """How like a header the likest row is, and its position.

    Of the rows that are not mostly empty, it has the most of the expected names, and then reaches
    furthest.
    """
    filled = [
        {place: cell for place, cell in enumerate(row, 1) if pd.notna(cell) and str(cell).strip()}
        for row in rows
    ]
    widest = max(map(len, filled), default=0)
    likeness = {
        position: (len(keys & set(map(column_key, row.values()))), max(row))
        for position, row in enumerate(filled)
        if 2 * len(row) >= widest > 0
    }
    best = max(likeness, key=likeness.__getitem__, default=0)
    return likeness.get(best, (0, 0)), best


def _decoded(file: Path) -> str:
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(file.read_bytes() or b" ", user_encodings=["utf-8", "cp1252"])
    if not str(decoded.original_encoding).startswith(("utf", "cp1252")):
        raise InputError(f"{file} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return str(decoded.unicode_markup).replace("\r\n", "\n").replace("\r", "\n")


def _read_text(file: Path, keys: set[str]) -> tuple[list[str], pd.DataFrame]:
    everything = enumerate(_decoded(file).split("\n"), 1)
    filled = {number: line for number, line in everything if line.strip(" \x1a")}
    if not filled:
        raise InputError(f"{file} is empty")
    try:
        separator, start, names = _find_dialect(filled.values(), keys)
    except csv.Error as error:
        raise InputError(f"{file} is not a readable table: {error}") from error
    numbers = np.array(list(filled))
    # Among the cells of a single column, a blank line is an empty one.
    numbers = numbers[start:] if len(names) > 1 else np.arange(numbers[start - 1], max(filled)) + 1
    lines = [filled.get(number, '""') for number in numbers.tolist()]
    body = _parse(file, lines, numbers, separator, len(names))
    # DuckDB drops an extra cell that is empty. That is safe if every row has one, and no row names.
    longer = [place for place, line in enumerate(lines) if _overflows(line, separator, len(names))]
    if longer and (len(longer) < len(lines) or body.iloc[:, 0].is_unique):
        raise _ragged(f"row {numbers[longer[0]]} of {file}", len(names))
    if len(body) == len(lines):
        return names, body.set_axis(numbers)
    breaks = np.sum([cells.str.count("\n").fillna(0) for _, cells in body.items()], 0, int)
    starts = np.arange(len(body)) + breaks.cumsum() - breaks
    quoted = np.setdiff1d(np.arange(len(lines)), starts)
    whole = [place for place in quoted if lines[place].count(separator) == len(names) - 1]
    if len(whole) > len(quoted) / 2:
        row = numbers[whole[0] - 1]
        raise InputError(f"a quote in row {row} of {file} swallows the rows after it; remove it")
    return names, body.set_axis(numbers[starts])


def _overflows(line: str, separator: str, width: int) -> bool:
    if line[-1] != separator or line.count(separator) < width or not line.strip(separator):
        return False
    return len(next(csv.reader([line], delimiter=separator, skipinitialspace=True))) > width


def _ragged(row: str, width: int) -> InputError:
    return InputError(
        f"{row} does not have the header's {width} cells, so some are under no column's name or "
        "the wrong one; correct or remove it, and give any row names a name in the header"
    )


def _find_dialect(lines: Iterable[str], keys: set[str]) -> tuple[str, int, list[str]]:
    """The separator that gives the likest header, the lines up to its end, and its names."""
    dialects = []
    for separator in ",;\t|":
        reader = csv.reader(map("{}\n".format, lines), delimiter=separator, skipinitialspace=True)
        rows = [(row, reader.line_num) for row in itertools.islice(reader, TITLE_ROWS)]
        likeness, place = _find_header([row for row, _ in rows], keys)
        names, end = rows[place]
        dialects.append((likeness, (separator, end, names)))
    return max(dialects, key=lambda dialect: dialect[0])[1]


def _parse(
    file: Path, lines: list[str], numbers: np.ndarray, separator: str, width: int
) -> pd.DataFrame:
    import duckdb

    columns = {str(place): "VARCHAR" for place in range(width)}
    dialect: dict[str, Any] = {"sep": separator, "quotechar": '"', "escapechar": '"'}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        plain = Path(folder, "table.csv")
        plain.write_bytes("\n".join([*lines, ""]).encode())
        try:
            rows = database.read_csv(
                str(plain), header=False, auto_detect=False, columns=columns, **dialect
            )
            table = pa.table(rows.arrow())
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            line = re.search(r"on Line: (\d+)", str(error))
            place = f"row {numbers[int(line[1]) - 1]} of {file}" if line else str(file)
            if "Expected Number of Columns" in str(error):
                raise _ragged(place, width) from error
            raise InputError(f"{place} has a stray quote, or is not a table's text") from error
    return table.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)


def _read_workbook(file: Path, keys: set[str]) -> tuple[list[str], pd.DataFrame]:
    from python_calamine import CalamineError, SheetVisibleEnum

    quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)  # pandas' call
    try:
        with quiet, pd.ExcelFile(file, engine="calamine") as book:
            sheets = book.book.sheets_metadata
            shown = {sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible}
            titles = [title for title in book.sheet_names if title in shown]
            options = {"keep_default_na": False, "na_values": [""], "dtype": object}
            grids = pd.read_excel(book, titles, header=None, **options)
            merged = {t: book.book.get_sheet_by_name(t).merged_cell_ranges for t in titles}
    except CalamineError as error:
        raise InputError(f"{file} is not a readable table: {error}") from error
    headers = {t: _find_header(g.head(TITLE_ROWS).to_numpy(), keys) for t, g in grids.items()}
    title = max(headers, key=lambda title: headers[title][0])
    (found, width), row = headers[title]
    if not width:
        raise InputError(f"{file} is empty")
    if len(fitting := [t for t in headers if headers[t][0][0] == found > 0]) > 1:
        raise InputError(f"{file} has tables on the sheets {fitting}; save each as its own file")
    grid = grids[title]
    if file.suffix.lower() in (".xlsx", ".xlsm") and grid.iloc[row:].isna().any(axis=None):
        _mark_errors(file, title, grid)
    for (top, left), (bottom, _) in merged[title] or ():
        if row < top < len(grid) and left < grid.shape[1]:  # it stands for each row that it spans
            grid.iloc[top : bottom + 1, left] = grid.iat[top, left]
    body = grid.set_axis(grid.index + 1).iloc[row + 1 :]
    return ["" if pd.isna(name) else str(name) for name in grid.iloc[row]], body


def _mark_errors(file: Path, title: str, grid: pd.DataFrame) -> None:
    """Calamine reads an error, and a formula that was never calculated, as an empty cell."""
    import openpyxl

    empty = set(map(tuple, np.argwhere(grid.isna().to_numpy()) + 1))

    def gaps_of_type(types: Sequence[str], **options: bool) -> set[tuple[int, int]]:
        with contextlib.closing(openpyxl.load_workbook(file, read_only=True, **options)) as book:
            book[title].reset_dimensions()
            cells = itertools.chain.from_iterable(book[title].iter_rows())
            return {(cell.row, cell.column) for cell in cells if cell.data_type in types} & empty

    errors = gaps_of_type(["e", "f"])
    if errors:
        errors -= gaps_of_type(["str", "s"], data_only=True)  # formulas whose value is ""
    for row, column in errors:
        grid.iloc[row - 1, column - 1] = "#ERROR!"


def read_parquet(file: Path, but: str | None = None) -> pa.Table:
    """With the columns that its folders stand for, as in client=3/part-0.parquet."""
    try:
        table = pq.ParquetFile(file).read([n for n in pq.read_schema(file).names if n != but])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error

    for folder in file.parents:
        name, equals, value = map(unquote, folder.name.partition("="))
        if not equals:
            break
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table
