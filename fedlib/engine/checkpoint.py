"""A run between two rounds, on disk: an NPZ archive of plain arrays, with a JSON header."""

import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlib.engine.rounds import Simulation
from fedlib.files import atomic_write, check_format

FORMAT = 1


def save(path: Path, simulation: Simulation, history: list[dict[str, Any]]) -> None:
    server = simulation.server
    tensors = {"weights": server.weights, "buffers": server.buffers}
    tensors |= {f"counter/{index}": tensor for index, tensor in enumerate(server.counters)}
    for owner, state in [("server", server.state), *simulation.states.items()]:
        tensors |= {f"state/{owner}/{name}": torch.as_tensor(t) for name, t in state.items()}
    header = {"format": FORMAT, "history": history}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("header.json", json.dumps(header))
        for name, tensor in tensors.items():  # one at a time: a GPU's state may not fit the host
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, tensor.numpy(force=True), allow_pickle=False)
    for draft in path.parent.glob(f".{path.name}.*.tmp"):  # left by a writer that was killed
        draft.unlink(missing_ok=True)


def restore(path: Path, simulation: Simulation) -> list[dict[str, Any]]:
    """Put the simulation where the checkpoint left it, and return the history so far."""
    if not path.exists():
        return []
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header.json"])
            names = [name for name in archive if name != "header.json"]
            readable = header["format"] <= FORMAT
            tensors = {
                name: torch.from_numpy(archive[name]).to(simulation.device)
                for name in (names if readable else [])
            }
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, NotImplementedError) as error:
        warnings.warn(f"{path} is damaged ({error}); training from the start", stacklevel=2)
        return []
    check_format(path, header["format"], FORMAT)
    server = simulation.server
    server.round = len(header["history"])
    server.weights, server.buffers = tensors["weights"], tensors["buffers"]
    server.counters = [tensors[f"counter/{index}"] for index in range(len(server.counters))]
    for key, tensor in tensors.items():
        if key.startswith("state/"):
            _, owner, name = key.split("/", 2)
            is_server = owner == "server"
            state = server.state if is_server else simulation.states.setdefault(int(owner), {})
            state[name] = tensor
    return header["history"]
