"""NPZ archives and torch data sets."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedlib.data import names
from fedlib.data.dataset import Samples
from fedlib.data.images.decoding import decode
from fedlib.data.labels import to_numpy, under_one_list
from fedlib.data.preparation import as_array
from fedlib.data.rows import Rows, by_split
from fedlib.errors import InputError
from fedlib.memory import check_data_fits


def read_npz(file: Path, reading: names.Reading) -> Rows:
    arrays = _arrays_in(file)
    label_names = [reading.label_column] if reading.label_column else ["y", "labels", "label"]
    client_names = [reading.client_column] if reading.client_column else names.CLIENT_NAMES

    def find(split: str, wanted: Sequence[str], option: str = "") -> np.ndarray | None:
        """Such as x_val or val_x. Plain x is for training, and there an `option` requires one."""
        words = [word for word, meant in names.SPLITS.items() if meant == split]
        keys = [key for a in wanted for b in words for key in (f"{a}_{b}", f"{b}_{a}")]
        key = names.find(file, arrays, keys)
        if key is None and split == "train":
            key = names.find(file, arrays, wanted, option)
        return arrays.get(key)

    parts = {}
    for split in names.ROLES:
        x = find(split, ["x", "images"], "its samples")
        y = find(split, label_names, "its labels")
        clients = find(split, client_names, "client_column" if reading.client_column else "")
        if y is not None and x is None:
            raise InputError(f"{file} has {split} labels, but no x_{split}")
        if y is not None and x is not None:
            parts[split] = Samples(x, y, clients)
    return Rows(parts, arrays["class_names"].tolist() if "class_names" in arrays else None)


def _arrays_in(file: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            check_data_fits(str(file), sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{file} is not a readable NPZ of plain arrays: {error}") from error


def from_torch(train: Any, test: Any = None, image_size: int | None = None) -> Rows:
    """Read torch data sets of (sample, label) pairs once; their transforms are not run again."""
    sets = {"train": train} if test is None else {"train": train, "test": test}
    sizes = [len(data) for data in sets.values()]
    first = train[0] if all(sizes) else None
    if not isinstance(first, tuple | list) or len(first) < 2:
        raise InputError("a torch Dataset must yield (sample, label) pairs")
    check_data_fits("the torch Dataset", 2 * to_numpy(first[0]).nbytes * sum(sizes))
    places = [(data, row) for data in sets.values() for row in range(len(data))]
    samples, labels = zip(*(data[row][:2] for data, row in places), strict=True)
    y, class_names = _numbered(labels, [_class_names(data, row) for data, row in places])
    splits = np.repeat(list(sets), sizes)
    if isinstance(samples[0], Image.Image):
        x = decode([(f"sample {row}", image) for row, image in enumerate(samples)], image_size)
        return Rows(by_split(x, y, np.full(len(y), None), splits), class_names, decoded=True)
    parts = {}
    for split in sets:  # each by itself: NumPy would join pixels from 0 to 255 with floats
        rows = np.flatnonzero(splits == split)
        x = as_array(f"x_{split}", [to_numpy(samples[row]) for row in rows])
        parts[split] = Samples(x, y[rows])
    return Rows(parts, class_names)


def _numbered(
    labels: Sequence[object], lists: list[Sequence[str] | None]
) -> tuple[np.ndarray, list[str] | None]:
    """Labels that each count in their own list of class names, under one list."""
    rows_by_list = defaultdict(list)
    for row, names_list in enumerate(lists):
        rows_by_list[id(names_list)].append(row)
    groups = list(rows_by_list.values())
    parts = [([to_numpy(labels[row]) for row in rows], lists[rows[0]]) for rows in groups]
    numbered, class_names = under_one_list(parts)
    return np.concatenate(numbered)[np.argsort(np.concatenate(groups))], class_names


def _class_names(data: Any, row: int) -> Sequence[str] | None:
    """The names that this row's label counts in, through torch's wrappers."""
    if isinstance(data, torch.utils.data.Subset):
        return _class_names(data.dataset, int(data.indices[row]))
    if isinstance(data, torch.utils.data.ConcatDataset):
        part = int(np.searchsorted(data.cumulative_sizes, row, side="right"))
        return _class_names(data.datasets[part], row - [0, *data.cumulative_sizes][part])
    return None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
