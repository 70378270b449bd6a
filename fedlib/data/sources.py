"""Find a data set by name or path, and take part of it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib.data import arrays, builtin, cache, holdout
from fedlib.data.builtin import BUILT_IN, BuiltIn
from fedlib.data.dataset import Dataset
from fedlib.data.images import decoding
from fedlib.data.names import Reading
from fedlib.data.rows import as_dataset
from fedlib.data.tables import reading as tables
from fedlib.errors import InputError, check_choice, check_count
from fedlib.store.files import data_folder
from fedlib.store.identity import describe

LEAST_TEST_SIZE = 1000


@dataclass(frozen=True)
class Subset(Reading):
    """Part of a data set, drawn by `seed` and read only when needed.

    `size` and `test_size` keep the classes' shares. With a `size`, the test set is cut to as many
    samples, or 1,000 if that is more, unless `test_size="all"`. `validation=True` scores on the
    validation split or a fifth of the training samples, to choose settings without the test set.
    It also takes the options of `Reading`, such as `label_column`, by keyword.
    """

    data: Any
    classes: int | None = None
    size: int | None = None
    test_size: int | str | None = None
    image_size: int | None = None
    validation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("seed", self.seed, 0)
        for name in ("classes", "size", "image_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.test_size not in (None, "all"):
            check_count("test_size", self.test_size)

    def __str__(self) -> str:
        parts = {"{} classes": self.classes, "{:,} images": self.size, "{} px": self.image_size}
        details = [text.format(value) for text, value in parts.items() if value]
        return ", ".join([name_of(self.data), *details])


def load(data: Any, test: Any = None, **options: Any) -> Dataset:
    """A built-in name, a path, a `Subset`, or a DataFrame or torch `Dataset` with its `test` set.

    The options are those of `Subset`: `classes`, `size`, `test_size`, `image_size` and `seed` take
    part of the data, and `label_column`, `client_column` and the rest of `Reading` say how to read.
    """
    if test is not None and not isinstance(data, torch.utils.data.Dataset | pd.DataFrame):
        raise InputError(
            "`test` goes with a DataFrame or a torch Dataset; for arrays use fl.Dataset"
        )
    return _load(Subset(data, **options), {}, test)


def load_once(data: Any, seed: int, already: dict[Any, Dataset]) -> Dataset:
    """`load`, which reads no source that is among those `already` read, and adds to them."""
    return _load(Subset(data, seed=seed), already)


def _load(subset: Subset, already: dict[Any, Dataset], test: Any = None) -> Dataset:
    data = subset.data
    if isinstance(data, Subset):
        whole = _load(dataclasses.replace(data, **subset.options), already)
    elif isinstance(data, Dataset):
        whole = data
    else:
        reading = Reading(**subset.options)
        image_size = None if is_built_in(data) else subset.image_size  # theirs is fixed
        source = data if isinstance(data, str | os.PathLike) else id(data)
        for_any_seed = (source, reading, image_size)
        for_this_seed = (*for_any_seed, subset.seed)
        known = already.get(for_any_seed) or already.get(for_this_seed)
        whole = known or _read(data, test, reading, image_size, subset.seed)
        whole.name = name_of(data)
        is_seeded = is_built_in(data) and BUILT_IN[data].seeded
        already[for_this_seed if is_seeded or whole.held_out else for_any_seed] = whole
    return _take(whole, subset)


def _read(data: Any, test: Any, reading: Reading, image_size: int | None, seed: int) -> Dataset:
    if isinstance(data, torch.utils.data.Dataset):
        return as_dataset("the data", arrays.from_torch(data, test, image_size), seed)
    if isinstance(data, pd.DataFrame):
        opened = tables.open_frames(data, test, reading)
        return as_dataset("the table", tables.read(opened, reading), seed)
    if not is_built_in(data):
        path = _path_to(data)
        return as_dataset(path, cache.read(path, reading, image_size), seed)
    entry = BUILT_IN[data]
    if entry.part_of:
        return load(entry.part_of, classes=entry.classes, seed=seed, **reading.options)
    return builtin.read(data, reading, seed)


def _path_to(data: object) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be a name, a path or a Dataset, not {type(data).__name__}")
    places = [Path(data).expanduser(), (data_folder() / data).absolute()]
    for path in places:
        if path.exists():
            return path
    tried = " or ".join(dict.fromkeys(str(path.absolute()) for path in places))
    try:
        check_choice("data set", str(data), BUILT_IN)
    except InputError as error:
        raise InputError(f"nothing is at {tried}, and it is an {error}") from None
    raise InputError(f"nothing is at {data}; give a built-in data set's name as text")


def origin(data: Any) -> Any:
    return origin(data.data) if isinstance(data, Subset) else data


def is_built_in(data: object) -> bool:
    """Whether it is known by name. Read with other columns, it is other data."""
    if isinstance(data, Subset):
        return not data.options and is_built_in(data.data)
    return isinstance(data, str) and data in BUILT_IN


def is_at_hand(data: object) -> bool:
    """Whether it can be read without a download."""
    return not is_built_in(origin(data)) or builtin.is_at_hand(origin(data))


def name_of(data: object) -> str:
    if isinstance(data, str | os.PathLike):
        return Path(data).resolve().name
    if isinstance(data, pd.DataFrame):
        return "table"
    return str(data) if isinstance(data, Subset) else getattr(data, "name", "arrays")


def known(data: str | Subset) -> BuiltIn:
    """The sizes of built-in data, or of a subset of it, without reading it."""
    if not isinstance(data, Subset):
        return BUILT_IN[data]
    whole = known(data.data)
    share = (data.classes or whole.classes) / whole.classes
    test = _test_size(data, round(share * whole.test)) or round(share * whole.test)
    train = data.size or round(share * whole.train)
    return whole._replace(classes=data.classes or whole.classes, train=train, test=test)


def specification(data: str | Subset) -> str | dict[str, Any]:
    """Built-in data by name. A null `test_size` stands for the whole test set."""
    if not isinstance(data, Subset):
        return data
    count = _test_size(data, known(dataclasses.replace(data, test_size="all")).test)
    return describe(data) | {"data": specification(data.data), "test_size": describe(count)}


def _test_size(subset: Subset, available: int) -> int | None:
    if subset.test_size is not None:
        return None if subset.test_size == "all" else int(subset.test_size)
    most = max(subset.size or available, LEAST_TEST_SIZE)
    return most if most < available and not subset.validation else None


def _take(whole: Dataset, subset: Subset) -> Dataset:
    if not any(
        (subset.classes, subset.size, subset.test_size, subset.image_size, subset.validation)
    ):
        return whole
    if subset.image_size and not whole.is_images:
        raise InputError("image_size applies to images, not to tables or other numbers")
    part = _of_rows(whole, _draw_rows(whole, subset), str(subset))
    if subset.validation:
        part = part.for_validation(part.clients, 0 if is_built_in(subset) else subset.seed)
    if subset.image_size:
        size = (subset.image_size, subset.image_size)
        resized = {name: p._replace(x=decoding.resize(p.x, size)) for name, p in part.parts.items()}
        part = part.with_parts(part.groups, **resized)
    part.name = str(subset)
    return part


def _draw_rows(whole: Dataset, subset: Subset) -> dict[str, np.ndarray]:
    """The rows that the subset keeps of each split."""
    if (subset.classes or 0) > whole.classes:
        raise InputError(f"classes={subset.classes}, but the data has {whole.classes}")
    rng = np.random.default_rng(subset.seed)
    chosen = rng.permutation(whole.classes)[: subset.classes]
    rows = {name: np.flatnonzero(np.isin(part.y, chosen)) for name, part in whole.parts.items()}
    test_size = _test_size(subset, len(rows["test"]))
    for split, option, count in (("train", "size", subset.size), ("test", "test_size", test_size)):
        if count is None:
            continue
        labels = whole.parts[split].y[rows[split]]
        if count > len(labels):
            raise InputError(f"{option}={count}, but those classes have {len(labels):,} samples")
        rows[split] = rows[split][holdout.stratified(labels, count, rng)]
    return rows


def _of_rows(whole: Dataset, rows: dict[str, np.ndarray], name: str) -> Dataset:
    """Those rows, with the classes that are left numbered afresh."""
    parts = {split: whole.parts[split].take(rows[split]) for split in rows if len(rows[split])}
    kept = np.unique(whole.y_train[rows["train"]])
    if len(kept) < 2 or "test" not in parts or not np.isin(parts["test"].y, kept).all():
        raise InputError(f"{name} leaves a class with no sample to train or test on")
    parts = {split: part._replace(y=kept.searchsorted(part.y)) for split, part in parts.items()}
    groups = None if whole.groups is None else whole.groups[rows["train"]]
    data = whole.with_parts(groups, **parts)
    data.class_names = tuple(whole.class_names[label] for label in kept)
    return data
