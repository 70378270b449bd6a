"""The rules by which a label column gives classes, or is refused."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedlib.data.tables import cells
from fedlib.data.tables.cells import joined, matches
from fedlib.data.tables.inference import (
    FRACTION,
    HANDFUL,
    kind_of,
    with_spellings_merged,
    without_marks,
    words_of,
)
from fedlib.data.tables.schema import FEWEST_ROWS, Column, Schema
from fedlib.data.tables.sheets import Misfit, Sheet

MOST_CLASSES = 100
TOTAL = r"(?i)\W*((sub|grand) ?)?(totals?|sum)\b.*"
ANSWERS = ({"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"})
COUNT = r"(.* )?(los|stay|days|nights|hours|count|visits)|(n|num|number of|time in|days) .*"


def infer_label(sheets: Sequence[Sheet], name: str, is_coded: bool) -> Column:
    """Named in `categories`, its values are classes whatever they look like."""
    advice = f"if these are classes, name {name!r} in `categories`"
    written = cells.count_names(joined([sheet.cells(name) for sheet in sheets]))
    unsure = _may_mean_no_label(written)
    labels = without_marks(written)
    for mark in unsure:
        labels[mark] = written[mark] if is_coded else 0
    counts, doubtful = with_spellings_merged(+labels)
    if not counts:
        raise Misfit(f"no row has a label in the column {name!r}", name)
    is_numbered = all(re.fullmatch(r"0|-?[1-9]\d*", value) for value in counts)
    classes = tuple(sorted(counts, key=int if is_numbered else str))
    label = Column(name, "label", "category", categories=classes)
    if is_coded:
        return label
    if unsure:
        label = replace(label, missing=tuple(unsure))
        warnings.warn(f"{name!r}: {unsure} are taken to mean no label; {advice}", stacklevel=2)
    numbered = [Schema((label,)).read_labels(sheet) for sheet in sheets]
    doubtful = doubtful or _synonyms(classes, [] if is_numbered else numbered)
    if doubtful:
        problem = f"has {doubtful}, which may spell a class in several ways; spell each one way"
        raise Misfit(f"the label {name!r} {problem}, or, {advice}", name)
    if _is_measurement(name, counts):
        raise Misfit(
            f"the label {name!r} has {len(counts):,} values, such as {list(classes[:3])}: counts "
            f"or measurements, or too many for classes, and fedlib only classifies; {advice}",
            name,
        )
    _check_for_totals(sheets, label, numbered, advice)
    return label


def _may_mean_no_label(written: Counter[str]) -> list[str]:
    """The marks of a gap that could also be classes."""
    labels = without_marks(written)
    marks = {"none", "missing"}
    if any(map(str.isalpha, labels)):
        marks = {"na", "missing"}
    if len(labels) > 2 and sum(name.startswith("-") for name in labels) == 1:
        marks.add("-1")
    return [name for name in written if name.lower() in marks]


def _synonyms(classes: Sequence[str], numbered: list[np.ndarray]) -> list[str]:
    """Yes and no said in two ways, or the classes of a file that shares none with the others."""
    yes, no = ([name for name in classes if name.lower() in words] for words in ANSWERS)
    if len(yes) > 1 and len(no) > 1:
        return yes + no
    held = [np.unique(own[own >= 0]).tolist() for own in numbered]
    files = Counter(label for own in held for label in own)
    for own in held:
        if 1 < len(own) < len(classes) - 1 and all(files[label] == 1 for label in own):
            return list(classes)
    return []


def _is_measurement(name: str, counts: Counter[str]) -> bool:
    """Numbers are classes if they are a few whole ones, or count from 0 or 1 and are about even."""
    rows = counts.total()
    if len(counts) > min(max(MOST_CLASSES, rows / 20), max(10, rows / 3)):
        return True
    values = pa.array(counts, pa.large_string())
    if len(counts) <= 2 or kind_of(values) == "category":
        return False
    if matches(values, FRACTION).any() or re.fullmatch(COUNT, words_of(name)):
        return True
    if len(counts) <= 10:
        return False
    numbered = any(set(counts) == {str(k + start) for k in range(len(counts))} for start in (0, 1))
    sizes = np.array(list(counts.values()))
    return not numbered or sizes.var() > 2 * sizes.mean() + (sizes.mean() / 2) ** 2


def _check_for_totals(
    sheets: Sequence[Sheet], label: Column, numbered: list[np.ndarray], advice: str
) -> None:
    """Refuse a class that only odd rows have, and a last or rare row that says it is a total."""
    pairs = [(s.take(y >= 0), y[y >= 0]) for s, y in zip(sheets, numbered, strict=True)]
    usual = np.concatenate([y[~_are_odd(sheet, label, y)] for sheet, y in pairs])
    sizes = np.bincount(usual, minlength=len(label.categories))
    for sheet, y in pairs:
        titles = sheet.frame.iloc[:, 0]
        for position in [*np.flatnonzero(sizes[y] < FEWEST_ROWS), *range(len(y))[-1:]]:
            title = titles.iloc[position]
            is_total = re.fullmatch(TOTAL, str(title)) and titles.isin([title]).sum() < FEWEST_ROWS
            if is_total or not sizes[y[position]]:
                problem = "looks like a total or a note or header, and no class; remove the row"
                raise sheet.misfit(label.name, position, f"{problem}, or, {advice}")


def _are_odd(sheet: Sheet, label: Column, y: np.ndarray) -> np.ndarray:
    """The rows that repeat the header, or are alone in their class and half empty or at an end."""
    alone = np.flatnonzero(np.bincount(y)[y] == 1)
    is_bare = 2 * sheet.frame.iloc[alone].count(axis=1).to_numpy() <= len(sheet.names)
    is_at_an_end = np.isin(alone, [0, len(y) - 2, len(y) - 1]) & (len(y) > HANDFUL)
    odd = y == cells.look_up([label.name], label.categories)[0]
    names = set(sheet.names)
    repeated = [len(names & set(map(str, row))) for row in sheet.frame[odd].to_numpy()]
    odd[odd] = np.array(repeated) > len(names) / 2
    odd[alone[is_bare | is_at_an_end]] = True
    return odd
