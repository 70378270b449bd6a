"""Decoded images, kept until any of their files changes."""

import contextlib
import json
import pickle
from pathlib import Path

import numpy as np
import torch

from fedlib.data import readers
from fedlib.data.dataset import Samples
from fedlib.data.images.parquet import linked_files
from fedlib.data.labels import as_name
from fedlib.data.names import Reading, files_under
from fedlib.data.rows import Rows
from fedlib.store.files import atomic_write, cache_folder
from fedlib.store.identity import describe, digest

REVISION = 4
CACHE_FROM_BYTES = 2**22  # less is decoded again in a moment


def read(path: Path, reading: Reading, image_size: int | None = None) -> Rows:
    files = files_under(path.resolve())
    key = digest(describe([REVISION, str(path.resolve()), reading, image_size]))
    cache = cache_folder() / f"{key}.decoded"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored = torch.load(cache, mmap=True, weights_only=True, map_location="cpu")
        if stored["stamp"] == _stamp(files + [Path(name) for name in stored["linked"]]):
            columns, class_names, decoded = json.loads(stored["columns"])
            parts = {split: Samples(x.numpy(), *columns[split]) for split, x in stored["x"].items()}
            return Rows(parts, class_names, decoded)
    linked = linked_files(files)
    stamp = _stamp(files + [file for file in linked if file.exists()])
    rows = readers.read(path, reading, image_size)
    images = {
        split: p.x for split, p in rows.parts.items() if rows.decoded or p.x.dtype == np.uint8
    }
    if (
        len(images) == len(rows.parts)
        and sum(x.nbytes for x in images.values()) >= CACHE_FROM_BYTES
    ):
        lists = {split: part[1:] for split, part in rows.parts.items()}
        columns = json.dumps([lists, rows.class_names, rows.decoded], default=_as_json)
        stored = {"stamp": stamp, "linked": list(map(str, linked)), "columns": columns}
        stored["x"] = {split: torch.from_numpy(x) for split, x in images.items()}
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError, RuntimeError), atomic_write(cache) as file:
            torch.save(stored, file)
    return rows


def _as_json(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else as_name(value)


def _stamp(files: list[Path]) -> str:
    stats = ((str(file), file.stat()) for file in files)
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
