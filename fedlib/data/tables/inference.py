"""The rules by which a schema is inferred, once, from all of a federation's tables."""

import itertools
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
from fedlib.data.tables.cells import column_key, joined, key_of, matches
from fedlib.data.tables.schema import FEWEST_ROWS, MISSING, MOST_CATEGORIES, Column, Schema
from fedlib.data.tables.sheets import Misfit, Sheet
from fedlib.errors import InputError

HANDFUL = 12  # of distinct numbers, which may be codes
MANY = 20  # distinct values, which may be ids
MOST_CLASSES = 100

# Names are matched as lower-case words: PatientID and patient_id are both "patient id".
PEOPLE = "patient|subject|subj|person|participant|respondent|customer|user|member|student|employee"
THINGS = "record|case|sample|row|visit|encounter|admission|stay|study|account|serial|unique"
NUMBER = "id|no|nr|nbr|num|number|code|key|identifier|#"
PERSON_ID = rf"(.* |u|unique)?({PEOPLE}|pat|pt) ?id|({PEOPLE}|pat|pt) ?({NUMBER}|name)"
PERSON_ID += rf"|({PEOPLE})\w*id|unique ?pid|id|mrn|ssn"
PERSON = rf"{PEOPLE}|(full )?name|e ?mail"  # an id only if its values agree
OTHER_ID = rf".* id|id .*|({THINGS}) ?({NUMBER})|({THINGS})\w*id|([peu]|[gu]u)id|identifier"
ROW_NUMBER = r"unnamed.*|index( level \d)?|idx|rows?|row ?names?|no|nr|#"
CODE = r"^\D*\d[\d-]*$|^[\da-fA-F-]{8,}$"
SUMMARY = r"(?i)\W*((sub|grand) ?)?(totals?|sum|mean|average)\b.*"


