"""What cells say, as spreadsheets spell it: gaps, names, numbers, dates and durations.

A column's cells are an Arrow array of text, or of numbers where the file stores numbers.
"""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedlib.data.labels import as_name

ANY_UNIT = "*"
CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹]|USD|EUR|GBP|CHF"
QUANTITY = (
    rf"^(?P<sign>[-+−–(]?)(?P<currency>{CURRENCY}|) ?(?P<minus>[-−]?)"
    r"(?P<digits>[.,]?\d[\d.,'’ \x{a0}\x{202f}]*(?:[eE][-+]?\d+)?)\)? ?"
    r"(?P<unit>[%$€£¥₹°µμ²³a-zA-Z]*(?:/[µμ²³a-zA-Z]+[23]?)*)$"
)
SPELLINGS = {  # of a number's digits, by its decimal mark
    mark: rf"^(\d*|[1-9]\d{{0,2}}([{other}'’ \x{{a0}}\x{{202f}}]\d{{3}})+)"
    rf"([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}
TRUE_OR_FALSE = "^(?i:true|false|0|1)$"
DURATION = r"^(-?\d+ days?,? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?$"
MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
DATE = (
    rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]?{MONTH}[- ]?\d\d(\d\d)?"
    rf"|{MONTH}( \d\d?,?)? \d{{4}})([ T:,].*)?$"
)
DATE_FIELDS = {  # replaced in this order
    r"(?<!\d)\d\d?:\d\d(?=.*[AP]M$)": "%I:%M",
    r"(?<!\d)\d\d?:\d\d": "%H:%M",
    r"(?<=%M):\d\d": ":%S",
    r"(?<=%S)\.\d+": ".%f",
    r"[AP]M$": "%p",
    r"\d{4}": "%Y",
}


class BadCell(ValueError):
    """The first of the marked cells is not what its column should hold."""

    def __init__(self, marked: Any, problem: str) -> None:
        super().__init__(problem)
        self.position = int(np.argmax(marked))


def tidy_name(value: Any) -> str:
    """Without stray spaces or control characters, and with 1.0 as 1."""
    words = re.sub(r"\x1b\[[\d;]*m|[\x00\ufeff\u200b]", "", as_name(value)).split()
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", " ".join(words))


def key_of(name: Any) -> str:
    """What is left of a name without its case, its leading zeros or a full stop."""
    text = unicodedata.normalize("NFKC", tidy_name(name)).casefold()
    return re.sub(r"^0+(?=\d+$)|(?<=.)\.$", "", text)


@functools.lru_cache(2**16, typed=True)
def column_key(name: Any) -> str:
    return tidy_name(name).casefold().replace("_", " ")


def as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_floating(cells.type):
        with contextlib.suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())  # or a long id would get an exponent
    return cells.cast(pa.large_string())


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_large_string(cells.type)


