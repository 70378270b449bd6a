"""What the names of files, folders and columns say."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedlib.data.tables.cells import column_key
from fedlib.data.tables.schema import Schema
from fedlib.errors import InputError, check_choice
from fedlib.specs import later

ROLES = ("train", "validation", "test")
SPLITS = dict.fromkeys(("train", "training"), "train")
SPLITS |= dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "validation")
SPLITS |= dict.fromkeys(("test", "testing", "holdout", "heldout"), "test")
SPLITS |= dict.fromkeys(("pred", "predict", "unlabeled", "unlabelled", "unsupervised"), "unused")
FILLERS = {"set", "data", "dataset", "split", "images", "imgs", "img", "seg", "of", "part"}
SPLIT_WORD = rf"(?i)[-_ .]*({'|'.join(sorted(SPLITS, key=len, reverse=True))})([-_ ]?set)?"
SHARD = r"(?i)[-_ ]*\d+-of-\d+.*|^(part|shard|chunk)[-_.]?\d.*|^0\d{3,}$|^[0-9a-f]{32}.*|.*="
CLIENT_NAMES = ("client", "client_id", "clients", "client_ids")
LABEL_NAMES = ("label", "fine_label", "labels", "target", "class")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of `load` and `Subset` that say how files are read.

    In a table, `group_column` names people whose rows stay together, `ignore` columns to leave
    out, and `categories` those whose numbers are codes. With a `schema`, nothing is inferred.
    `layout` is "classes" or "clients": what the outer folders are, where that could be either.
    """

    label_column: str | None = later(None)
    client_column: str | None = later(None)
    group_column: str | None = later(None)
    ignore: Sequence[str] = later(())
    categories: Sequence[str] = later(())
    schema: Schema | str | os.PathLike | None = later(None)
    layout: str | None = later(None)

    def __post_init__(self) -> None:
        if self.layout is not None:
            check_choice("layout", self.layout, ("classes", "clients"))
        for option in ("ignore", "categories"):
            names = getattr(self, option)
            object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))
        if self.schema is not None and not isinstance(self.schema, Schema):
            object.__setattr__(self, "schema", Schema.load(self.schema))
        if self.declared:
            self._check_agrees_with(self.declared)

    def _check_agrees_with(self, schema: Schema) -> None:
        if not schema.with_role("label"):
            raise InputError('the schema has no column with `role = "label"`')
        said = {
            "label_column": schema.with_role("label"),
            "client_column": schema.with_role("client"),
            "group_column": schema.with_role("group"),
            "ignore": schema.with_role("ignored", "group"),
            "categories": [column for column in schema.columns if column.kind == "category"],
        }
        for option, columns in said.items():
            given = getattr(self, option) or ()
            for name in [given] if isinstance(given, str) else given:
                if column_key(name) not in {column_key(column.name) for column in columns}:
                    raise InputError(f"{option} names {name!r}, but the schema differs; edit that")

    @property
    def declared(self) -> Schema | None:
        return self.schema if isinstance(self.schema, Schema) else None

    @property
    def options(self) -> dict[str, Any]:
        """Those of the options above that were given."""
        defaults = vars(Reading())
        return {name: vars(self)[name] for name in defaults if vars(self)[name] != defaults[name]}

    @property
    def label_names(self) -> tuple[str, ...]:
        if self.declared:
            return (self.declared.with_role("label")[0].name,)
        return (self.label_column,) if self.label_column else LABEL_NAMES


def visible(folder: Path) -> list[Path]:
    """A folder's entries without operating-system litter, in the same order on every machine."""
    litter = (".", "__MACOSX", "@eaDir", "~$")
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith(litter))
    return sorted(entries, key=lambda e: (unicodedata.normalize("NFC", e.name).casefold(), e.name))


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for entry in visible(path) for file in files_under(entry)]


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, and its other words: ("test", "north") for North_TestSet2."""
    name = re.sub(r"(?i)(hold|held)[-_ ]out", r"\1out", name)
    name = re.sub(r"(?i)(?<![a-z])(train|training|test|val|validation)(set|data)", r"\1 \2", name)
    words = [word.lower() for word in re.findall(r"[^\W\d_][^\W\d_A-Z]+|[^\W\d_a-z]+|[a-z]", name)]
    split = next((SPLITS[word] for word in words if word in SPLITS), None)
    return split, " ".join(word for word in words if word not in SPLITS and word not in FILLERS)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """Those that name a split: by itself, or with words that another split's name has too."""
    found = {name: split_in(name) for name in names}
    stems = [rest for _, rest in set(found.values())]
    return {n: s for n, (s, rest) in found.items() if s and (not rest or stems.count(rest) > 1)}


def locate(
    root: Path, files: Sequence[Path], layout: str | None
) -> dict[Path, tuple[str | None, str]]:
    """Each used file's split, if any, and the rest of its path, which may name a client."""
    if files == [root]:
        return {root: (None, "")}
    paths = {file: file.relative_to(root).with_suffix("").parts for file in files}
    splits = _splits_in_paths(root, list(paths.values()), layout)
    places = {}
    for file, names in paths.items():
        split = next((splits[name] for name in names if name in splits), None)
        if split is None and "train" in splits.values():
            raise InputError(f"{file} is in neither the train nor the test split")
        if split != "unused":
            rest = [_own_words(name, name in splits) for name in names]
            places[file] = split, "/".join(filter(None, rest))
    return places


def _splits_in_paths(
    root: Path, paths: list[tuple[str, ...]], layout: str | None
) -> dict[str, str]:
    """The names that stand for splits. Beside a training split, a mention is enough."""
    names = {name for path in paths for name in path}
    certain = splits_among(names)
    if layout is not None:
        return certain
    mentions = {name: split for name in names if (split := split_in(name)[0])}
    if "train" in mentions.values():
        return mentions
    unclear = mentions.keys() - certain.keys()
    if unclear and len(paths) > 1:
        raise InputError(
            f"{min(unclear)!r} in {root} could be a split (call it test or val), or a client "
            "(layout='clients')"
        )
    return certain


def _own_words(name: str, is_split: bool) -> str:
    """A name without its split or its shard's number: "north" for north_train-00001-of-00002."""
    name = re.sub(SHARD, "", name)
    if is_split:
        name = re.sub(SPLIT_WORD, "", name).strip("-_ .") if split_in(name)[1] else ""
    return "" if name == "data" else name


def find(source: object, present: Iterable[Any], wanted: Sequence[str], option: str = "") -> Any:
    """The first of the wanted names that is present. With an `option` to name, one must be."""
    by_key = {column_key(name): name for name in present}
    found = next((by_key[key] for key in map(column_key, wanted) if key in by_key), None)
    if found is None and option:
        listed = ", ".join(map(str, list(by_key.values())[:40]))
        hint = f" (`{option}` names it)" if option.endswith("column") else f" for {option}"
        raise InputError(f"{source} has no {wanted[0]!r}{hint}; it has {listed}")
    return found


def find_labels(source: object, present: Iterable[Any], reading: Reading) -> Any:
    return find(source, present, reading.label_names, "label_column")


def find_clients(source: object, present: Iterable[Any], reading: Reading, needed: bool) -> Any:
    if reading.client_column is None:
        return find(source, present, CLIENT_NAMES)
    return find(source, present, [reading.client_column], "client_column" if needed else "")