def infer(
    sheets: Sequence[Sheet],
    roles: dict[str, str] | None = None,
    codes: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Schema:
    """`roles` has the given roles, by `column_key`, and `codes` the columns given as categories."""
    roles = roles or {}
    coded = set(map(column_key, codes))
    ignored = set(map(column_key, ignore))
    names: dict[str, str] = {}
    for name in itertools.chain(*(sheet.names for sheet in sheets)):
        names.setdefault(column_key(name), name)
    given = {key: Column(names[key], role) for key, role in roles.items()}
    for key, role in roles.items():
        if role == "label":
            given[key] = _label(sheets, names[key], key in coded)
            sheets = [s.take(Schema((given[key],)).read_labels(s) >= 0) for s in sheets]
    columns = [
        given.get(key) or _column(sheets, name, key in coded, key in ignored)
        for key, name in names.items()
    ]
    return Schema(tuple(_settle_groups(columns)), decimal=_common_mark(sheets, columns))


def _common_mark(sheets: Sequence[Sheet], columns: list[Column]) -> str:
    numbers = [column.name for column in columns if column.kind == "number"]
    marks = {cells.decimal_mark(map(sheet.cells, numbers)) for sheet in sheets}
    return marks.pop() if len(marks) == 1 else ""


def _column(sheets: Sequence[Sheet], name: str, is_coded: bool, is_ignored: bool) -> Column:
    ignored = Column(name, "ignored", note="it is in `ignore`")
    if is_ignored and not _is_named(name, f"{PERSON_ID}|{PERSON}|{OTHER_ID}"):
        return ignored
    seen = _Seen(name, [sheet for sheet in sheets if name in sheet])
    role = _id_role(seen)
    is_coded |= seen.is_categorical and role != "group"
    if role == "group" and (not is_coded or seen.count > MANY and _is_named(name, PERSON_ID)):
        return Column(name, "group", note="it looks like an id")
    if is_ignored:
        return ignored
    if role == "ignored" and not is_coded:
        return Column(name, "ignored", note="it identifies rows")
    _check_alike(seen, sheets, is_coded)
    if role and not is_coded:
        advice = "looks like an id, but is an input; if it tells people apart"
        warnings.warn(f"{name!r} {advice}, give it as group_column", stacklevel=2)
    return _input(seen, is_coded or role == "codes")


class _Seen:
    """One column's cells in each file that has it, and their distinct values without gaps."""

    def __init__(self, name: str, sheets: list[Sheet]) -> None:
        self.name = name
        self.sheets = sheets
        self.cells = [sheet.cells(name).drop_null() for sheet in sheets]
        self.distinct = [cells.without(own.unique(), MISSING).drop_null() for own in self.cells]
        self.count = sum(map(len, self.distinct))
        self.rows = sum(map(len, self.cells))
        self.kind = _kind(self.distinct)
        types = [sheet.column(name).dtype for sheet in sheets]
        self.is_categorical = any(isinstance(dtype, pd.CategoricalDtype) for dtype in types)


def _input(seen: _Seen, is_coded: bool) -> Column:
    if not seen.kind:
        return Column(seen.name, "ignored", note="it is empty")
    if is_coded or seen.kind == "category":
        counts = _merged(_count(seen.cells))[0]
        common = [name for name, count in counts.most_common() if count >= FEWEST_ROWS]
        listed = sorted(common[:MOST_CATEGORIES], key=lambda name: (name.casefold(), name))
        return Column(seen.name, kind="category", categories=tuple(listed))
    if seen.kind == "date":
        return Column(seen.name, kind="date", formats=_formats(seen.distinct))
    if seen.kind == "duration":
        return Column(seen.name, kind="duration")
    return Column(seen.name, kind="number", unit=_unit(next(filter(len, seen.distinct))))


def _check_alike(seen: _Seen, sheets: Sequence[Sheet], is_coded: bool) -> None:
    """Every file must have the column, with numbers in one unit or with none."""
    name = seen.name
    for sheet in sheets:
        if name not in sheet:
            problem = f"{seen.sheets[0].source} has a column {name!r} that {sheet.source} lacks"
            raise Misfit(f"{problem}; rename it, or name it in `ignore`", name)
    if is_coded or len(sheets) == 1 or seen.kind in ("date", "duration"):
        return
    examples = {}
    for sheet, values in zip(sheets, seen.distinct, strict=True):
        kind = _kind([values])
        if kind == "number" or kind == "category" and not _units(values[:200]):
            way = _unit(values).lower() if kind == "number" else None
            examples[way] = f"{values[0].as_py()!r} in {sheet.source}"
    if len(examples) > 1:
        advice = "write both alike, or name it in `ignore` or `categories`"
        raise Misfit(f"column {name!r} holds {' but '.join(examples.values())}; {advice}", name)


def _kind(distinct: list[pa.Array]) -> str:
    """What most of the distinct values are. Reading refuses the rest. "" if there are none."""
    if all(cells.plain_numbers(values) is not None for values in distinct):
        return "number" if any(map(len, distinct)) else ""
    values = joined([values[:2000] for values in distinct]).unique()
    for kind, pattern in (("date", cells.DATE), ("duration", cells.DURATION)):
        if matches(values, pattern).mean() > 0.5:
            return kind
    if matches(values, cells.TRUE_OR_FALSE).all():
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


def _unit(values: pa.Array) -> str:
    if cells.plain_numbers(values[:200]) is not None:
        return ""
    units = _units(values[:200])
    return max(units, key=units.__getitem__, default="")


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


def _is_named(name: str, pattern: str) -> bool:
    words = re.sub(r"[\s_.-]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(re.fullmatch(pattern, words.lower().strip()))


def _id_role(seen: _Seen) -> str:
    """For a column that looks like an id, by its name or by its values. "" for any other.

    It is a "group" or "ignored", or an input about which to warn: "codes" or "numbers".
    """
    if seen.kind not in ("number", "category"):
        return ""
    numbers = _whole_numbers(seen.cells) if seen.kind == "number" else None
    if _names_people(seen, numbers is not None):
        return "group"
    is_varied = seen.count > MANY or seen.count > seen.rows / 2
    if _is_named(seen.name, ROW_NUMBER) and is_varied and (numbers or seen.kind == "category"):
        return "ignored"
    if numbers and _is_running(numbers):
        return "ignored"
    if _is_named(seen.name, OTHER_ID) or _is_identifying_text(seen):
        return _role_by_repeats(seen)
    return "numbers" if numbers and seen.count > MANY and _may_number_people(numbers) else ""


def _names_people(seen: _Seen, is_whole: bool) -> bool:
    if _is_named(seen.name, PERSON) and seen.count > 2:
        return is_whole or seen.kind == "category" and (seen.count > MANY or _are_codes(seen))
    return _is_named(seen.name, PERSON_ID)


def _is_identifying_text(seen: _Seen) -> bool:
    is_varied_text = seen.kind == "category" and seen.count > MANY
    return is_varied_text and (seen.count > seen.rows / 2 or _are_codes(seen))


def _role_by_repeats(seen: _Seen) -> str:
    """An id that repeats is a group, unless a few values fill the column, as codes do."""
    counts = pc.value_counts(cells.without(joined(seen.cells), MISSING).drop_null()).field("counts")
    if seen.count == pc.sum(counts).as_py():
        return "ignored"
    seldom_repeats = len(counts) > seen.rows / 2
    if (len(counts) > MANY or seldom_repeats) and pc.max(counts).as_py() <= max(2, seen.rows / 10):
        return "group"
    return "ignored" if seldom_repeats else "codes"


def _whole_numbers(pieces: list[pa.Array]) -> list[np.ndarray] | None:
    found = []
    for piece in pieces:
        first = cells.plain_numbers(piece[:50])
        numbers = None if first is None or (first % 1).any() else cells.plain_numbers(piece)
        if numbers is None or (numbers != numbers.round()).any():
            return None
        found.append(numbers)
    return found


def _may_number_people(numbers: list[np.ndarray]) -> bool:
    """Whether they never fall down a file, or all have the same seven digits or more."""
    everyone = np.concatenate(numbers)
    digits = {len(f"{number:.0f}") for number in (everyone.min(), everyone.max())}
    return all((np.diff(own) >= 0).all() for own in numbers) or len(digits) == 1 and min(digits) > 6


def _is_running(numbers: list[np.ndarray]) -> bool:
    """Whether they rise all the way down each file, or count the rows in some other order."""
    if max(map(len, numbers)) <= MANY:
        return False
    if all((np.diff(own) > 0).all() for own in numbers):
        return True
    everyone = np.concatenate(numbers)
    is_dense = len(everyone) - 1 <= np.ptp(everyone) < 1.25 * len(everyone)
    return bool(is_dense and len(pd.unique(everyone)) == len(everyone))


def _are_codes(seen: _Seen) -> bool:
    """Whether they are numbers behind one prefix, as P001 is, or long hexadecimal ones."""
    values = joined([values[:2000] for values in seen.distinct])
    prefixes = pc.replace_substring_regex(values, r"^[\da-fA-F-]{8,}$|\d.*", "").unique()
    is_range = matches(values, r"^\d\d?\d?-\d\d?\d?$").all()
    return bool(len(prefixes) <= len(seen.sheets) and matches(values, CODE).all() and not is_range)


def _settle_groups(columns: list[Column]) -> list[Column]:
    """A given group comes first, then people's ids, then the only other id that repeats."""
    groups = [column for column in columns if column.role == "group"]
    given = [column for column in groups if not column.note]
    people = [column for column in groups if _is_named(column.name, f"{PERSON_ID}|{PERSON}")]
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
        _check_for_totals(sheet, label, counts, advice)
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


def _check_for_totals(sheet: Sheet, label: Column, counts: Counter[str], advice: str) -> None:
    """Refuse a row that looks like a total or a note, if it is the last or its class is rare."""
    classes = Schema((label,)).read_labels(sheet)
    labelled = np.flatnonzero(classes >= 0)
    sizes = np.array([counts[name] for name in label.categories])[classes]
    for position in [*labelled[sizes[labelled] < FEWEST_ROWS], *labelled[-1:]]:
        filled = np.flatnonzero(sheet.frame.iloc[position].notna())
        leading = sheet.frame.iloc[:, filled[0]]
        title = leading.iloc[position]
        says_total = re.fullmatch(SUMMARY, str(title)) and leading.isin([title]).sum() < FEWEST_ROWS
        is_bare = 2 * len(filled) <= len(sheet.names)
        is_header = key_of(label.categories[classes[position]]) == key_of(label.name)
        is_last = position == labelled[-1] and len(labelled) > HANDFUL
        if says_total or sizes[position] == 1 and (is_bare or is_header or is_last):
            problem = f"looks like a total or a note, and no class; remove the row, or, {advice}"
            raise sheet.misfit(label.name, position, problem)
