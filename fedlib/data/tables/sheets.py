"""One table from one file: CSV in any dialect, Excel or Parquet."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedlib.data.tables.cells import column_key
from fedlib.errors import InputError
from fedlib.memory import check_memory

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
MOST_BYTES = 2 * 2**30
TITLE_ROWS = 30


def check_size(source: Path, files: Sequence[Path]) -> None:
    # Packed formats hold about five times their size in text.
    size = sum(f.stat().st_size * (5 if f.suffix.lower() in WORKBOOKS else 1) for f in files)
    if size > MOST_BYTES:
        raise InputError(
            f"{source} holds {size / 2**30:.1f} GiB, and the limit for tables is 2 GiB"
        )
    check_memory(f"reading {source}", 6 * size, "use fewer rows or columns")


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


def read_sheet(file: Path, expected: Sequence[str]) -> pd.DataFrame:
    """The table under the header, which is the row with the most of the `expected` names."""
    check_size(file, [file])
    if file.suffix.lower() == ".parquet":
        return tidy(file, read_parquet(file).to_pandas())
    keys = set(map(column_key, expected))

    def likeness(row: Any) -> tuple[bool, int]:
        present = [column_key(cell) for cell in row if pd.notna(cell) and str(cell).strip()]
        return not keys.isdisjoint(present), len(present)

    def header(grid: pd.DataFrame) -> tuple[tuple[bool, int], int]:
        rows = [likeness(row) for row in grid.head(TITLE_ROWS).to_numpy()] or [(False, 0)]
        return max(rows), rows.index(max(rows))

    grids = {name: grid for name, grid in _grids(file).items() if len(grid)}
    if not grids:
        raise InputError(f"{file} is empty")
    if len(fitting := [name for name, grid in grids.items() if header(grid)[0][0]]) > 1:
        raise InputError(f"{file} has tables on the sheets {fitting}; save each as its own file")
    grid = grids[fitting[0]] if fitting else next(iter(grids.values()))
    row = header(grid)[1]
    names, body = grid.iloc[row], grid.iloc[row + 1 :].dropna(how="all")
    if body.empty:
        raise InputError(f"{file} has a header, and no rows under it")
    for place in names.index[names.isna()]:
        if 0 < body[place].count() < len(body) / 2:
            line = body[place].first_valid_index() + 1
            raise InputError(f"row {line} of {file} has a cell that is under no column's name")
    first = body.iloc[:, names.notna().argmax()]
    body = body[~first.eq(names.dropna().iloc[0]).fillna(False).to_numpy(bool)]  # a repeated header
    return tidy(file, body.set_axis(names.fillna("").tolist(), axis=1).infer_objects())


def tidy(source: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """With plain, distinct names, and without the empty columns beside a table."""
    names = [" ".join(str(name).lstrip("\ufeff").split()) for name in frame.columns]
    kept = [bool(name) or frame.iloc[:, i].notna().any() for i, name in enumerate(names)]
    frame = frame.set_axis([name or "unnamed" for name in names], axis=1).loc[:, kept]
    for key, count in Counter(map(column_key, frame.columns)).items():
        if count > 1:
            raise InputError(f"{source} has {count} columns called {key!r}; rename one")
    return frame.reset_index(drop=True)


def _grids(file: Path) -> dict[Any, pd.DataFrame]:
    import charset_normalizer
    import duckdb
    from python_calamine import CalamineError

    try:
        if file.suffix.lower() in WORKBOOKS:
            options: Any = {"header": None, "keep_default_na": False, "na_values": [""]}
            return pd.read_excel(file, sheet_name=None, engine="calamine", **options)
        usual = ["utf_8", "utf_16", "cp1252"]
        text = charset_normalizer.from_path(file, cp_isolation=usual, threshold=1).best()
        if text is None:
            raise InputError(f"{file} is not text; save it as UTF-8")
        with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
            plain = Path(folder, "table.csv")
            plain.write_bytes(re.sub(rb"\r\n?", b"\n", str(text).encode()))
            options = {
                "header": False,
                "all_varchar": True,
                "null_padding": True,
                "parallel": False,
            }
            rows = database.read_csv(str(plain), quotechar='"', comment="", **options)
            return {
                "": pa.table(rows.arrow()).to_pandas(
                    types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get
                )
            }
    except (duckdb.Error, CalamineError) as error:
        raise InputError(f"{file} is not a readable table: {str(error).splitlines()[0]}") from error
