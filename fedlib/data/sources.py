"""Find a data set by name or path, and take part of it."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib.data import arrays, builtin, cache, holdout
from fedlib.data.builtin import KNOWN
from fedlib.data.dataset import Dataset
from fedlib.data.images import decoding
from fedlib.data.names import Reading, visible
from fedlib.data.tables import reading as tables
from fedlib.data.tables import sheets
from fedlib.errors import InputError, check_choice, check_count
from fedlib.store.files import data_folder
from fedlib.store.identity import describe

LEAST_TEST_SIZE = 1000


@dataclass(frozen=True)
class Subset:
    """Part of a data set, drawn by `seed` and read only when needed.

    `size` and `test_size` keep the classes' shares. With a `size`, the test set is cut to as many
    samples, or 1,000 if that is more, unless `test_size="all"`. `validation=True` scores on the
    validation split or a fifth of the training samples, to choose settings without the test set.
    """

    data: Any
    classes: int | None = None
    size: int | None = None
    test_size: int | str | None = None
    image_size: int | None = None
    validation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        for name in ("classes", "size", "test_size", "image_size"):
            if getattr(self, name) is not None and (name, self.test_size) != ("test_size", "all"):
                check_count(name, getattr(self, name))

    def __str__(self) -> str:
        parts = {"{} classes": self.classes, "{:,} images": self.size, "{} px": self.image_size}
        details = [text.format(value) for text, value in parts.items() if value]
        return ", ".join([name_of(self.data), *details])


def load(
    data: Any,
    test: Any = None,
    *,
    classes: int | None = None,
    size: int | None = None,
    test_size: int | str | None = None,
    image_size: int | None = None,
    label_column: str | None = None,
    client_column: str | None = None,
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
    layout: str | None = None,
    seed: int = 0,
) -> Dataset:
    """A built-in name, a path, a `Subset`, or a DataFrame or torch `Dataset` with its `test` set.

    In a table, `ignore` names columns to leave out, and `categories` those whose numbers are codes.
    `layout` is "classes" or "clients": what the outer folders are, where that could be either.
    """
    subset = Subset(data, classes, size, test_size, image_size, seed=seed)
    reading = Reading(image_size, label_column, client_column, (), (), layout)
    reading = dataclasses.replace(reading, ignore=ignore, categories=categories)  # type: ignore[arg-type]
    if test is not None and not isinstance(data, torch.utils.data.Dataset | pd.DataFrame):
        raise InputError(
            "`test` goes with a DataFrame or a torch Dataset; for arrays use fl.Dataset"
        )
    return _load(subset, reading, {}, test)


def load_once(data: Any, seed: int, already: dict[Any, Dataset]) -> Dataset:
    """`load`, which reads no source that is among those `already` read, and adds to them."""
    return _load(Subset(data, seed=seed), Reading(), already)


def _load(
    subset: Subset, reading: Reading, already: dict[Any, Dataset], test: Any = None
) -> Dataset:
    data = subset.data
    if isinstance(data, Subset):
        whole = _load(data, reading, already)
    elif isinstance(data, Dataset):
        whole = data
    else:
        reading = dataclasses.replace(
            reading, image_size=None if is_built_in(data) else subset.image_size
        )
        named = isinstance(data, str | os.PathLike)
        key = (data if named else id(data), reading, subset.seed if is_seeded(data) else 0)
        if key not in already:
            already[key] = _read(data, test, reading, subset.seed)
            already[key].name = name_of(data)
        whole = already[key]
    part = _take(whole, subset)
    if part is not whole:
        part.name = str(subset)
    return part


def _read(data: Any, test: Any, reading: Reading, seed: int) -> Dataset:
    if isinstance(data, torch.utils.data.Dataset):
        return arrays.from_torch(data, test, reading.image_size)
    if isinstance(data, pd.DataFrame):
        frames = {"the table": (data, None), "the test table": (test, "test")}
        given = {
            k: (sheets.tidy(k, f), split, "") for k, (f, split) in frames.items() if f is not None
        }
        return tables.from_frames("the table", given, reading)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be a name, a path or a Dataset, not {type(data).__name__}")
    if data == "digits":
        return builtin.digits()
    if data == "cifar100s":
        return _load(Subset("cifar100", classes=10, seed=seed), reading, {})
    if is_built_in(data):
        folder = data_folder() / data
        if not is_at_hand(data):
            builtin.download(str(data), folder)
        if data == "heart":
            return builtin.heart(folder, seed)
        side = 84 if data == "mini-imagenet" else None
        return cache.read(folder, dataclasses.replace(reading, image_size=side))
    places = dict.fromkeys([Path(data).expanduser().absolute(), (data_folder() / data).absolute()])
    for path in places:
        if path.exists():
            return cache.read(
                Path(data).expanduser() if path == next(iter(places)) else path, reading
            )
    try:
        check_choice("data set", str(data), KNOWN)
    except InputError as error:
        raise InputError(
            f"nothing is at {' or '.join(map(str, places))}, and it is an {error}"
        ) from None
    raise InputError(f"nothing is at {data}; give a built-in data set's name as text")


def origin(data: Any) -> Any:
    return origin(data.data) if isinstance(data, Subset) else data


def is_built_in(data: Any) -> bool:
    return isinstance(origin(data), str) and origin(data) in KNOWN


def is_seeded(data: Any) -> bool:
    return isinstance(data, str) and data in ("cifar100s", "heart")


def is_at_hand(data: Any) -> bool:
    """Whether it can be read without a download."""
    if not is_built_in(data) or origin(data) == "digits":
        return True
    folder = data_folder() / origin(data).replace("cifar100s", "cifar100")
    return folder.is_dir() and bool(visible(folder))


def name_of(data: Any) -> str:
    if isinstance(data, str | os.PathLike):
        return Path(data).resolve().name
    if isinstance(data, pd.DataFrame):
        return "table"
    return str(data) if isinstance(data, Subset) else getattr(data, "name", "arrays")


def known(data: Any) -> builtin.Known:
    """The sizes of built-in data, or of a subset of it, without reading it."""
    if not isinstance(data, Subset):
        return KNOWN[data]
    whole = known(data.data)
    share = (data.classes or whole.classes) / whole.classes
    test = _test_size(data, round(share * whole.test)) or round(share * whole.test)
    train = data.size or round(share * whole.train)
    return whole._replace(classes=data.classes or whole.classes, train=train, test=test)


def specification(data: Any) -> Any:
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
    if dataclasses.replace(subset, data=None, seed=0) == Subset(None):
        return whole
    rng = np.random.default_rng(subset.seed)
    if (subset.classes or 0) > whole.classes:
        raise InputError(f"classes={subset.classes}, but the data has {whole.classes}")
    if subset.image_size and not whole.is_images:
        raise InputError("image_size applies to images, not to tables or other numbers")
    chosen = rng.permutation(whole.classes)[: subset.classes]

    def draw(part: str, option: str = "") -> np.ndarray:
        labels = whole.parts[part].y
        rows = np.flatnonzero(np.isin(labels, chosen))
        count = {"size": subset.size, "test_size": _test_size(subset, len(rows))}.get(option)
        if (count or 0) > len(rows):
            raise InputError(f"{option}={count}, but those classes have {len(rows):,} samples")
        return rows[holdout.stratified(labels[rows], count, rng)] if count else rows

    options = {"train": "size", "test": "test_size", "validation": ""}
    rows = {name: draw(name, option) for name, option in options.items() if name in whole.parts}
    parts = {name: whole.parts[name].take(rows[name]) for name in rows if len(rows[name])}
    kept = np.unique(parts["train"].y)
    if len(kept) < 2 or "test" not in parts or not np.isin(parts["test"].y, kept).all():
        raise InputError(f"{subset} leaves a class with no sample to train or test on")
    groups = None if whole.groups is None else whole.groups[rows["train"]]
    part = whole.with_parts(
        groups, **{k: p._replace(y=kept.searchsorted(p.y)) for k, p in parts.items()}
    )
    part.class_names = tuple(whole.class_names[label] for label in kept)
    part = part.for_validation(part.clients) if subset.validation else part
    if side := subset.image_size:
        resized = {
            k: p._replace(x=decoding.resize(p.x, (side, side))) for k, p in part.parts.items()
        }
        part = part.with_parts(part.groups, **resized)
    return part
