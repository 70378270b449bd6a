"""What a table's cells say: missing values, numbers and dates, as spreadsheets spell them."""

import contextlib
import re
import unicodedata
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from fedlib.data.labels import as_name
from fedlib.errors import InputError

BLANK = ("", "?", "#n/a")
NO_LABEL = (*BLANK, "na", "n/a", "nan", "null", "<na>")
MISSING = (*NO_LABEL, "none", "n.a.", "missing", "-", "--", "–", "—", ".")
# A sign and currency, the digits, and a unit.
QUANTITY = r"^(?P<sign>[-+−(]?)[$€£¥]? ?(?P<inner>-?)(?P<digits>[.,]?\d[\d.,'’ \x{a0}\x{202f}]*"
QUANTITY += r"(?:[eE][-+]?\d+)?)\)? ?(?P<unit>[%$€£¥°µ/²a-zA-Z]*)$"
GAPS = r"'’ \x{a0}\x{202f}"  # between thousands
SPELLINGS = {
    mark: rf"^(\d*|[1-9]\d{{0,2}}([{other}{GAPS}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}
MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?|"
DATE += rf"(\d\d?[- ]{MONTH}[- ]\d\d|(\d\d? )?{MONTH}( \d\d?,?)? \d\d\d\d|\d\d?-{MONTH}-\d\d\d\d)"


def key_of(name: Any) -> str:
    """What is left of a name without its case, its stray spaces and a number's spelling."""
    text = " ".join(unicodedata.normalize("NFKC", as_name(name)).lstrip("\ufeff").split())
    if re.fullmatch(r"-?\d+[.,]0*", text):
        return text.replace(",", ".").partition(".")[0]
    return (
        (text.casefold().removesuffix(".") or text) if len(text) > 1 else text
    )  # 'a' and 'A' may be two classes


def column_key(name: Any) -> str:
    return key_of(name).casefold().replace("_", " ")


def as_text(column: pd.Series, missing: tuple[str, ...] = MISSING) -> pd.Series:
    """Each value in its commonest spelling, and NaN where it is missing."""
    positions, distinct = pd.factorize(column)
    names = pd.Series(
        [" ".join(as_name(value).split()) for value in distinct.tolist()], dtype=object
    )
    names = names.str.replace(r"^(-?\d+)[.,]0*$", r"\1", regex=True)
    counts = np.bincount(positions[positions >= 0], minlength=len(names))
    by_use = names.iloc[np.argsort(-counts, kind="stable")]
    names = by_use.groupby(by_use.map(key_of)).transform("first").sort_index()
    spelt = [*names.where(~names.str.casefold().isin(missing)), np.nan]
    return pd.Series(np.array(spelt, object)[positions], column.index, object, column.name)


def _cells(column: pd.Series) -> pa.Array:
    cells = pc.utf8_trim_whitespace(pa.array(column.astype("string[pyarrow]")))
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)


def _all(flags: pa.Array) -> bool:
    return pc.all(flags).as_py() is not False


def _digits(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.struct_field(pc.extract_regex(cells, QUANTITY), "digits"))


