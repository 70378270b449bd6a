"""Read image folders, Parquet, NPZ and torch data sets."""

import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from fedlib.data.dataset import Dataset, check_fits
from fedlib.data.images import Picture, decode
from fedlib.errors import InputError

# The last three cannot be decoded. They are listed so as to be refused, not passed over.
IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|avif|p[bgp]m|heic|heif|dcm)", re.I)
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
CLIENT_NAMES = ("client", "client_id", "clients", "client_ids")


def visible(folder: Path) -> list[Path]:
    """A folder's entries without operating-system litter, in the same order on every machine."""
    entries = (e for e in folder.iterdir() if not e.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=lambda e: (unicodedata.normalize("NFC", e.name).casefold(), e.name))


def files_under(path: Path) -> list[Path]:
    return [f for entry in visible(path) for f in files_under(entry)] if path.is_dir() else [path]


def read(path: Path, image_size: int | None, client_column: str | None) -> Dataset:
    files = files_under(path)
    if tables := [file for file in files if file.suffix.lower() == ".parquet"]:
        return _read_parquet(path, tables, image_size, client_column)
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    images = [file for file in files if IMAGE_SUFFIX.fullmatch(file.suffix)]
    if images := [file for file in images if path not in (file, file.parent)]:
        return _read_folders(path, images, image_size)
    if len(archives) == 1:
        return _read_npz(archives[0], client_column)
    raise InputError(f"{path} holds no class folders of images, Parquet files or single NPZ file")


def from_torch(train: Any, test: Any = None, image_size: int | None = None) -> Dataset:
    """Read torch data sets of (sample, label) pairs once; their transforms are not run again."""
    if not len(train) or not isinstance(train[0], tuple | list) or len(train[0]) < 2:
        raise InputError("a torch Dataset must yield (sample, label) pairs")
    parts = [train] if test is None else [train, test]
    check_fits("the torch Dataset", 2 * np.asarray(train[0][0]).nbytes * sum(map(len, parts)))
    items = [part[row] for part in parts for row in range(len(part))]
    x: Any = [item[0].numpy(force=True) if torch.is_tensor(item[0]) else item[0] for item in items]
    if isinstance(x[0], Image.Image):
        x = decode([(f"sample {row}", image) for row, image in enumerate(x)], image_size)
    labels = [np.asarray(item[1]) for item in items]
    return _assemble(x, labels, len(train), None, getattr(train, "classes", None))


def _assemble(x: Any, y: list, train: int, clients: Any, names: Any = None) -> Dataset:
    test = (x[train:], y[train:]) if len(y) > train else (None, None)
    return Dataset(x[:train], y[:train], *test, class_names=names, clients=clients, copy=False)


def _train_and_test(root: Path, words: dict[Path, Sequence[str]]) -> tuple[list[Path], list[Path]]:
    """Sort files by the words of their paths. `test` is preferred to `val` where both exist."""
    splits: dict[str, list[Path]] = {}
    for file, parts in words.items():
        named = (part.lower() for part in parts if part.lower() in TRAIN_NAMES + TEST_NAMES)
        splits.setdefault(next(named, ""), []).append(file)
    train = [file for name in TRAIN_NAMES for file in splits.get(name, [])]
    if train and "" in splits:
        raise InputError(f"{splits[''][0]} is in neither the train nor the test split")
    if not (train := train or splits.get("", [])):
        raise InputError(f"{root} has a test split but nothing to train on")
    return train, next((splits[name] for name in TEST_NAMES if name in splits), [])


