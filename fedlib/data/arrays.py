"""NPZ archives and torch data sets."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedlib.data import names
from fedlib.data.dataset import Dataset
from fedlib.data.images.decoding import decode
from fedlib.data.images.folders import as_images
from fedlib.data.labels import under_one_list
from fedlib.errors import InputError
from fedlib.memory import check_data_fits


def read_npz(file: Path, reading: names.Reading) -> Dataset:
    try:
        with zipfile.ZipFile(file) as archive:
            check_data_fits(str(file), sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{file} is not a readable NPZ of plain arrays: {error}") from error
    roles = (
        ("x", "images"),
        [reading.label_column] if reading.label_column else ("y", "labels", "label"),
        [reading.client_column] if reading.client_column else names.CLIENT_NAMES,
    )

    def find(split: str, words: Any, option: str = "") -> np.ndarray | None:
        said = [word for word, meant in names.SPLITS.items() if meant == split]
        keys = [form.format(w, s) for w in words for s in said for form in ("{}_{}", "{1}_{0}")]
        return arrays.get(names.find(file, arrays, [*words, *keys] if option else keys, option))

    parts = {
        split: [find(split, words) for words in roles] for split in ("train", "validation", "test")
    }
    for place, option in enumerate(("its samples", "its labels", "client_column")):
        if parts["train"][place] is None and (place < 2 or reading.client_column):
            parts["train"][place] = find("train", roles[place], option)
    if parts["train"][2] is None:
        parts["train"][2] = arrays.get(names.find(file, arrays, roles[2]))
    for split, (x, y, _) in parts.items():
        if x is None and y is not None:
            raise InputError(f"{file} has {split} labels, but no x_{split}")
    labelled = {split: part for split, part in parts.items() if part[1] is not None}
    return names.assemble(file, labelled, arrays.get("class_names"))


def from_torch(train: Any, test: Any = None, image_size: int | None = None) -> Dataset:
    """Read torch data sets of (sample, label) pairs once; their transforms are not run again."""
    if not len(train) or not isinstance(train[0], tuple | list) or len(train[0]) < 2:
        raise InputError("a torch Dataset must yield (sample, label) pairs")
    sets = [train] if test is None else [train, test]
    check_data_fits("the torch Dataset", 2 * np.asarray(train[0][0]).nbytes * sum(map(len, sets)))
    items = [(*part[row][:2], _classes(part, row)) for part in sets for row in range(len(part))]
    x: Any = [item[0].numpy(force=True) if torch.is_tensor(item[0]) else item[0] for item in items]
    if opened := isinstance(x[0], Image.Image):
        x = decode([(f"sample {row}", image) for row, image in enumerate(x)], image_size)
    by_list: dict[int, list[int]] = {}
    for row, item in enumerate(items):
        by_list.setdefault(id(item[2]), []).append(row)
    groups = [
        ([np.asarray(items[r][1]) for r in rows], items[rows[0]][2]) for rows in by_list.values()
    ]
    labels, class_names = under_one_list(groups)
    y, size = np.concatenate(labels)[np.argsort(np.concatenate(list(by_list.values())))], len(train)
    parts = {"train": (x[:size], y[:size], None), "test": (x[size:], y[size:], None)}
    data = names.assemble("the data", dict(list(parts.items())[: len(sets)]), class_names)
    return as_images(data) if opened else data


def _classes(data: Any, row: int) -> Any:
    """The names that this row's label counts in, through torch's wrappers."""
    if isinstance(data, torch.utils.data.Subset):
        return _classes(data.dataset, int(data.indices[row]))
    if isinstance(data, torch.utils.data.ConcatDataset):
        part = int(np.searchsorted(data.cumulative_sizes, row, side="right"))
        return _classes(data.datasets[part], row - [0, *data.cumulative_sizes][part])
    return None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
