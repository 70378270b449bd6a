"""The rules by which a schema is inferred, once, from all of a federation's tables."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedlib.data.tables import cells
from fedlib.data.tables.cells import column_key, is_text, joined, key_of, matches
from fedlib.data.tables.schema import FEWEST_ROWS, MISSING, MOST_CATEGORIES, Column, Schema
from fedlib.data.tables.sheets import Misfit, Sheet
from fedlib.errors import InputError

HANDFUL = 12  # of distinct numbers, which may be codes
MANY = 20  # distinct values, which may be ids
MOST_CLASSES = 100

# Names are matched as lower-case words: PatientID and patient_id are both "patient id".
PEOPLE = "patient|pat|pt|subject|subj|usubj|person|participant|respondent|customer|user|member"
PEOPLE += "|student|employee|individual"
THINGS = "record|case|sample|row|visit|encounter|admission|stay|study|account|serial|unique"
NUMBER = "id|no|nr|nbr|num|number|code|key|identifier|#"
PERSON_ID = rf"(.* )?({PEOPLE}) ?({NUMBER}|name)|({PEOPLE}).*id|(unique ?)?[pe]?id|mrn|ssn"
OTHER_ID = rf".* id|id .*|({THINGS}) ?({NUMBER})|({THINGS}).*id|[gu]uid|identifier"
ROW_NUMBER = r"unnamed.*|index|idx|rows?|row ?names?|no|nr|#"
CODE = r"^\D*\d[\d-]*$|^[\da-fA-F-]{8,}$"
SUMMARY = r"(?i)\W*((sub|grand) ?)?(totals?|sum|mean|average)\b.*"


def infer(
    sheets: Sequence[Sheet],
    roles: dict[str, str] | None = None,
    codes: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Schema:
    """`roles` has the columns whose roles were given, and `codes` those given as categories."""
    given = {column_key(name): role for name, role in (roles or {}).items()}
    coded, ignored = set(map(column_key, codes)), set(map(column_key, ignore))
    names = {column_key(name): name for sheet in reversed(sheets) for name in sheet.names}
    order = dict.fromkeys(column_key(name) for sheet in sheets for name in sheet.names)
    columns = {key: Column(names[key], role) for key, role in given.items() if role != "label"}
    for key in (key for key, role in given.items() if role == "label"):
        columns[key] = _label(sheets, names[key], key in coded)
        reader = Schema((columns[key],))
        sheets = [sheet.take(reader.read_labels(sheet) >= 0) for sheet in sheets]
    for key in order:
        if key not in columns:
            columns[key] = _column(sheets, names[key], key in coded, key in ignored)
    found = _settle_groups([columns[key] for key in order])
    numbers = [column.name for column in found if column.kind == "number"]
    marks = {cells.decimal_mark(s.cells(name) for name in numbers if name in s) for s in sheets}
    return Schema(tuple(found), decimal=marks.pop() if len(marks) == 1 else "")


def _column(sheets: Sequence[Sheet], name: str, is_coded: bool, is_ignored: bool) -> Column:
    if is_ignored and not _is_named(name, f"{PERSON_ID}|{PEOPLE}|{OTHER_ID}"):
        return Column(name, "ignored", note="it is in `ignore`")
    having = [sheet for sheet in sheets if name in sheet]
    pieces = [sheet.cells(name).drop_null() for sheet in having]
    distinct = [cells.without(piece.unique(), MISSING).drop_null() for piece in pieces]
    is_coded |= any(isinstance(s.column(name).dtype, pd.CategoricalDtype) for s in having)
    kind = _kind(distinct)
    role = _id_role(name, pieces, distinct, kind)
    if role == "group" and (not is_coded or _is_named(name, PERSON_ID)):
        return Column(name, "group", note="it looks like an id")
    if is_ignored:
        return Column(name, "ignored", note="it is in `ignore`")
    if role == "ignored" and not is_coded:
        return Column(name, "ignored", note="it identifies rows")
    if len(having) < len(sheets):
        lacking = next(sheet for sheet in sheets if name not in sheet)
        problem = f"{having[0].source} has a column {name!r} that {lacking.source} lacks"
        raise Misfit(f"{problem}; rename it, or name it in `ignore`", name)
    if role == "input" and not is_coded:
        advice = "is named like an id, and is read as categories; if it tells people apart"
        warnings.warn(f"{name!r} {advice}, give it as group_column", stacklevel=2)
    if not kind:
        return Column(name, "ignored", note="it is empty")
    if is_coded or role or kind == "category":
        counts = _merged(_count(pieces))[0]
        common = [value for value, count in counts.most_common() if count >= FEWEST_ROWS]
        return Column(name, kind="category", categories=_in_order(common[:MOST_CATEGORIES]))
    if kind == "date":
        return Column(name, kind=kind, formats=_formats(distinct))
    return Column(name, kind=kind, unit=_unit(name, having, distinct) if kind == "number" else "")


def _kind(distinct: list[pa.Array]) -> str:
    """What most of the distinct values are. Reading refuses the rest. "" if there are none."""
    if not any(is_text(values) and len(values) for values in distinct):
        return "number" if any(map(len, distinct)) else ""
    values = joined([values[:2000] for values in distinct]).unique()
    for kind, pattern in (("date", cells.DATE), ("duration", cells.DURATION)):
        if matches(values, pattern).mean() > 0.5:
            return kind
    if matches(values, "^(?i:true|false)$").all():
        return "number"
    units = _units(values)
    commonest = max(units.values(), default=0)
    if commonest == len(values) or units.total() > HANDFUL and commonest > len(values) / 3:
        return "number"
    return "category"


def _units(values: pa.Array) -> Counter[str]:
    """How many of the values are numbers in each unit. 1st and 2nd are no numbers."""
    _, digits, units = cells.split_quantities(cells.as_text(values))
    is_number = matches(digits, "|".join(cells.SPELLINGS.values()))
    return Counter(units.filter(is_number & ~matches(units, "^(st|nd|rd|th)$")).to_pylist())


def _unit(name: str, sheets: list[Sheet], distinct: list[pa.Array]) -> str:
    found = {}
    for sheet, values in zip(sheets, distinct, strict=True):
        units = _units(values[:200]) if is_text(values) else Counter()
        if len(values):
            found[max(units, key=units.__getitem__, default="")] = sheet, values[0].as_py()
    if len(set(map(str.lower, found))) > 1:
        shown = " but ".join(f"{value!r} in {sheet.source}" for sheet, value in found.values())
        raise Misfit(f"column {name!r} holds {shown}; use one unit, or name it in `ignore`", name)
    return next(iter(found))


def _formats(distinct: list[pa.Array]) -> tuple[str, ...]:
    """The formats that fit every file best, or else each file's own."""
    fitting = []
    for values in map(cells.as_text, distinct):
        examples = values.filter(matches(values, cells.DATE))[:1].to_pylist()
        forms = [form for example in examples for form in cells.date_formats(example)]
        counts = {form: cells.read_dates(values, form).count() for form in forms}
        if counts:
            fitting.append({form for form in forms if counts[form] == max(counts.values())})
    return tuple(sorted(set.intersection(*fitting) or set.union(*fitting))) if fitting else ()


