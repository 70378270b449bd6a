"""Decoded images, kept until any of their files changes."""

import contextlib
import json
import pickle
from pathlib import Path

import numpy as np
import torch

from fedlib.data import readers
from fedlib.data.images.parquet import linked_files
from fedlib.data.labels import as_name
from fedlib.data.names import Reading, files_under
from fedlib.data.rows import Rows
from fedlib.store.files import atomic_write, cache_folder
from fedlib.store.identity import describe, digest

REVISION = 3
CACHE_FROM_BYTES = 2**22  # less is decoded again in a moment


def read(path: Path, reading: Reading, image_size: int | None = None) -> Rows:
    files = files_under(path.resolve())
    key = digest(describe([REVISION, str(path.resolve()), reading, image_size]))
    cache = cache_folder() / f"{key}.decoded"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored = torch.load(cache, mmap=True, weights_only=True, map_location="cpu")
        if stored["stamp"] == _stamp(files + [Path(name) for name in stored["linked"]]):
            y, client, split, class_names, decoded = json.loads(stored["columns"])
            x = stored["x"].numpy()
            return Rows(
                x, np.array(y), np.array(client, object), np.array(split), class_names, decoded
            )
    linked = linked_files(files)
    stamp = _stamp(files + [file for file in linked if file.exists()])
    rows = readers.read(path, reading, image_size)
    if _is_worth_keeping(rows):
        lists = [column.tolist() for column in (rows.y, rows.client, rows.split)]
        columns = json.dumps([*lists, rows.class_names, rows.decoded], default=as_name)
        stored = {"stamp": stamp, "linked": list(map(str, linked)), "columns": columns}
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError, RuntimeError), atomic_write(cache) as file:
            torch.save(stored | {"x": torch.from_numpy(rows.x)}, file)
    return rows


def _is_worth_keeping(rows: Rows) -> bool:
    return (rows.decoded or rows.x.dtype == np.uint8) and rows.x.nbytes >= CACHE_FROM_BYTES


def _stamp(files: list[Path]) -> str:
    stats = ((str(file), file.stat()) for file in files)
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
