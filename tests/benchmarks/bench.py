"""The benchmark behind docs/performance.md. It reads CIFAR-10, and wants a quiet machine."""

import copy
import dataclasses
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import psutil
import torch
import typer
from torch import nn

import fedlib as fl
from fedlib.engine import hardware
from fedlib.partition import IID, ById, Dirichlet
from fedlib.selection.fingerprints import subsets

from simulators import OURS, PEERS, as_usually_written

DEVICE = hardware.pick_device()
GPU = DEVICE.type == "cuda"
SIZE = 50_000 if GPU else 5_000
ONE_EPOCH = fl.Recipe(rounds=4, local_epochs=1)


def cifar(size=SIZE, split=None, clients=10, test_size=500):
    data = fl.load("cifar10", size=size, test_size=test_size)
    return fl.Federation(data, split or Dirichlet(0.5), clients)


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def round_seconds(*arguments):
    return np.median(fl.train(*arguments).seconds[1:])


def side_by_side(federation, names, model=None, batch=50, augment=False, rounds=4):
    data, owners = federation.dataset, torch.empty(federation.sizes.sum(), dtype=torch.long)
    for client, rows in enumerate(federation.indices):
        owners[rows] = client
    torch.manual_seed(0)
    model = model or fl.models.cnn(data.classes, data.shape)
    work = types.SimpleNamespace(arrays=data.tensors, owners=owners, model=model, batch=batch)
    vars(work).update(augment=augment, rounds=rounds, device=DEVICE.type)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(work, path := Path(folder, "workload"))
        for name in names:
            command = [sys.executable, Path(__file__).with_name("simulators.py"), path, name]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results[name] = json.loads(output.splitlines()[-1])
    table = pd.DataFrame(results).T
    return table.assign(**{"times fedlib's": table["round (s)"] / table["round (s)"]["fedlib"]})


def peers():
    """A FedAvg round of the CNN on every simulator."""
    absent = {"BlazeFL"} if importlib.util.find_spec("blazefl") is None else set()
    absent |= {"JAX"} if GPU else {"JAX", "fedlib, compiled"}
    print("Left out:", ", ".join(sorted(absent)))
    names = [name for name in (*OURS, *PEERS) if name not in absent]
    counts = (10, 100, 1000) if GPU else (10, 100)
    tables = {k: side_by_side(cifar(clients=k), names, rounds=6 if k == 10 else 3) for k in counts}
    return pd.concat(tables, names=["clients", "simulator"])


