"""Decoded files, kept until any of them changes."""

import contextlib
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlib.data import preparation, readers
from fedlib.data.dataset import Dataset, Samples
from fedlib.data.names import Reading, files_under
from fedlib.store.files import as_json, atomic_write, cache_folder
from fedlib.store.identity import digest

REVISION = 2
CACHE_FROM_BYTES = 2**22  # less is decoded again in a moment


def _stamp(files: list[Path]) -> str:
    stats = ((str(file), file.stat()) for file in files)
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def read(path: Path, reading: Reading) -> Dataset:
    files = files_under(path.resolve())
    cache = cache_folder() / f"{digest([REVISION, str(path.resolve()), vars(reading)])}.decoded"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored = torch.load(cache, mmap=True, weights_only=True, map_location="cpu")
        if stored["stamp"] == _stamp(files + [Path(name) for name in stored["linked"]]):
            return _unpack(stored)
    linked = readers.parquet.linked_files(files)
    stamp = _stamp(files + [file for file in linked if file.exists()])
    data = readers.read(path, reading)
    if data.x_train.nbytes >= CACHE_FROM_BYTES and data.is_images:
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError, RuntimeError), atomic_write(cache) as file:
            torch.save({"stamp": stamp, "linked": list(map(str, linked)), **_pack(data)}, file)
    return data


def _pack(data: Dataset) -> dict[str, Any]:
    about = {name: getattr(data, name) for name in ("class_names", "digest", "name", "notes")}
    about |= {name: getattr(data, name) for name in ("given_rows", "given_count", "held_out")}
    about["preparation"] = preparation.to_json(data.preparation)
    about["parts"] = {name: part[1:] for name, part in data.parts.items()}
    pixels = {name: torch.tensor(part.x) for name, part in data.parts.items()}
    return {"about": as_json(about).decode(), "pixels": pixels}


def _unpack(stored: dict[str, Any]) -> Dataset:
    about, data = json.loads(stored["about"]), Dataset.__new__(Dataset)
    for name, (y, clients) in about["parts"].items():
        about["parts"][name] = Samples(
            stored["pixels"][name].numpy(), np.array(y), clients and np.array(clients)
        )
    about |= {
        "class_names": tuple(about["class_names"]),
        "given_rows": np.array(about["given_rows"]),
    }
    data.__setstate__(
        about | {"preparation": preparation.from_json(about["preparation"]), "groups": None}
    )
    data.tell()
    return data
