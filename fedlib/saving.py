"""A finished run as a folder: model.pt, history.csv, history.png and run.json."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from fedlib import algorithms, plots
from fedlib.algorithms.harmofl import SetAmplitude
from fedlib.engine.feed import Standardise
from fedlib.engine.training import Run, key_of
from fedlib.errors import InputError
from fedlib.files import atomic_write, check_format, write_json
from fedlib.models import Network
from fedlib.selection.catalogue import settings

FORMAT = 1
PREPARATIONS = {"amplitude": SetAmplitude, "standardise": Standardise}


def check_free(folder: Path, key: str) -> None:
    """Refuse a folder in which saving would overwrite something other than this very run."""
    about = folder / "run.json"
    ours = about.exists() and json.loads(about.read_bytes()).get("key") == key
    names = ("run.json", "model.pt", "history.csv", "history.png")
    if not ours and any((folder / name).exists() for name in names):
        raise InputError(f"{folder} already holds another run; choose a new folder")


def save(run: Run, folder: str | os.PathLike) -> None:
    folder, data = Path(folder), run.federation.dataset
    key = key_of(run.federation, run.algorithm, run.recipe, run.seed)
    check_free(folder, key)
    layers = list(run.model.children())
    about = {
        "format": FORMAT,
        "key": key,
        "federation": str(run.federation),
        "algorithm": algorithms.label(run.algorithm),
        "recipe": settings(run.recipe),
        "seed": run.seed,
        "class_names": data.class_names,
        "shape": data.shape,
        "preparations": [n for n, kind in PREPARATIONS.items() if kind in map(type, layers)],
    }
    write_json(folder / "run.json", about)
    with atomic_write(folder / "model.pt") as file:
        torch.save(run.model.state_dict(), file)
    with atomic_write(folder / "history.csv") as file:
        run.history.to_csv(file, index=False)
    with atomic_write(folder / "history.png") as file:
        plots.curves(run).savefig(file, format="png", dpi=150)


def load_model(folder: str | os.PathLike, network: nn.Module | None = None) -> nn.Module:
    """A saved run's model. One of your own needs a `network` to load the weights into."""
    about = json.loads(Path(folder, "run.json").read_bytes())
    check_format(Path(folder, "run.json"), about["format"], FORMAT)
    state = torch.load(Path(folder, "model.pt"), weights_only=True)
    if network is None:
        spec = Network.parse(about["recipe"]["model"])
        network = spec.build(len(about["class_names"]), tuple(about["shape"]))
    before = []
    for index, name in enumerate(about["preparations"]):
        own = {key.split(".")[1]: t for key, t in state.items() if key.startswith(f"{index}.")}
        before.append(PREPARATIONS[name](**own))
    model = nn.Sequential(*before, network) if before else network
    model.load_state_dict(state)
    return model.eval()
