"""The rules by which a schema is inferred, once, from all of a federation's tables."""

import contextlib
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
from fedlib.data.tables.cells import column_key, joined, matches
from fedlib.data.tables.schema import ERROR, FEWEST_ROWS, MISSING, MOST_CATEGORIES, Column, Schema
from fedlib.data.tables.sheets import Misfit, Sheet
from fedlib.errors import InputError

FEW = 5  # distinct numbers, beside which any word is one more code
HANDFUL = 12  # distinct numbers, beside which a rank such as 3+ is
MANY = 20  # distinct values, which may be ids
RANK = r"^[<>≤≥]=? ?\d+$|^\d+ ?(\+|- ?\d+$|or |(st|nd|rd|th)$)|^\d[A-Da-d]$"
FRACTION = r"\d[.,]\d*[1-9]"
CODE = r"^\D*\d[\d-]*$|^[\da-fA-F-]{8,}$"

# Names are matched as lower-case words: PatientID and patient_id are both "patient id".
PEOPLE = "patient|subject|subj|person|participant|respondent|customer|user|member|student|employee"
THINGS = "record|case|sample|row|visit|encounter|admission|stay|study|account|serial|unique"
THINGS += "|nhs|hospital"
NUMBER = "id|no|nr|nbr|num|number|code|key|identifier|#"
PERSON_ID = rf"(.* |u|unique)?({PEOPLE}|pat|pt) ?id|({PEOPLE}|pat|pt) ?({NUMBER}|name)"
PERSON_ID += rf"|({PEOPLE})\w*id|unique ?pid|id|mrn|ssn"
OTHER_ID = rf".* id|id .*|({THINGS}) ?({NUMBER})|({THINGS})\w*id|([peu]|[gu]u)id|identifier"
ROW_NAMES = r"unnamed.*|index level \d|row ?names?"  # as programs write them
# These are ids only if their values agree.
PERSON = rf"{PEOPLE}|(full )?name|e ?mail"
WORDS_IN_ID = r"\w*(a|o|b|lip|val|sol|ac|ov|gr|br|lu|qu|hum)id"  # paid, thyroid, lipid and the like
THING = rf"case|record|sample|family|household|animal|child|idcode|(?!{WORDS_IN_ID}$)\w+id"
ROW_NUMBER = "index|idx|row|no|nr|#"
KINDS_OF_THING = r".*\b(type|category|status|diag\w*|dx\d*|icd\d*|zip\w*|post ?code)\b.*"

# How like an id a column is, from most to least. The first three are notes in a schema.
A_PERSON = "it looks like a person's id"
A_THING = "it looks like an id"
A_ROW = "it seems to identify rows"
PERHAPS = "it may be an id"


def infer(
    sheets: Sequence[Sheet],
    given: Sequence[Column] = (),
    codes: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Schema:
    """From training rows. `given` are the columns whose roles are known, and `codes` categories."""
    coded = set(map(column_key, codes))
    ignored = set(map(column_key, ignore))
    known = {column_key(column.name): column for column in given}
    names: dict[str, str] = {}
    for name in [*(name for sheet in sheets for name in sheet.names), *known]:
        names.setdefault(column_key(name), name)
    columns = []
    for key, name in names.items():
        if key in known:
            columns.append(known[key])
        elif key in ignored:
            columns.append(_ignored(sheets, name))
        else:
            columns.append(_column(sheets, name, key in coded))
    schema = Schema(tuple(_settle_groups(columns)))
    _announce_ids(schema)
    numbers = [column.name for column in schema.inputs if column.kind == "number"]
    marks = {sheet.decimal_mark(numbers) for sheet in sheets}
    return replace(schema, decimal=marks.pop() if len(marks) == 1 else "")


class _Seen:
    """One column's cells in each file that has it, and their distinct values without gaps."""

    def __init__(self, sheets: Sequence[Sheet], name: str) -> None:
        self.name = name
        self.words = words_of(name)
        self.sheets = [sheet for sheet in sheets if name in sheet]
        self.cells = [sheet.cells(name).drop_null() for sheet in self.sheets]
        self.distinct = [cells.without(own.unique(), MISSING).drop_null() for own in self.cells]
        self.sample = joined([values[:2000] for values in self.distinct]).unique()
        self.count = max(len(self.sample), *map(len, self.distinct))
        self.rows = sum(map(len, self.cells))
        self.kind = kind_of(self.sample)

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self.words))