def joined(pieces: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays([as_text(piece) for piece in pieces])


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(False)


def without(cells: pa.Array, marks: Iterable[str]) -> pa.Array:
    """With a null for each empty cell and each of these marks, in whatever case."""
    if not is_text(cells):
        numbers = [float(mark) for mark in marks if re.fullmatch(r"-?\d*\.?\d+", mark)]
        gaps = np.isin(cells.to_numpy(False), numbers)
    else:
        gaps = pc.is_in(pc.ascii_lower(cells), pa.array(["", *map(str.lower, marks)]))
    return pc.if_else(gaps, None, cells)


def distinct_names(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct values, and each cell's position among them: −1 for a gap."""
    encoded = cells.dictionary_encode()
    names = [tidy_name(value) for value in encoded.dictionary.to_pylist()]
    return names, encoded.indices.fill_null(-1).to_numpy()


def count_names(cells: pa.Array) -> Counter[str]:
    names, positions = distinct_names(cells)
    counts = Counter[str]()
    for name, count in zip(names, np.bincount(positions[positions >= 0]), strict=True):
        counts[name] += int(count)
    return counts


def look_up(names: Iterable[Any], known: Sequence[str]) -> list[int]:
    """Each name's position among the known: as it is spelt, or else by a key that only one has.

    A stranger gets −1. A single letter keeps its case.
    """
    exact = {name: position for position, name in enumerate(known)}
    alike = defaultdict(list)
    for name, position in exact.items():
        alike[key_of(name)].append(position)

    def position_of(name: str) -> int:
        if name in exact:
            return exact[name]
        candidates = [] if len(name) == 1 and name.isalpha() else alike[key_of(name)]
        return candidates[0] if len(candidates) == 1 else -1

    return [position_of(tidy_name(name)) for name in names]


def merge_spellings(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """The name that each spelling stands for, and any spellings that may or may not be one name.

    A word is the same in any case. Short codes differ by case where the column shows it: by
    having nothing else (AA, Aa, aa), or by a common code with a capital inside it (hid, hId).
    """
    by_key = defaultdict(list)
    for name, _ in counts.most_common():
        by_key[key_of(name)].append(name)
    alike = [names for names in by_key.values() if len(names) > 1]
    meant = {name: name for name in counts}
    if len(by_key) == 1 and not _is_one_word(list(counts)):
        return meant, []
    for name in itertools.chain(*alike):
        if len(name) <= 4 and counts[name] >= 5 and re.search("[a-z][A-Z]", name):
            return meant, []
    for names in filter(_is_one_word, alike):
        meant |= dict.fromkeys(names, names[0])
    return meant, next(itertools.filterfalse(_is_one_word, alike), [])


def _is_one_word(spellings: list[str]) -> bool:
    words = [set(name.split()) for name in spellings]
    differing = " ".join(set.union(*words) - set.intersection(*words))
    is_word = re.search(r"(?i)[^\W\d_]{3}|\bno\b", differing)
    return bool(is_word) and not re.search("[a-z][A-Z]", differing)


def split_quantities(cells: pa.Array) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """Whether each cell is negative, its digits and its unit. Other text gets nulls."""
    parts = pc.extract_regex(cells, QUANTITY)
    sign, currency, minus, digits, unit = parts.flatten()
    negative = matches(sign, "[-−–(]") | matches(minus, ".")
    unit = pc.binary_join_element_wise(currency, unit, pa.scalar("", unit.type))
    return negative, pc.utf8_trim_whitespace(digits), unit


def decimal_mark(columns: Iterable[pa.Array]) -> str:
    """The decimal mark of these columns of numbers, or "" where they leave doubt."""
    texts = [cells for cells in columns if is_text(cells)]
    if not texts:
        return ""
    cells = pa.concat_arrays(texts)
    digits = split_quantities(cells[:: 1 + len(cells) // 50_000])[1]
    point, comma = (matches(digits, spelling) for spelling in SPELLINGS.values())
    if (point & ~comma).any() == (comma & ~point).any():
        return ""
    return "." if (point & ~comma).any() else ","


def as_numbers(cells: pa.Array, unit: str, mark: str) -> np.ndarray:
    """A column may leave out its `unit`, unless it is a percentage: 0.5 could be 50%."""
    present = cells.is_valid().to_numpy(False)
    if unit == "%" and present.any() and not matches(as_text(cells), "%").any():
        raise BadCell(present, "lacks the column's unit, %; add it")
    if not is_text(cells):
        values = cells.to_numpy(False).astype(float)
    elif _is_true_or_false(cells[:100]) and _is_true_or_false(cells):
        values = np.where(present, matches(cells, "^(?i:true|1)$"), np.nan)
    else:
        values = _parse_numbers(cells, present, unit, mark)
    _check(present, np.abs(values) <= np.finfo(np.float32).max, "is infinite, or too large")
    return values


def _is_true_or_false(cells: pa.Array) -> bool:
    return bool(matches(cells.drop_null(), TRUE_OR_FALSE).all())


def plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """None unless all are written as a program writes them."""
    try:
        cells[:100].cast(pa.float64())  # a whole column is slow to fail
        return cells.cast(pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowInvalid:
        return None


def _parse_numbers(cells: pa.Array, present: np.ndarray, unit: str, mark: str) -> np.ndarray:
    plain = cells
    if mark == ",":  # points may now part thousands, and must not pass for decimal ones
        plain = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    if (values := plain_numbers(plain)) is not None:
        return values
    negative, digits, units = split_quantities(cells)
    fits = {decimal: matches(digits, spelling) for decimal, spelling in SPELLINGS.items()}
    best = max(fits, key=lambda decimal: (fits[decimal].sum(), decimal == mark))
    _check(present, fits[best], "is not a number like the others")
    if not mark and fits[","].sum() == fits["."].sum() and matches(digits, ",").any():
        raise BadCell(
            matches(digits, ","),
            'has a comma that could mark decimals or thousands; write `decimal = ","` or '
            '`decimal = "."` in a schema',
        )
    if unit == ANY_UNIT or pc.all(pc.equal(units, "")).as_py():
        unit = units.drop_null()[0].as_py()
    same = pc.equal(pc.utf8_lower(units), unit.lower()).fill_null(False).to_numpy(False)
    _check(present, same, f"is not in the column's unit, {unit}" if unit else "has a unit")
    plain = pc.replace_substring_regex(digits, rf"[^\deE+\-{best}]", "")
    values = pc.replace_substring(plain, best, ".").cast(pa.float64()).to_numpy(False)
    return np.where(negative, -values, values)


def _check(present: np.ndarray, fits: np.ndarray, problem: str) -> None:
    if (present & ~fits).any():
        raise BadCell(present & ~fits, f"{problem}; correct or empty the cell")


def date_formats(example: str) -> list[str]:
    """The formats in which this date could be written, other than ISO 8601."""
    shape = example.upper()
    for pattern, field in DATE_FIELDS.items():
        shape = re.sub(pattern, field, shape, count=1)
    shape = re.sub(r"\d+", "{}", re.sub(MONTH, "{month}", shape.replace("{", "").replace("}", "")))
    if "{month}" in shape:
        return [shape.format("%d", "%y", *"---", month=month) for month in ("%b", "%B")]
    if shape.startswith("%Y") or shape.count("{}") > 3:
        return []
    orders = [("%d", "%m", "%y"), ("%m", "%d", "%y")]
    if shape.startswith("{}-{}-{}"):
        orders.append(("%y", "%m", "%d"))
    return [shape.format(*order) for order in orders]


def read_dates(cells: pa.Array, form: str) -> pd.Series:
    return pd.to_datetime(cells.to_pandas(), format=form, utc=True, errors="coerce")


def as_dates(cells: pa.Array, formats: Sequence[str], last_year: int | None) -> np.ndarray:
    """Days since 1970. One format must fit the whole column: ISO 8601, or one of those given."""
    present = cells.is_valid().to_numpy(False)
    formats = ["ISO8601", *formats]
    possible = [form for form in formats if read_dates(cells.drop_null()[:1], form).notna().all()]
    readings = {form: read_dates(cells, form) for form in possible or formats[-1:]}
    best = max(readings, key=lambda form: readings[form].count())
    dates = readings[best]
    _check(present, dates.notna().to_numpy(), f"is not a date of the form {best}")
    for form, other in readings.items():
        if other.count() == dates.count() and (present & (other != dates)).any():
            raise BadCell(
                present & (other != dates),
                "is among dates that could have their day or their month first; write them "
                "as 2024-01-31, or keep one of "
                f'`formats = ["{best}", "{form}"]` in a schema',
            )
    if "%y" in best and last_year:
        dates = dates.mask(dates.dt.year > last_year, dates - pd.DateOffset(years=100))
    elif "%y" in best and (future := dates > pd.Timestamp.now("UTC")).any():
        raise BadCell(
            future,
            "could be in either century; write four digits, or its `last_year` in a schema",
        )
    return _days(dates - pd.Timestamp(0, tz="UTC"))


def as_durations(cells: pa.Array) -> np.ndarray:
    """In days. 1:30 is an hour and a half."""
    text = pc.replace_substring_regex(cells, r"^(\d+:\d\d)$", r"\1:00")
    days = _days(pd.to_timedelta(text.to_pandas(), errors="coerce"))
    fits = ~np.isnan(days) & matches(cells, f"{DURATION}| days?$")
    _check(cells.is_valid().to_numpy(False), fits, "is not a duration such as 2 days 01:30:00")
    return days


def _days(durations: pd.Series) -> np.ndarray:
    return (durations / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
