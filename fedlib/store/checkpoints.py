"""A run between two rounds, on disk: an NPZ archive of plain arrays, with a JSON header."""

import json
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlib.store.files import atomic_write, check_format, clear_drafts

FORMAT = 2  # format 1 held a convolution's weights as they lay in memory


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    history: list[dict[str, Any]]
    format: int = FORMAT


def save(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        header = {"format": FORMAT, "history": checkpoint.history}
        archive.writestr("header.json", json.dumps(header))
        # One at a time: a GPU's state may not fit the host.
        for name, tensor in checkpoint.tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, tensor.numpy(force=True), allow_pickle=False)
    clear_drafts(path)


def load(path: Path, device: torch.device) -> Checkpoint | None:
    """None, with a warning, if it is damaged."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header.json"])
            names = [n for n in archive if n != "header.json" and header["format"] <= FORMAT]
            tensors = {name: torch.from_numpy(archive[name]).to(device) for name in names}
            history = header["history"] if names else []
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, NotImplementedError) as error:
        warnings.warn(f"{path} is damaged ({error}); training without it", stacklevel=2)
        return None
    check_format(path, header["format"], FORMAT)
    return Checkpoint(tensors, history, header["format"])