def words_of(name: str) -> str:
    return re.sub(r"[\s_.-]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()


def _ignored(sheets: Sequence[Sheet], name: str) -> Column:
    """An id still keeps its rows together."""
    with contextlib.suppress(Misfit):  # it may be ignored because it cannot be read
        seen = _Seen(sheets, name)
        likeness = _likeness(seen)
        if _role(seen, likeness) == "group":
            return Column(name, "group", note=likeness)
        _warn_of_likeness(name, likeness, "is ignored, and groups no rows")
    return Column(name, "ignored", note="it is in `ignore`")


def _column(sheets: Sequence[Sheet], name: str, is_coded: bool) -> Column:
    seen = _Seen(sheets, name)
    if not seen.kind:
        return Column(name, "ignored", note="it is empty")
    likeness = _likeness(seen)
    role = _role(seen, likeness)
    is_coded |= role != "group" and any(s.column(name).dtype == "category" for s in seen.sheets)
    is_person = seen.is_named(PERSON_ID) and seen.count > MANY
    if role != "input" and (is_person or not is_coded):
        return Column(name, role, seen.kind, note=likeness)
    if lacking := [sheet.source for sheet in sheets if name not in sheet]:
        problem = f"{seen.sheets[0].source} has a column {name!r} that {lacking[0]} lacks"
        raise Misfit(f"{problem}; rename it, or name it in `ignore`", name)
    return _categories(seen) if is_coded else _input(seen, likeness)


def _input(seen: _Seen, likeness: str) -> Column:
    name = seen.name
    _warn_of_likeness(name, likeness, "is an input")
    if seen.kind == "date":
        return Column(name, kind="date", formats=_formats(seen.distinct))
    if seen.kind == "duration":
        return Column(name, kind="duration")
    _check_alike(seen)
    if seen.kind == "category" or likeness == A_THING:
        return _categories(seen)
    return Column(name, kind="number", unit=_unit(seen.sample))


def _categories(seen: _Seen) -> Column:
    counts = with_spellings_merged(without_marks(cells.count_names(joined(seen.cells))))[0]
    common = [name for name, count in counts.most_common(MOST_CATEGORIES) if count >= FEWEST_ROWS]
    common.sort(key=lambda name: (name.casefold(), name))
    return Column(seen.name, kind="category", categories=tuple(common))


def _check_alike(seen: _Seen) -> None:
    """The files must all have numbers in one unit, or all have words."""
    examples = {}
    for sheet, values in zip(seen.sheets, seen.distinct, strict=True):
        sample = cells.as_text(values[:200])
        if len(seen.sheets) > 1 and (kind := kind_of(sample)):
            if kind == "number":
                examples[_unit(sample)] = f"{values[0].as_py()!r} in {sheet.source}"
            elif not _units(sample):
                examples["words"] = f"{values[0].as_py()!r} in {sheet.source}"
    if len(examples) > 1:
        problem = f"column {seen.name!r} holds {' but '.join(examples.values())}"
        advice = "write both alike, or name it in `ignore` or `categories`"
        raise Misfit(f"{problem}; {advice}", seen.name)


def kind_of(values: pa.Array) -> str:
    """What most of these distinct values are. Reading refuses the rest. "" if there are none."""
    if cells.plain_numbers(values) is not None:
        return "number" if len(values) else ""
    for kind, pattern in (("date", cells.DATE), ("duration", cells.DURATION)):
        if matches(values, pattern).mean() > 0.5:
            return kind
    units = _units(values)
    commonest = max(units.values(), default=0)
    if commonest == len(values) or matches(values, cells.TRUE_OR_FALSE).all():
        return "number"
    if units.total() > HANDFUL:
        return "number" if commonest > len(values) / 3 else "category"
    has_strays = commonest + matches(values, RANK).sum() < len(values)
    is_measured = commonest > FEW or units.total() == len(values) and "" not in units
    return "number" if has_strays and is_measured and commonest > len(values) / 2 else "category"


def _units(values: pa.Array) -> Counter[str]:
    """How many of the values are numbers in each unit."""
    _, digits, units = cells.split_quantities(values)
    is_number = matches(digits, "|".join(cells.SPELLINGS.values())) & ~matches(values, RANK)
    return Counter(units.filter(is_number).to_pylist())


def _unit(values: pa.Array) -> str:
    units = _units(values) if cells.plain_numbers(values) is None else Counter()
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


def without_marks(counts: Counter[str]) -> Counter[str]:
    """Those of a gap. Beside other words "none" is a word, and beside "+" so is "-"."""
    marks = {"", *MISSING}
    if any(name.lower() not in marks and re.search(r"[^\d.-]", name) for name in counts):
        marks -= {"none", "-"} if "+" in counts else {"none"}
    values = [name for name in counts if name.lower() not in marks and not re.match(ERROR, name)]
    return Counter({name: counts[name] for name in values})


def with_spellings_merged(counts: Counter[str]) -> tuple[Counter[str], list[str]]:
    meant, doubtful = cells.merge_spellings(counts)
    merged = Counter[str]()
    for name, count in counts.items():
        merged[meant[name]] += count
    return merged, doubtful


def _likeness(seen: _Seen) -> str:
    """How like an id the column is, by its name or by its values. "" if it is not."""
    if seen.is_named(PERSON_ID):
        return A_PERSON
    is_varied = seen.count > min(MANY, seen.rows / 2)
    if seen.kind not in ("number", "category"):
        return ""
    if seen.is_named(ROW_NAMES) and is_varied:
        return A_ROW
    if seen.kind == "number" and matches(seen.sample, FRACTION).any():
        return A_THING if seen.is_named(OTHER_ID) else ""
    is_suspect = seen.is_named(f"{PERSON}|{THING}") and seen.count > 2
    likeness = _likeness_of_name(seen, is_varied) or _likeness_of_values(seen)
    return likeness or (PERHAPS if is_suspect else "")


def _likeness_of_name(seen: _Seen, is_varied: bool) -> str:
    is_code = seen.kind == "number" or _are_codes(seen)
    if seen.is_named(PERSON) and seen.count > (3 if is_code else MANY):
        return A_PERSON
    if seen.is_named(OTHER_ID) or seen.is_named(THING) and is_varied and is_code:
        return A_THING
    is_row_number = seen.is_named(ROW_NUMBER) and seen.name != "NO"  # nitric oxide
    return A_ROW if is_row_number and is_varied else ""


def _likeness_of_values(seen: _Seen) -> str:
    if seen.kind == "category":
        if seen.count > FEW and _are_codes(seen):
            return A_THING if seen.count > MANY else PERHAPS
        return A_ROW if seen.count > max(MANY, seen.rows / 2) else ""
    numbers = [own for own in map(cells.plain_numbers, seen.cells) if own is not None]
    if seen.count <= MANY or len(numbers) < len(seen.cells):
        return ""
    everyone = np.concatenate(numbers)
    least_step = min(np.diff(own).min(initial=1) for own in numbers)
    counts_rows = len(everyone) - 1 <= np.ptp(everyone) < 1.25 * len(everyone)
    rises = least_step > 0 and max(map(len, numbers)) > MANY
    if rises or counts_rows and len(pd.unique(everyone)) == len(everyone):
        return A_ROW
    digits = {len(f"{number:.0f}") for number in (everyone.min(), everyone.max())}
    is_long = len(digits) == 1 and min(digits) > 6
    return PERHAPS if least_step >= 0 or is_long or seen.is_named(f".* ({NUMBER})") else ""


def _are_codes(seen: _Seen) -> bool:
    """Whether they are numbers behind a few prefixes, as P001 is, or long hexadecimal ones."""
    prefixes = pc.replace_substring_regex(seen.sample, r"^[\da-fA-F-]{8,}$|\d.*", "").unique()
    is_range = matches(seen.sample, r"^[<>]?\d\d?\d?(-\d\d?\d?)?$").all()
    is_alike = len(prefixes) <= max(3, len(seen.sheets))
    return bool(is_alike and matches(seen.sample, CODE).all() and not is_range)


def _role(seen: _Seen, likeness: str) -> str:
    """An id that repeats is a group, unless a few values fill the column, as categories do."""
    if likeness in ("", PERHAPS, A_PERSON):
        return "group" if likeness == A_PERSON else "input"
    counts = pc.value_counts(cells.without(joined(seen.cells), MISSING).drop_null()).field("counts")
    most = pc.max(counts).as_py()
    if most == 1 or seen.is_named(ROW_NAMES) and sum(map(len, seen.distinct)) == seen.rows:
        return "ignored"
    seldom_repeats = len(counts) > seen.rows / 2
    is_spread = (len(counts) > MANY or seldom_repeats) and most <= max(2, seen.rows / 10)
    if is_spread and not seen.is_named(KINDS_OF_THING):
        return "group"
    return "ignored" if seldom_repeats else "input"


def _settle_groups(columns: list[Column]) -> list[Column]:
    """A given group and people's ids hold. Without those, the likest other id that repeats does."""
    groups = [column for column in columns if column.role == "group"]
    sure = [column for column in groups if column.note in ("", A_PERSON)]
    things = [column for column in groups if column.note == A_THING]
    if len(things) > 1 and not sure:
        raise InputError(
            f"{' and '.join(repr(column.name) for column in things)} look like ids that repeat; "
            "name in group_column the one whose rows must stay together, and in `categories` any "
            "that is an input"
        )
    chosen = sure or things or groups[:1]
    return [replace(c, role="ignored") if c in groups and c not in chosen else c for c in columns]


def _announce_ids(schema: Schema) -> None:
    for column in schema.columns:
        if column.note in (A_PERSON, A_THING, A_ROW):
            fate = "keeps its rows together" if column.role == "group" else "groups no rows"
            text = f"{column.name!r} is no input, and {fate}, as {column.note}"
            advice = 'group_column, `categories`, or `role = "input"` in a schema says otherwise'
            warnings.warn(f"{text}; {advice}", stacklevel=2)


def _warn_of_likeness(name: str, likeness: str, fate: str) -> None:
    if likeness:
        advice = "if it tells people apart, give it as group_column"
        warnings.warn(f"{name!r} looks like an id, but {fate}; {advice}", stacklevel=2)