def _read_folders(root: Path, images: list[Path], image_size: int | None) -> Dataset:
    folders: dict[Path, Any] = {file: file.parts[len(root.parts) : -1] for file in images}
    train, test = _train_and_test(root, {file: parts[:2] for file, parts in folders.items()})
    under_train = folders[train[0]][0].lower() in TRAIN_NAMES
    for file in train + test:
        folders[file] = [p for p in folders[file] if p.lower() not in TRAIN_NAMES + TEST_NAMES]
        if not folders[file]:
            raise InputError(f"{file} is not inside a class folder")
    shallow = [file for file in train if len(folders[file]) == 1]
    deep = [file for file in train if len(folders[file]) > 1]

    # Two levels are <client>/<class>, or <class>/<anything> under train/: the test folder tells.
    tested = {folders[file][0] for file in test if len(folders[file]) == 1}
    by_client = bool(deep) and not tested & {folders[file][0] for file in train}
    if by_client and under_train and shallow:
        by_client = False
    elif by_client and shallow:
        raise InputError(f"{shallow[0]} and {deep[0]} lie at different depths; move one of them")
    elif by_client and under_train and not tested:
        raise InputError(
            f"cannot tell the class of {deep[0]}: use train/<class>/ or <client>/<class>/"
        )

    members = {folders[file][0] for file in train}
    for folder in visible(root / train[0].parts[len(root.parts)] if under_train else root):
        if folder.is_dir() and folder.name not in members and folder.name.lower() not in TEST_NAMES:
            raise InputError(f"{'client' if by_client else 'class'} {folder} has no images")
    labels = [folders[file][:2][-1] if by_client else folders[file][0] for file in train + test]
    clients = [folders[file][0] for file in train] if by_client else None
    pixels = decode([(str(file), file) for file in train + test], image_size)
    return _assemble(pixels, labels, len(train), clients)


def _find(file: Path, present: Sequence[str], *wanted: str, required: bool = True) -> Any:
    by_lower_case = {name.lower().strip(): name for name in present}
    found = next((by_lower_case[w.lower()] for w in wanted if w.lower() in by_lower_case), None)
    if found is None and required:
        raise InputError(f"{file} has no {' or '.join(map(repr, wanted))}: {', '.join(present)}")
    return found


def _find_clients(file: Path, present: Sequence[str], column: str | None) -> Any:
    return _find(file, present, *([column] if column else CLIENT_NAMES), required=bool(column))


def _read_parquet(
    root: Path, files: list[Path], image_size: int | None, client_column: str | None
) -> Dataset:
    words = {file: re.split(r"[\W_]", str(file.relative_to(root))) for file in files}
    train, test = _train_and_test(root, dict(words))
    check_fits(str(root), 2 * sum(file.stat().st_size for file in train + test))
    pictures: list[Picture] = []
    labels, clients, names, train_rows = [], [], None, 0
    for file in train + test:
        try:
            table = pq.read_table(file)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{file} is not a readable Parquet file: {error}") from error
        label = _find(file, table.column_names, "label", "fine_label", "labels")
        cells = table[_find(file, table.column_names, "image", "img")].to_pylist()
        for row, cell in enumerate(cells):
            if isinstance(cell, dict):
                cell = cell.get("bytes") or cell.get("path")
            source = file.parent / cell if isinstance(cell, str) else cell
            if not isinstance(source, Path | bytes):
                raise InputError(f"row {row} of {file} holds no image")
            pictures.append((f"row {row} of {file}", source))
        labels += table[label].to_pylist()
        if file in train:
            train_rows += len(table)
            if owner := _find_clients(file, table.column_names, client_column):
                clients += table[owner].to_pylist()
            metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
            names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")
    if not train_rows:
        raise InputError(f"{train[0]} has no rows")
    return _assemble(decode(pictures, image_size), labels, train_rows, clients or None, names)


def _read_npz(file: Path, client_column: str | None) -> Dataset:
    try:
        with zipfile.ZipFile(file) as archive:
            check_fits(str(file), sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{file} is not a readable NPZ of plain arrays: {error}") from error
    keys = list(arrays)

    def spellings(splits: Sequence[str], short: str, long: str) -> list[str]:
        return [name for s in splits for name in (f"{short}_{s}", f"{s}_{short}", f"{s}_{long}")]

    x = _find(file, keys, *spellings(["train"], "x", "images"), "x", "images")
    y = _find(file, keys, *spellings(["train"], "y", "labels"), "y", "labels")
    x_test = _find(file, keys, *spellings(TEST_NAMES, "x", "images"), required=False)
    y_test = _find(file, keys, *spellings(TEST_NAMES, "y", "labels"), required=False)
    return Dataset(
        *(arrays.get(key) for key in (x, y, x_test, y_test)),
        class_names=arrays.get("class_names"),
        clients=arrays.get(_find_clients(file, keys, client_column)),
        copy=False,
    )