def _count(pieces: Sequence[pa.Array]) -> Counter[str]:
    """Without the marks of a gap. Beside other words "none" is a word, and beside "+" so is "-"."""
    counts = cells.count_names(joined(pieces))
    marks = {"", *MISSING}
    if any(name.lower() not in marks and re.search(r"[^\d.-]", name) for name in counts):
        marks -= {"none", "-"} if "+" in counts else {"none"}
    return Counter({name: count for name, count in counts.items() if name.lower() not in marks})


def _merged(counts: Counter[str]) -> tuple[Counter[str], list[str]]:
    meant, doubtful = cells.merge_spellings(counts)
    merged = Counter[str]()
    for name, count in counts.items():
        merged[meant[name]] += count
    return merged, doubtful


def _in_order(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (name.casefold(), name)))


def _is_named(name: str, pattern: str) -> bool:
    words = re.sub(r"[\s_.-]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(re.fullmatch(pattern, words.lower().strip()))


def _id_role(name: str, pieces: list[pa.Array], distinct: list[pa.Array], kind: str) -> str:
    """For a column that looks like an id, by its name or its values. "" for any other.

    One that repeats is a "group", unless a few values fill it, as codes do: that is an "input".
    """
    count = sum(map(len, distinct))
    if not count or kind in ("date", "duration"):
        return ""
    if _is_named(name, PERSON_ID):
        return "group"
    numbers = _whole_numbers(pieces) if kind == "number" else None
    if _is_named(name, PEOPLE) and count > 2 and (numbers or count > MANY or _are_codes(distinct)):
        return "group"
    rows = sum(map(len, pieces))
    seldom_repeats = count > rows / 2
    is_whole_or_text = numbers or kind == "category"
    if _is_named(name, ROW_NUMBER) and is_whole_or_text and (seldom_repeats or count > MANY):
        return "ignored"
    if numbers and rows > MANY and _is_running(numbers):
        return "ignored"
    by_values = kind == "category" and count > MANY and (seldom_repeats or _are_codes(distinct))
    if not by_values and not _is_named(name, OTHER_ID):
        return ""
    counts = pc.value_counts(cells.without(joined(pieces), MISSING).drop_null()).field("counts")
    if count == pc.sum(counts).as_py():
        return "ignored"
    if (len(counts) > MANY or seldom_repeats) and pc.max(counts).as_py() <= max(2, rows / 10):
        return "group"
    return "ignored" if seldom_repeats else "input"


def _whole_numbers(pieces: list[pa.Array]) -> list[np.ndarray] | None:
    if any(is_text(p) and not matches(p[:50], r"^\d+(\.0*)?$").all() for p in pieces):
        return None
    try:
        numbers = [piece.cast(pa.float64(), safe=False).to_numpy() for piece in pieces]
    except pa.ArrowInvalid:
        return None
    return numbers if all((piece == piece.round()).all() for piece in numbers) else None


def _is_running(numbers: list[np.ndarray]) -> bool:
    """Whether they rise all the way down each file, or count the rows in some other order."""
    if all((np.diff(piece) > 0).all() for piece in numbers):
        return max(map(len, numbers)) > MANY
    joined = np.concatenate(numbers)
    dense = len(joined) - 1 <= np.ptp(joined) < 1.25 * len(joined)
    return bool(dense and len(pd.unique(joined)) == len(joined))


def _are_codes(distinct: list[pa.Array]) -> bool:
    """Whether they are numbers behind one prefix, as P001 is, or long hexadecimal ones."""
    values = joined([values[:2000] for values in distinct])
    prefixes = pc.replace_substring_regex(values, r"^[\da-fA-F-]{8,}$|\d.*", "").unique()
    is_range = matches(values, r"^\d\d?\d?-\d\d?\d?$").all()
    return bool(len(prefixes) <= len(distinct) and matches(values, CODE).all() and not is_range)


def _settle_groups(columns: list[Column]) -> list[Column]:
    """A given group comes first, then people's ids, then the only other id that repeats."""
    groups = [column for column in columns if column.role == "group"]
    given = [column for column in groups if not column.note]
    people = [column for column in groups if _is_named(column.name, f"{PERSON_ID}|{PEOPLE}")]
    if len(groups) > 1 and not given and not people:
        names = " and ".join(repr(column.name) for column in groups)
        raise InputError(
            f"{names} look like ids that repeat; name in group_column the one whose rows must "
            "stay together, and in `categories` any that is an input"
        )
    chosen = given or people or groups
    return [replace(c, role="ignored") if c in groups and c not in chosen else c for c in columns]


def _label(sheets: Sequence[Sheet], name: str, is_coded: bool) -> Column:
    """Named in `categories`, its values are classes whatever they look like."""
    written = _count([sheet.cells(name) for sheet in sheets])
    unlabelled = ("-1",) if "-1" in written and len(written) > 2 else ()
    if unlabelled:
        del written["-1"]
    if not written:
        raise Misfit(f"no row has a label in the column {name!r}", name)
    counts, doubtful = _merged(written)
    classes = sorted(counts)
    if all(re.fullmatch(r"0|-?[1-9]\d*", value) for value in classes):
        classes.sort(key=int)
    label = Column(name, "label", "category", categories=tuple(classes), missing=unlabelled)
    if is_coded:
        return label
    advice = f"if these are classes, name {name!r} in `categories`"
    if doubtful:
        problem = f"{' and '.join(map(repr, doubtful))} could be one class or several"
        raise Misfit(f"the label {name!r}: {problem}; spell each class one way, or, {advice}", name)
    if _is_measurement(counts):
        examples = ", ".join(map(repr, classes[:3]))
        raise Misfit(
            f"the label {name!r} has {len(counts):,} values, such as {examples}: too many for "
            f"classes, or a count or measurement, and fedlib only classifies; {advice}",
            name,
        )
    for sheet in sheets:
        _check_rare_classes(sheet, label, counts, advice)
    return label


def _is_measurement(counts: Counter[str]) -> bool:
    """Numbers are classes if they are a few whole ones, or count from 0 or 1 and are about even."""
    rows = counts.total()
    if len(counts) > min(max(MOST_CLASSES, rows / 20), max(10, rows / 3)):
        return True
    values = pa.array(counts, pa.large_string())
    if len(counts) <= 2 or _kind([values]) == "category":
        return False
    if matches(values, r"\d[.,]\d").any():
        return True
    if len(counts) <= 10:
        return False
    numbered = any(set(counts) == {str(k + start) for k in range(len(counts))} for start in (0, 1))
    sizes = np.array(list(counts.values()))
    return not numbered or sizes.var() > 2 * sizes.mean() + (sizes.mean() / 2) ** 2


def _check_rare_classes(sheet: Sheet, label: Column, counts: Counter[str], advice: str) -> None:
    """Refuse a rare class whose row looks like a total, a footnote or a line of units."""
    classes = Schema((label,)).read_labels(sheet)
    labelled = np.flatnonzero(classes >= 0)
    sizes = np.array([counts[name] for name in label.categories])[classes[labelled]]
    for position, size in zip(
        labelled[sizes < FEWEST_ROWS], sizes[sizes < FEWEST_ROWS], strict=True
    ):
        row = [str(cell) for cell in sheet.frame.iloc[position].dropna()]
        says_so = any(re.fullmatch(SUMMARY, cell) for cell in row)
        is_bare = 2 * len(row) <= len(sheet.names)
        is_header = key_of(label.categories[classes[position]]) == key_of(label.name)
        is_last = position == labelled[-1] and len(labelled) > MANY
        if says_so or size == 1 and (is_bare or is_header or is_last):
            problem = f"looks like a total or a note, and no class; remove the row, or, {advice}"
            raise sheet.misfit(label.name, position, problem)