def untuned():
    """Work that the engine was not tuned on, against both plain loops."""
    own = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    usual = cifar(SIZE // 2)
    data = usual.dataset
    x, x_test = (images[:, 2:30, 2:30, 1] for images in (data.x_train, data.x_test))
    grey = fl.Federation(fl.Dataset(x, data.y_train, x_test, data.y_test), Dirichlet(0.5))
    owners = np.random.default_rng(0).choice(10, len(x), p=[0.73] + [0.03] * 9)
    cases = {
        "own model, BatchNorm and dropout": (usual, {"model": own}),
        "28×28 grey": (grey, {}),
        "batch 10": (usual, {"batch": 10}),
        "batch 256": (usual, {"batch": 256}),
        "one client has 73%": (fl.Federation(data, ById(owners)), {}),
        "augmentation": (usual, {"augment": True}),
        "digits": (fl.Federation("digits", Dirichlet(0.5)), {"rounds": 10}),
    }
    names = ["fedlib", "plain loop", "plain loop, no DataLoader"]
    return pd.concat({k: side_by_side(f, names, **options) for k, (f, options) in cases.items()})


def table_of(columns, sizes):
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    y = rng.integers(10, size=len(owners) + 200)
    x = rng.normal(size=(len(y), columns)) + rng.normal(size=(10, columns))[y] / 3
    return fl.Federation(fl.Dataset(x[200:], y[200:], x[:200], y[:200]), ById(owners))


def small():
    """An MLP on a table. The engine was tuned on the first five shapes, and not on the rest."""
    uneven = (np.random.default_rng(0).lognormal(3.5, 0.9, 300).astype(int) + 2).tolist()
    shapes = [(30, 64, [50] * 100, 10), (30, 64, [320] * 5, 32), (64, 200, [150] * 10, 50)]
    shapes += [(192, 64, [100] * 20, 50), (784, 200, [50] * 100, 10)]
    shapes += [
        (12, 32, uneven, 16),
        (100, 128, uneven[:40], 32),
        (25, 200, [243, 235, 98, 160], 50),
    ]
    names, tables = ["fedlib", "plain loop, no DataLoader", "JAX"], {}
    torch.manual_seed(0)
    for columns, width, sizes, batch in shapes:
        name = f"{columns} columns, width {width}, {len(sizes)} clients, batch {batch}"
        model = fl.models.mlp(10, (columns,), width)
        tables[name] = side_by_side(table_of(columns, sizes), names, model, batch, rounds=16)
    own = nn.Sequential(
        nn.Linear(40, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )
    even = [2 * (size // 2) for size in uneven[:40]]  # the plain loop cannot take a batch of one
    tables["BatchNorm and dropout"] = side_by_side(
        table_of(40, even), names[:2], own, 16, rounds=16
    )
    table = pd.concat(tables)
    return table.assign(**{"round (s)": 1000 * table["round (s)"]}).rename(
        columns={"round (s)": "round (ms)"}
    )


class OwnNetwork(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


class OwnLoss(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)


def own_code():
    """A round with a user's own model or loss, as written and vouched for, in milliseconds."""
    torch.manual_seed(0)
    unequal = (np.random.default_rng(0).lognormal(3.7, 0.6, 100).astype(int) + 2).tolist()
    mlp, rows = fl.models.mlp(10, (30,), 64), {}
    for name, federation, model, batch, rounds in [
        ("CNN, 10 clients", cifar(), fl.models.cnn(10), 50, 4),
        ("MLP, 100 equal clients", table_of(30, [50] * 100), mlp, 10, 12),
        ("MLP, 100 unequal clients", table_of(30, unequal), mlp, 10, 12),
    ]:
        ways = {"built in": ("fedavg", model, None)}
        for replay in (None, True):
            ways[f"own model, replay={replay}"] = ("fedavg", OwnNetwork(model), replay)
            ways[f"own loss, replay={replay}"] = (OwnLoss(), model, replay)
        runs = {
            way: fl.train(federation, algorithm, fl.Recipe(own, rounds, 1, batch), replay=replay)
            for way, (algorithm, own, replay) in ways.items()
        }
        rows[name] = {way: 1000 * np.median(run.seconds[1:]) for way, run in runs.items()}
    return pd.DataFrame(rows)


def stacked():
    """The stacked back end against lanes: the gap between their losses, and their rounds."""
    rows = {}
    for model, clients in [("mlp", 100), ("small-cnn", 100), ("cnn", 100), ("cnn", 1000)][
        : 4 if GPU else 1
    ]:
        federation, recipe = (
            cifar(split=IID(), clients=clients),
            fl.Recipe(model, 8, 1, precision="float32"),
        )
        exact = [
            fl.train(federation, "fedprox", dataclasses.replace(recipe, rounds=2), stacked=s)
            for s in (True, False)
        ]
        row = rows[model, clients] = {
            "gap in loss": abs(exact[0].history - exact[1].history)["loss"].max()
        }
        for name, choice in (("stacked (s)", True), ("lanes (s)", False)):
            row[name] = fl.train(
                federation, "fedavg", fl.Recipe(model, 8, 1), stacked=choice
            ).seconds.min()
    return pd.DataFrame(rows).T


def whole_calls():
    """Each a second time in one process, start-up and scoring included."""
    digits = fl.Federation("digits", fl.partition.Labels(2))
    small_images = fl.Federation(
        fl.Subset("cifar10", size=2500, test_size=1000, image_size=8), Dirichlet(0.3), 20
    )
    recipe, seconds = fl.Recipe("mlp:width=64"), {}
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FEDLIB_CACHE"] = folder  # or the second would be served from records
            entry = (Path(folder, "mine.json"), small_images, recipe)
            seconds["recommend, digits, MLP"] = timed(fl.recommend, digits, fl.Recipe("mlp"))
            seconds["a catalogue entry, MLP"] = timed(fl.add_to_catalogue, *entry, results=folder)
            few = fl.Federation(fl.Subset("cifar10", size=500), IID())
            seconds["train, size=500, 5 rounds"] = timed(
                fl.train, few, "fedavg", fl.Recipe(rounds=5, local_epochs=1)
            )
    return pd.Series(seconds, name="seconds").to_frame()


def tables():
    """Loading a million rows of 20 columns, as a clean file and as a continental spreadsheet's."""
    rng, seconds = np.random.default_rng(0), {}
    rows = pd.DataFrame(rng.normal(size=(10**6, 16)).round(3)).add_prefix("x")
    rows = rows.assign(
        **{name: rng.choice(list("pqrs"), 10**6) for name in ("a", "b", "client", "label")}
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, dialect in {"clean": {}, "decimal commas": {"sep": ";", "decimal": ","}}.items():
            rows.to_csv(path := Path(folder, "rows.csv"), index=False, **dialect)
            seconds[name] = timed(fl.load, path)
    return pd.Series(seconds, name="seconds").to_frame()


def cudnn():
    """The sparse ResNet-34 under each setting of cuDNN's two flags. Only a GPU has them."""
    rows, usual = {}, dict(hardware.CUDNN)
    for flags in itertools.product((True, False), repeat=2) if GPU else ():
        hardware.CUDNN.update(zip(usual, flags, strict=True))
        rows[str(hardware.CUDNN)] = resnet()["images a second"]
    hardware.CUDNN.update(usual)
    return pd.DataFrame(rows).T


def algorithms():
    """Each algorithm's round against FedAvg's, from two interleaved passes."""
    federation, names = cifar(), list(fl.algorithms.BY_NAME)
    recipe = dataclasses.replace(ONE_EPOCH, rounds=3)
    passes = [[round_seconds(federation, name, recipe) for name in names] for _ in range(2)]
    seconds = pd.Series(np.min(passes, axis=0), names)
    return pd.DataFrame({"round (s)": seconds, "times FedAvg's": seconds / seconds["fedavg"]})


def fingerprint():
    """Scoring the subsets of 10 clients on 1,000 images, against averaging state dicts."""
    federation, most = cifar(test_size=1000), 100 if GPU else 10
    recipe = dataclasses.replace(ONE_EPOCH, rounds=1)
    model = as_usually_written(fl.models.cnn(10)).to(DEVICE).eval()
    states = [copy.deepcopy(model).state_dict() for _ in range(10)]
    x, y = (tensor.to(DEVICE) for tensor in federation.dataset.tensors[2:])
    x, sizes = x.permute(0, 3, 1, 2).contiguous() / 255, federation.sizes

    @torch.no_grad()
    def loop():
        for subset in (s for size in range(1, 11) for s in subsets(10, size, most, 0)):
            total = sizes[list(subset)].sum()
            mean = {k: sum(states[i][k] * (sizes[i] / total) for i in subset) for k in states[0]}
            model.load_state_dict(mean)
            answers = torch.cat([model(b).argmax(1) for b in x.split(1000 if GPU else 100)])
            (answers == y).sum().item()

    seconds = pd.Series({"state-dict loop": timed(loop)})
    for precision in ("auto", "float32"):
        settings = dataclasses.replace(recipe, precision=precision)
        training = fl.train(federation, "fedavg", settings).seconds[0]
        seconds[f"fedlib, {precision}"] = (
            timed(fl.fingerprint, federation, settings, 1, most) - training
        )
    return pd.DataFrame({"seconds": seconds, "speed-up": seconds.iloc[0] / seconds})


def resnet():
    """ResNet-34 at 84×84 with batch 64. The pixels are random: only the time matters."""
    count = 20_480 if GPU else 256
    x = np.random.default_rng(0).integers(256, size=(count, 84, 84, 3), dtype=np.uint8)
    y = np.arange(count) % 100
    federation = fl.Federation(fl.Dataset(x, y, x[:2], y[:2]), IID(), 10 if GPU else 2)
    recipes = {m: fl.Recipe(m, 3 if GPU else 2, 1, 64) for m in ("resnet34", "resnet34:kernel=7")}
    speeds = {m: count / round_seconds(federation, "fedavg", r) for m, r in recipes.items()}
    return pd.Series(speeds, name="images a second").to_frame()


def sweeps():
    """Small runs at 20% participation against one large run, start-up and scoring included."""
    small, large = cifar(SIZE // 10 if GPU else 2000, IID(), 20), cifar(split=IID())
    recipe = fl.Recipe(rounds=60 if GPU else 3, participation=0.2)
    jobs = [(small, "fedavg", recipe, seed) for seed in range(6)]
    images = len(jobs) * recipe.rounds * recipe.local_epochs * 0.2 * small.sizes.sum()
    with tempfile.TemporaryDirectory() as folder:
        speeds = pd.Series({"sweep": images / timed(fl.sweep, jobs, folder)})
    speeds["one large run"] = SIZE / round_seconds(large, "fedavg", ONE_EPOCH)
    return pd.DataFrame({"images a second": speeds, "share": speeds / speeds.iloc[1]})


def scaling():
    """Ten times the data, and a hundred times the clients."""
    recipe, cases = fl.Recipe(rounds=2, local_epochs=1), [(5_000, 10), (50_000, 10), (50_000, 1000)]
    seconds = {(n, k): round_seconds(cifar(n, IID(), k), "fedavg", recipe) for n, k in cases}
    return pd.Series(seconds, name="round (s)").rename_axis(["images", "clients"]).to_frame()


def growth(clients, name):
    """MiB that a process gains over three rounds of 100 clients with five images each."""
    federation, process, peaks = cifar(5 * clients, IID(), clients), psutil.Process(), []

    class Watched(fl.algorithms.BY_NAME[name]):
        replayable = True

        def aggregate(self, *arguments):
            peaks.append(torch.cuda.memory_allocated() if GPU else process.memory_info().rss)
            return super().aggregate(*arguments)

    before = 0 if GPU else process.memory_info().rss
    fl.train(
        federation, Watched(), fl.Recipe(rounds=3, local_epochs=1, participation=100 / clients)
    )
    return (max(peaks) - before) / 2**20


def memory():
    """Each case has a new process, since an old one would reuse what it had freed."""
    cases = [(100, "fedavg"), (10_000, "fedavg"), (10_000, "scaffold")]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        grown = {case: processes.submit(growth, *case).result() for case in cases}
    return pd.Series(grown, name="MiB").rename_axis(["clients", "algorithm"]).to_frame()


def commands():
    """Whole commands, from the shell."""
    digits, seconds = "digits --split labels:2", {}
    with tempfile.TemporaryDirectory() as folder:
        for line in ("--help", f"train {digits} --rounds 10", f"recommend {digits}"):
            command = [sys.executable, "-m", "fedlib", *line.split()]
            seconds[line] = timed(
                subprocess.run, command, cwd=folder, capture_output=True, check=True
            )
    return pd.Series(seconds, name="seconds").to_frame()


def precision():
    """Scores of the default path and of float32, paired over five seeds."""
    federation = cifar(test_size=2000)
    settings = {"rounds": 10, "local_epochs": 1, "learning_rate": 0.03, "momentum": 0.9}
    recipes = {p: fl.Recipe(precision=p, **settings) for p in ("auto", "float32")}
    runs = {
        p: [fl.train(federation, "fedavg", r, s).score for s in range(5)]
        for p, r in recipes.items()
    }
    scores = 100 * pd.DataFrame(runs)
    return scores.assign(difference=scores["auto"] - scores["float32"]).agg(["mean", "std"]).T


PARTS = (
    peers,
    untuned,
    small,
    own_code,
    stacked,
    whole_calls,
    tables,
    cudnn,
    algorithms,
    fingerprint,
    resnet,
    sweeps,
    scaling,
    memory,
    commands,
    precision,
)


def main(names: Annotated[list[str] | None, typer.Argument(help="By default all parts.")] = None):
    parts = {part.__name__: part for part in PARTS}
    print(f"{hardware.describe(DEVICE)}, {hardware.most_lanes(DEVICE)} lanes,", torch.__version__)
    for part in [parts[name] for name in names or parts]:
        print(f"\n{part.__name__}: {part.__doc__}", flush=True)
        print(part().to_string(float_format="{:.3g}".format), flush=True)


if __name__ == "__main__":
    typer.run(main)
