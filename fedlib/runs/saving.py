"""A finished run as a folder: model.pt, history.csv, history.png, clients.csv and run.json."""

import copy
import hashlib
import io
import json
import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedlib import algorithms
from fedlib.algorithms.harmofl import SetAmplitude
from fedlib.data import preparation
from fedlib.data.preparation import Images, Numbers, Standardise
from fedlib.display import as_csv
from fedlib.engine import hardware, networks
from fedlib.engine.randomness import Generators
from fedlib.errors import InputError
from fedlib.models import BY_NAME, Network
from fedlib.runs import keys
from fedlib.runs.model import Model
from fedlib.runs.training import Run
from fedlib.store.files import as_json, atomic_write, check_format

FORMAT = 3
STEPS = {"amplitude": SetAmplitude, "standardise": Standardise}
FILES = ("run.json", "model.pt", "history.csv", "history.png", "clients.csv", "extras.pt")


def read_about(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        about = json.loads(path.read_bytes())
        newer = about["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged, so {folder} is no saved run") from error
    check_format(path, newer, FORMAT)
    return about


def check_free(folder: Path, work: tuple) -> None:
    """Refuse a folder in which saving would overwrite anything but this run, or its beginning."""
    key = read_about(folder).get("key") if (folder / "run.json").exists() else None
    if any((folder / name).exists() for name in FILES) and key not in list(keys.run_keys(*work)):
        raise InputError(f"{folder} already holds another run; choose a new folder")


def is_finished(folder: Path, work: tuple) -> bool:
    """Whether the folder holds this very run, with the same names for its classes and columns."""
    about, data = read_about(folder) if (folder / "run.json").exists() else {}, work[0].dataset
    names = json.loads(
        as_json(
            [next(keys.run_keys(*work)), data.class_names, preparation.to_json(data.preparation)]
        )
    )
    return [
        about.get("key"),
        about.get("class_names"),
        about.get("inputs", names[2]),
    ] == names and is_whole(folder, about)


def is_whole(folder: Path, about: dict[str, Any]) -> bool:
    digests = about.get("digests", {"model.pt": None}).items()
    return all(
        (folder / n).exists() and d in (None, _digest((folder / n).read_bytes()))
        for n, d in digests
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _signature(model: Model, shape: tuple[int, ...]) -> list[float]:
    """Its logits on a made-up input, which tell it from another network of the same shapes."""
    x = torch.tensor(
        np.random.default_rng(0).random((2, *shape)), dtype=torch.float32, device="cpu"
    ).round()
    model = model.of(next(iter(model.personal), None))
    with (
        hardware.engine_settings(),
        torch.no_grad(),
        Generators(),
    ):
        return model(x.long() if model.integers else x).nan_to_num()[:, :16].flatten().tolist()


def save(run: Run, folder: str | os.PathLike) -> None:
    """Write all of the run, or none of it."""
    from fedlib.runs import figures  # only saving needs matplotlib

    folder, data, model = Path(folder), run.federation.dataset, run.model
    work = (run.federation, run.algorithm, run.recipe, run.seed)
    check_free(folder, work)
    state, recipe = model.state_dict(), run.recipe
    unlisted = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    files = {name: io.BytesIO() for name in FILES[1:5]}
    torch.save(state, files["model.pt"])
    if unlisted or model.personal:
        torch.save(
            {"buffers": unlisted, "personal": model.personal},
            files.setdefault("extras.pt", io.BytesIO()),
        )
    run.history.to_csv(files["history.csv"], index=False)
    files["clients.csv"].write(as_csv(run.clients.reset_index()).encode())
    figures.history(run).savefig(files["history.png"], format="png", dpi=150)
    about = {
        "format": FORMAT,
        "key": next(keys.run_keys(*work)),
        "federation": str(run.federation),
        "algorithm": algorithms.label(run.algorithm),
        "recipe": recipe.settings(),
        "built_in": isinstance(recipe.network, Network),
        "seed": run.seed,
        "class_names": data.class_names,
        "shape": data.shape,
        "inputs": preparation.to_json(model.preparation),
        "integers": model.integers,
        "prior": model.prior,
        "has_shared": model.has_shared,
        "preparations": [n for n, kind in STEPS.items() if kind in map(type, model)],
        "own_transform": len(model) > 1 and type(model[0]) not in STEPS.values(),
        "signature": _signature(model, data.shape),
        "digests": {n: _digest(f.getvalue()) for n, f in files.items() if n.endswith(".pt")},
    }
    # No draft takes its name until all are written. run.json is first, and vouches for the rest.
    with ExitStack() as drafts:
        for name, content in (files | {"run.json": io.BytesIO(as_json(about))}).items():
            (draft := drafts.enter_context(atomic_write(folder / name))).write(content.getvalue())
            draft.flush()


def load_model(
    folder: str | os.PathLike,
    network: nn.Module | Callable[..., nn.Module] | None = None,
    transform: nn.Module | None = None,
) -> Model:
    """A saved run's model.

    One of your own needs its `network`, as the recipe had it, to load the weights into. If your
    algorithm has a `test_transform`, give a module of that kind as `transform`.
    """
    folder = Path(folder)
    about = read_about(folder)
    state = _read_weights(folder, about)
    if about.get("own_transform") and transform is None:
        raise InputError(f"{folder} was trained with your test_transform: give it as `transform`")
    steps = [] if transform is None else [copy.deepcopy(transform)]
    for step in about["preparations"]:
        prefix = f"{len(steps)}."
        own = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        steps.append(STEPS[step](**own))
    model = Model(*steps, _empty_network(folder, about, network)).cpu().eval()
    model.class_names = tuple(about["class_names"])
    model.integers = about.get("integers", False)
    model.has_shared = about.get("has_shared", False)
    model.prior = about.get("prior") and np.array(about["prior"])
    model.preparation = preparation.from_json(about["inputs"])
    try:
        model.load_state_dict(state)
        if "extras.pt" in about.get("digests", ()):
            _load_extras(model, folder / "extras.pt")
    except (RuntimeError, AttributeError) as error:
        name = about["recipe"]["model"]
        raise InputError(f"this network is not the {name} of {folder}: {error}") from error
    if expected := about.get("signature"):
        tolerance = 2e-3 * np.abs(expected).max() + 1e-5
        if not np.allclose(_signature(model, tuple(about["shape"])), expected, 0, tolerance):
            raise InputError(f"this network takes {folder}'s weights, but computes something else")
    return model


def _read_weights(folder: Path, about: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The state dict. A run of format 1 is migrated, with what is known `about` it."""
    if not is_whole(folder, about):
        raise InputError(
            f"{folder}'s weights are missing, or not those that were saved with its run.json"
        )
    try:
        state = torch.load(folder / "model.pt", weights_only=True, map_location="cpu")
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{folder / 'model.pt'} is damaged") from error
    if about["format"] > 1:
        return state
    shape = tuple(about["shape"])
    inputs = Images(shape, (shape[1], shape[2])) if len(shape) == 3 else Numbers(shape)
    about["inputs"] = preparation.to_json(inputs)
    return state if about["preparations"] else {f"0.{key}": t for key, t in state.items()}


def _empty_network(
    folder: Path, about: dict[str, Any], given: nn.Module | Callable[..., nn.Module] | None
) -> nn.Module:
    name, classes = about["recipe"]["model"], len(about["class_names"])
    if given is None and not about.get("built_in", name.partition(":")[0] in BY_NAME):
        raise InputError(f"{folder} was trained with your model {name}: give its `network`")
    with hardware.engine_settings(), Generators():
        if given is None:
            return Network.parse(name).build(classes, tuple(about["shape"]))
        return networks.own_model(given, classes)


def _load_extras(model: Model, path: Path) -> None:
    extras = torch.load(path, weights_only=True, map_location="cpu")
    model.personal = extras["personal"]
    for key, buffer in extras["buffers"].items():
        layer, _, name = key.rpartition(".")
        setattr(model.get_submodule(layer), name, buffer)