def decimal_mark(frame: pd.DataFrame) -> str | None:
    """The mark of this file's decimals, if its numbers leave no doubt."""
    marks = set()
    for _, column in frame.iloc[:: 1 + len(frame) // 2000].items():
        if not types.is_numeric_dtype(column):
            digits = _digits(_cells(column))
            fits = [
                m for m, form in SPELLINGS.items() if _all(pc.match_substring_regex(digits, form))
            ]
            marks |= set(fits) if len(fits) == 1 else set()
    return marks.pop() if len(marks) == 1 else None


def as_numbers(column: pd.Series, mark: str | None, known: bool = False) -> pd.Series | None:
    """None for a column of text, unless it is `known` to be one of numbers."""
    if types.is_numeric_dtype(column):
        return column.astype(float)
    cells = _cells(column)
    if mark != "," or cells.null_count == len(cells):
        with contextlib.suppress(pa.ArrowInvalid):
            return pd.Series(pc.cast(cells, pa.float64()).to_numpy(False), column.index)
    parts = pc.extract_regex(cells, QUANTITY)
    sign, inner, digits, unit = (pc.struct_field(parts, field) for field in range(4))
    digits = pc.utf8_trim_whitespace(digits)
    units = sorted(pc.value_counts(pc.drop_null(unit)).to_pylist(), key=lambda u: -u["counts"])
    numeric = pc.and_kleene(pc.is_valid(parts), pc.equal(unit, units[0]["values"] if units else ""))
    fits = {
        m: pc.and_kleene(numeric, pc.match_substring_regex(digits, form)).fill_null(False)
        for m, form in SPELLINGS.items()
    }
    counts = {m: pc.sum(flags).as_py() or 0 for m, flags in fits.items()}
    best = max(counts, key=lambda m: (counts[m], m == (mark or ".")))
    if len(strays := cells.filter(pc.invert(fits[best])).drop_null()):
        distinct = len(pc.unique(digits.drop_null()))
        if (
            not known
            and counts[best] <= len(strays)
            and distinct <= max(10, len(pc.unique(cells)) / 2)
        ):
            return None
        raise InputError(
            f"column {column.name!r} holds numbers, but also {strays[0].as_py()!r}; correct or "
            "empty such cells, or name the column in `ignore` or in `categories`"
        )
    grouped = digits.filter(pc.match_substring(digits, ",")).drop_null()
    if counts["."] == counts[","] and len(grouped) and not mark:
        raise InputError(
            f"column {column.name!r}: is the comma of {grouped[0].as_py()!r} a decimal mark? "
            "Nothing in the file tells; save it with decimal points and no thousands separators"
        )
    plain = pc.replace_substring_regex(digits, rf"[^\deE+\-{best}]", "")
    values = pc.cast(pc.replace_substring(plain, best, "."), pa.float64()).to_numpy(False)
    minus = pc.or_(pc.is_in(sign, pa.array(["-", "−", "("])), pc.is_in(inner, pa.array(["-"])))
    return pd.Series(np.where(minus.to_numpy(False), -values, values), column.index)


def as_dates(column: pd.Series, day_first: bool | None) -> tuple[pd.Series, bool | None] | None:
    """The dates, and whether their day came first where that shows. None for any other column."""
    if types.is_numeric_dtype(column):
        return None
    if types.is_datetime64_any_dtype(column):
        return pd.to_datetime(column, utc=True), None
    text = pd.Series(_cells(column).to_numpy(False), column.index, object)
    sample = text.dropna().iloc[:200]
    if not len(sample) or sample.str.fullmatch(DATE).mean() <= 0.5:
        return None
    readings: dict[bool | None, pd.Series] = {}
    for first, form in _date_forms(sample.iloc[0]).items():
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            readings[first] = pd.to_datetime(text, format=form, utc=True)
    if len(readings) == 2 and readings[True].equals(readings[False]):
        return readings[True], None
    if len(readings) == 1 or day_first in readings:
        first = next(iter(readings)) if len(readings) == 1 else day_first
        return readings[first], first
    problem = "could have their day or their month first" if readings else "are not all in one form"
    raise InputError(
        f"the dates of column {column.name!r}, such as {sample.iloc[0]!r}, {problem}; write them "
        "as 2024-01-31, or name the column in `ignore`"
    )


def _date_forms(example: str) -> dict[bool | None, str]:
    """The ways to read it, by whether the day comes first. None where that cannot be in doubt."""
    if not (
        parts := re.match(
            r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)( \d\d?:\d\d(:\d\d)?)?( [AP]M)?$", example
        )
    ):
        return {None: "ISO8601" if re.match(r"\d{4}[-/.]", example) else "mixed"}
    year, hour = "%Y" if len(parts[2]) == 4 else "%y", " %I:%M" if parts[5] else " %H:%M"
    clock = hour * bool(parts[3]) + ":%S" * bool(parts[4]) + " %p" * bool(parts[5])
    return {
        True: parts[1].join(["%d", "%m", year]) + clock,
        False: parts[1].join(["%m", "%d", year]) + clock,
    }
