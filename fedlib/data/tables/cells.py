"""What cells say, as spreadsheets spell it: gaps, names, numbers, dates and durations.

A column's cells are an Arrow array of text, or of numbers where the file stores numbers.
"""

import contextlib
import functools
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

ANY = "*"  # the unit or date format of a model that stored none
CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹]|USD|EUR|GBP|CHF"
QUANTITY = (
    rf"^(?P<sign>[-+−–]?)(?P<currency>{CURRENCY}|) ?(?P<minus>[-−]?)"
    r"(?P<digits>[.,]?\d[\d.,'’ \x{a0}\x{202f}]*(?:[eE][-+]?\d+)?) ?"
    r"(?P<unit>[%$€£¥₹°µμ²³a-zA-Z]*(?:/[µμ²³a-zA-Z]+[23]?)*)$"
)
SPELLINGS = {  # of a number's digits, by its decimal mark
    mark: rf"^(\d*|[1-9]\d{{0,2}}([{other}'’ \x{{a0}}\x{{202f}}]\d{{3}})+)"
    rf"([{mark}]\d*)?([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}
PLURAL = "([a-z]{2})s$"
TRUE_OR_FALSE = "^(?i:true|false|0|1)$"
DURATION = r"^(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?$|^-?\d+ days$"
MONTH = "((?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))[a-zA-Z]*"
DAY = np.timedelta64(1, "D")
DATE = (
    rf"^(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]?{MONTH}[- ]?\d\d(\d\d)?"
    rf"|{MONTH}( \d\d?,?)? \d{{4}})([ T:,].*)?$"
)
DATE_FIELDS = {  # replaced in this order
    MONTH: "%b",
    r"(:[\d.]+ ?)[-+]\d\d:?\d\d$": r"\1%z",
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
    """Without stray spaces or control characters, and with 1.0 as 1. 1.000 may be a thousand."""
    words = re.sub(r"\x1b\[[\d;]*m|[\x00\ufeff\u200b]", "", as_name(value)).split()
    return re.sub(r"^(-?\d+)[.,](?!000$)0*$", r"\1", " ".join(words))


def key_of(name: Any) -> str:
    """A name without its case, needless zeros or a full stop. A single letter keeps its case."""
    text = unicodedata.normalize("NFKC", tidy_name(name))
    if len(text) == 1:
        return text
    return re.sub(r"^0+(?=\d+$)|(?<=\d)[.,]000$|\.$", "", text.casefold())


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
    """Each name's position among the known, by its spelling or by a key that one has; else −1."""
    exact = {name: position for position, name in enumerate(known)}
    alike: dict[str, int] = {}
    for name, position in exact.items():
        alike[key_of(name)] = -1 if key_of(name) in alike else position
    return [exact.get(tidy_name(name), alike.get(key_of(name), -1)) for name in names]


def merge_spellings(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """The name that each spelling stands for, and any spellings that may or may not be one name.

    Other spellings than a word's usual ones stay apart. They are surely codes if the column has
    nothing else (AA, Aa, aa), or if several differ by a capital inside them (hid, hId, had, hAd).
    """
    by_key = defaultdict(list)
    for name, _ in counts.most_common():
        by_key[key_of(name).casefold()].append(name)
    meant = {name: name for name in counts}
    apart = []
    for names in by_key.values():
        if len(names) > 1 and _is_one_word(names):
            meant |= dict.fromkeys(names, names[0])
        elif len(names) > 1:
            apart.append(names)
    codes = [names for names in apart if re.search(r"\b[a-z][A-Z][a-z]?\b", " ".join(names))]
    is_sure = not apart or len(by_key) == 1 or len(codes) > 1
    return meant, [] if is_sure else apart[0]


def _is_one_word(spellings: list[str]) -> bool:
    """Whether they differ only in being lower-case, upper-case or capitalised words."""
    words = [set(re.findall(r"\w+|\.$", name)) for name in spellings]
    differing = set.union(*words) - set.intersection(*words)
    is_usual = all(word in (word.lower(), word.upper(), word.capitalize()) for word in differing)
    return is_usual and bool(re.search(r"(?i)[^\W\d_]{3}|\bno\b|^\.$", " ".join(differing)))


def split_quantities(cells: pa.Array) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """Whether each cell is negative, its digits and its unit. Other text gets nulls."""
    signed = pc.replace_substring_regex(cells, r"^\((.*)\)", r"-\1")  # as accountants write it
    sign, currency, minus, digits, unit = pc.extract_regex(signed, QUANTITY).flatten()
    negative = matches(sign, "[-−–]") | matches(minus, ".")
    unit = pc.binary_join_element_wise(currency, unit, pa.scalar("", unit.type))
    unit = pc.replace_substring_regex(unit, PLURAL, r"\1")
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


def as_numbers(cells: pa.Array, unit: str, shown: str, usual: str) -> np.ndarray:
    """The decimal mark is the one that the file has `shown`, the `usual` one, or the column's own.

    A column may leave out its `unit`, unless it is a percentage: 0.5 could be 50%.
    """
    if unit == "%":
        _check(cells, matches(as_text(cells), "%"), "lacks the column's unit, %")
    if not is_text(cells):
        values = cells.to_numpy(False).astype(float)
    elif all(matches(part.drop_null(), TRUE_OR_FALSE).all() for part in (cells[:100], cells)):
        values = np.where(cells.is_valid(), matches(cells, "^(?i:true|1)$"), np.nan)
    else:
        if usual == "," and not shown and unit != ANY and plain_numbers(cells) is not None:
            _check(cells, ~matches(cells, r"\."), "has a point that may mark decimals or thousands")
        values = _parse_numbers(cells, unit, shown or usual or decimal_mark([cells]))
    _check(cells, np.abs(values) <= np.finfo(np.float32).max, "is infinite, or too large")
    return values


def plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """None unless all are written as a program writes them."""
    try:
        cells[:100].cast(pa.float64())  # a whole column is slow to fail
        return cells.cast(pa.float64(), safe=False).to_numpy(False)
    except pa.ArrowInvalid:
        return None


def _parse_numbers(cells: pa.Array, unit: str, mark: str) -> np.ndarray:
    plain = cells
    if mark == ",":  # points may now part thousands, and must not pass for decimal ones
        plain = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    if (values := plain_numbers(plain)) is not None:
        return values
    negative, digits, units = split_quantities(cells)
    if not mark and (commas := matches(digits, ",")).any():
        advice = 'write `decimal = ","` or `decimal = "."` in a schema'
        raise BadCell(commas, f"has a comma that could mark decimals or thousands; {advice}")
    mark = mark or "."
    _check(cells, matches(digits, SPELLINGS[mark]), "is not a number like the others")
    if unit != ANY and matches(units, ".").any():
        same = pc.equal(units, re.sub(PLURAL, r"\1", unit)).fill_null(False).to_numpy(False)
        _check(cells, same, f"is not in the column's unit, {unit}" if unit else "has a unit")
    plain = pc.replace_substring_regex(digits, rf"[^\deE+\-{mark}]", "")
    values = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy(False)
    return np.where(negative, -values, values)


def _check(cells: pa.Array, fits: np.ndarray, problem: str) -> None:
    misfits = cells.is_valid().to_numpy(False) & ~fits
    if misfits.any():
        raise BadCell(misfits, f"{problem}; correct or empty the cell")


def date_formats(example: str) -> list[str]:
    """The formats in which this date could be written, other than ISO 8601."""
    shape = example.upper()
    for pattern, field in DATE_FIELDS.items():
        shape = re.sub(pattern, field, shape, count=1)
    shape = re.sub(r"\d+", "{}", re.sub("[{}]", "", shape))
    if "%b" in shape:
        return [shape.replace("{}", "%d", 1).replace("{}", "%y", 1)]
    if shape.startswith("%Y") or shape.count("{}") > 3:
        return []
    orders = [("%d", "%m", "%y"), ("%m", "%d", "%y")]
    if shape.startswith("{}-{}-{}"):
        orders.append(("%y", "%m", "%d"))
    return [shape.format(*order) for order in orders]


def read_dates(cells: pa.Array, form: str) -> pd.Series:
    text = pc.replace_substring_regex(cells, MONTH, r"\1").to_pandas()  # Sept and September as Sep
    dates = pd.to_datetime(text, format=form.replace("%B", "%b"), utc=True, errors="coerce")
    return dates.dt.tz_localize(None).dt.as_unit("us")


def as_dates(cells: pa.Array, formats: Sequence[str], last_year: int | None) -> np.ndarray:
    """Days since 1970. One format must fit the whole column: ISO 8601, or one of those given."""
    formats = ["ISO8601", *(_any_format(cells, formats) if ANY in formats else formats)]
    possible = [form for form in formats if read_dates(cells.drop_null()[:1], form).notna().all()]
    readings = {form: read_dates(cells, form) for form in possible or formats[-1:]}
    best = max(readings, key=lambda form: readings[form].count())
    dates = readings[best]
    is_date = dates.notna().to_numpy() & matches(cells, ".{6}")  # a year alone is none
    _check(cells, is_date, f"is not a date of the form {best}")
    for form, other in readings.items():
        differs = dates.notna() & (other != dates)
        if other.count() == dates.count() and differs.any():
            line = f'`formats = ["{best}", "{form}"]`'
            advice = f"write them as 2024-01-31, or keep one of {line} in a schema"
            problem = "is among dates that could have their day or their month (or year) first"
            raise BadCell(differs, f"{problem}; {advice}")
    if "%y" in best and last_year:
        dates = dates.mask(dates.dt.year > last_year, dates - pd.DateOffset(years=100))
    elif "%y" in best and (future := dates > pd.Timestamp.now()).any():
        advice = "write four digits, or its `last_year` in a schema"
        raise BadCell(future, f"could be in either century; {advice}")
    return (dates.to_numpy() - np.datetime64("1970-01-01")) / DAY


def _any_format(cells: pa.Array, firsts: Sequence[str]) -> list[str]:
    """The first cell's. Where the day could be the month, it starts with one of the `firsts`."""
    example = "".join(cells.drop_null()[:1].to_pylist())
    forms = [form for form in date_formats(example) if re.match("%d.%m|%m.%d", form)]
    fitting = [form for form in forms if read_dates(cells, form).count() == len(cells.drop_null())]
    return [form for form in fitting if form[:2] in firsts] or fitting or forms or ["mixed"]


def as_durations(cells: pa.Array) -> np.ndarray:
    """In days."""
    _check(cells, matches(cells, DURATION), "is not a duration such as 2 days 01:30:00")
    return pd.to_timedelta(cells.to_pandas()).to_numpy() / DAY
