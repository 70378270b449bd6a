"""Parquet files of images, as Hugging Face and pandas write them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedlib.data import names
from fedlib.data.images.decoding import Picture, decode
from fedlib.data.labels import UNLABELLED, under_one_list
from fedlib.data.rows import Rows, by_split
from fedlib.data.tables.reading import splits_of
from fedlib.data.tables.sheets import Sheet, read_parquet
from fedlib.errors import InputError
from fedlib.memory import check_data_fits

IMAGE_NAMES = ("image", "img")


def _image_column(file: Path, option: str = "") -> str | None:
    try:
        return names.find(file, pq.read_schema(file).names, IMAGE_NAMES, option)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error


def holds_images(file: Path) -> bool:
    return _image_column(file) is not None


@dataclass
class StoredPictures:
    """The files' images, of which a thousand are in memory at a time."""

    files: list[Path]

    def __len__(self) -> int:
        return sum(pq.read_metadata(file).num_rows for file in self.files)

    def __iter__(self) -> Iterator[Picture]:
        for file in self.files:
            yield from _pictures_in(file)


def _pictures_in(file: Path) -> Iterator[Picture]:
    column = _image_column(file, "its images")
    batches = pq.ParquetFile(file).iter_batches(1000, columns=[column])
    for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, str | bytes):
            raise InputError(f"row {row} of {file} holds no image")
        yield f"row {row} of {file}", file.parent / cell if isinstance(cell, str) else cell


def linked_files(files: list[Path]) -> list[Path]:
    """The image files that these name in place of holding them, as their first rows show."""
    linked = []
    for file in files:
        if file.suffix.lower() == ".parquet" and holds_images(file):
            _, first = next(_pictures_in(file), (None, None))
            if isinstance(first, Path):
                linked += [source for _, source in _pictures_in(file) if isinstance(source, Path)]
    return linked


def read(root: Path, files: list[Path], reading: names.Reading, image_size: int | None) -> Rows:
    places = names.locate(root, files, reading.layout)
    check_data_fits(str(root), 3 * max(file.stat().st_size for file in places))
    labels = []
    splits: list[str] = []
    clients: list[object] = []
    for file, (split, rest) in places.items():
        table = read_parquet(file, but=_image_column(file))
        labels.append(_labels(file, table, reading, split))
        splits.extend(splits_of(Sheet(file, table.to_pandas(ignore_metadata=True)), split))
        column = names.find_clients(file, table.column_names, reading, split in (None, "train"))
        owner = rest if rest and reading.layout == "clients" else None
        clients += table[column].to_pylist() if column else [owner] * len(table)
    if None in clients and reading.layout is None:
        _check_is_one_data_set(root, places)
    if "train" not in splits:
        raise InputError(f"{root} has a test split but nothing to train on")
    numbered, class_names = under_one_list(labels)
    x = decode(StoredPictures(list(places)), image_size)
    parts = by_split(x, np.concatenate(numbered), np.array(clients, object), np.array(splits))
    return Rows(parts, class_names, decoded=True)


def _labels(
    file: Path, table: pa.Table, reading: names.Reading, split: str | None
) -> tuple[np.ndarray, list[str] | None]:
    """A file's labels, and the names that Hugging Face's metadata gives their classes."""
    if split == "test" and names.find(file, table.column_names, reading.label_names) is None:
        return np.full(len(table), UNLABELLED), None
    column = names.find_labels(file, table.column_names, reading)
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = about.get("info", {}).get("features", {}).get(column, {}).get("names")
    labels = [UNLABELLED if label is None else label for label in table[column].to_pylist()]
    return np.array(labels, object), class_names


def _check_is_one_data_set(root: Path, places: dict[Path, tuple[str | None, str]]) -> None:
    folders = {
        rest.split("/")[0]
        for file, (split, rest) in places.items()
        if split in (None, "train") and rest and file.parent != root
    }
    if len(folders) > 1:
        raise InputError(
            f"{root} could hold several data sets, {', '.join(sorted(folders)[:5])} (load one of "
            "them), a client in each (layout='clients'), or parts of one data set "
            "(layout='classes')"
        )
