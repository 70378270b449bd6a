"""Parquet files of images, as Hugging Face and pandas write them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedlib.data import names
from fedlib.data.dataset import Dataset
from fedlib.data.images.decoding import Picture, decode
from fedlib.data.images.folders import as_images
from fedlib.data.labels import UNLABELLED, under_one_list
from fedlib.data.tables.reading import splits_of
from fedlib.data.tables.sheets import read_parquet
from fedlib.errors import InputError
from fedlib.memory import check_data_fits

IMAGE_NAMES = ("image", "img")


def _schema(file: Path) -> pa.Schema:
    try:
        return pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error


def holds_images(file: Path) -> bool:
    return names.find(file, _schema(file).names, IMAGE_NAMES) is not None


class Pictures(Sequence):
    """The files' images, of which one file's are in memory at a time."""

    def __init__(self, files: list[Path]) -> None:
        self.files, self.rows = files, sum(pq.read_metadata(file).num_rows for file in files)

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[Picture]:
        for file in self.files:
            column = names.find(file, _schema(file).names, IMAGE_NAMES, "its images")
            batches = pq.ParquetFile(file).iter_batches(1000, columns=[column])
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                if not isinstance(cell, str | bytes):
                    raise InputError(f"row {row} of {file} holds no image")
                yield f"row {row} of {file}", file.parent / cell if isinstance(cell, str) else cell

    def __getitem__(self, rows: Any) -> Any:
        return [picture for row, picture in enumerate(self) if row % rows.step == 0]


def linked_files(files: list[Path]) -> list[Path]:
    """The image files that these name in place of holding them."""
    linking = [file for file in files if file.suffix.lower() == ".parquet" and holds_images(file)]
    linking = [f for f in linking if isinstance(next(iter(Pictures([f])), (0, 0))[1], Path)]
    return [source for _, source in Pictures(linking) if isinstance(source, Path)]


def read(root: Path, files: list[Path], reading: names.Reading) -> Dataset:
    places = names.locate(root, files, reading.layout)
    trained = {file: rest for file, (split, rest) in places.items() if split in (None, "train")}
    check_data_fits(str(root), 3 * max(file.stat().st_size for file in places))
    labels: list[tuple[Any, Any]] = []
    splits, owners = [], []
    for file, (split, rest) in places.items():
        table = read_parquet(file, but=names.find(file, _schema(file).names, IMAGE_NAMES))
        if split == "test" and names.find(file, table.column_names, reading.label_names) is None:
            labels.append(([UNLABELLED] * len(table), None))
        else:
            label = names.find_labels(file, table.column_names, reading)
            about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
            listed = about.get("info", {}).get("features", {}).get(label, {}).get("names")
            given = [UNLABELLED if value is None else value for value in table[label].to_pylist()]
            labels.append((np.array(given, object), listed))
        splits += list(splits_of(file, table.to_pandas(ignore_metadata=True), split))
        if client := names.find_clients(
            file, table.column_names, reading, split in (None, "train")
        ):
            owners += table[client].to_pylist()
        else:
            owners += [rest if reading.layout == "clients" and rest else None] * len(table)
    folders = sorted(
        {rest.split("/")[0] for f, rest in trained.items() if f.parent != root and rest}
    )
    if len(folders) > 1 and None in owners and reading.layout is None:
        raise InputError(
            f"{root} could hold several data sets, {', '.join(folders[:5])} (load one of them), a "
            "client in each (layout='clients'), or parts of one data set (layout='classes')"
        )
    if "train" not in splits:
        raise InputError(f"{root} has a test split but nothing to train on")
    numbered, class_names = under_one_list(labels)
    x, y = decode(Pictures(list(places)), reading.image_size), np.concatenate(numbered)
    parts = {}
    for split in {"train", "validation", "test"} & set(splits):
        rows = np.flatnonzero(np.array(splits) == split)
        clients = [owners[row] for row in rows]
        run = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
        parts[split] = x[run], y[rows], None if set(clients) == {None} else clients
    return as_images(names.assemble(root, parts, class_names))
