"""Which federations the shipped catalogue holds, and how entries are made from recorded runs."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from fedlib import algorithms, partition
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.data.sources import Subset
from fedlib.errors import InputError, check_choice
from fedlib.experiments.jobs import AnyJob, FingerprintJob, Job
from fedlib.experiments.sweeps import sweep
from fedlib.files import cache_folder
from fedlib.identity import digest
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue, Entry, settings

CANDIDATES = ("fedavg", "feddyn", "fedrs", "scaffold", "fedlc", "fedavgm")
SPLITS = (
    "iid",
    *("dirichlet:0.1,2", "dirichlet:0.3,2", "dirichlet:1,2", "client-dirichlet:0.5"),
    *("labels:2", "labels:3", "labels:5"),
    *("quantity:0.5,1", "quantity:2,1"),
    *("noise:0.1", "noise:0.5"),
)
CLIENTS = (5, 10, 20, 50)
MOMENTUM = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 1e-5}
Case = tuple[Federation, Recipe]

# A model and its image size, then samples and rounds at full and at partial participation.
SIZES: dict[str, list[tuple[str, int | None, tuple[int, int], tuple[int, int]]]] = {
    "study": [
        ("cnn:width=16", 16, (1500, 30), (3000, 50)),
        ("mlp:width=64", 8, (2500, 60), (5000, 60)),
    ],
    "paper": [
        ("cnn", None, (5000, 60), (5000, 60)),
        ("small-cnn", None, (5000, 60), (5000, 60)),
    ],
}


def design(scale: str = "study") -> list[Case]:
    """2 data sets × 12 splits × 2 momenta × 2 participations, with the rest varied across them."""
    check_choice("scale", scale, SIZES)
    cases = []
    crossing = itertools.product(("cifar10", "cifar100"), SPLITS, ({}, MOMENTUM), (1.0, 0.2))
    for seed, (source, split, optimiser, participation) in enumerate(crossing):
        rng = np.random.default_rng(seed)
        # Shifted from split to split, so that every count of clients meets every recipe.
        clients = CLIENTS[(seed + seed // 4 + seed // 48) % 4]
        model, side, *work = SIZES[scale][rng.integers(2)]
        size, rounds = work[participation < 1]
        classes = 10
        if rng.random() < 0.25 and clients > 5:
            classes = 6 if source == "cifar10" else 20
        epochs = int(rng.choice([5, 2, 8], p=[0.7, 0.2, 0.1]))
        rate = optimiser.get("learning_rate", 0.05) * rng.choice([1, 0.4, 2], p=[0.6, 0.15, 0.25])
        settings: Any = optimiser | {"learning_rate": round(float(rate), 4)}
        data = Subset(source, classes, size, test_size=1000, image_size=side, seed=seed)
        recipe = Recipe(model, rounds, epochs, participation=participation, **settings)
        cases.append((Federation(data, partition.parse(split), clients, seed), recipe))
    return cases


def jobs(
    cases: Iterable[Case], candidates: Sequence[FedAvg | str] = CANDIDATES, seed: int = 0
) -> list[AnyJob]:
    """For each case, its fingerprint and then a run of each candidate."""
    listed: list[AnyJob] = []
    for federation, recipe in cases:
        listed.append(FingerprintJob(federation, recipe, seed=seed, holdout=500))
        listed += [Job(federation, algorithms.resolve(c), recipe, seed) for c in candidates]
    return listed


def from_sweep(listed: Sequence[AnyJob], table: pd.DataFrame) -> Catalogue:
    """The entries that a sweep of `jobs(…)` has recorded."""
    entries: list[Entry] = []
    for job, row in zip(listed, table.itertuples(), strict=True):
        if row.status != "done" and (row.status != "diverged" or isinstance(job, FingerprintJob)):
            raise InputError(f"{job.federation} cannot be catalogued: {row.error}")
        if isinstance(job, FingerprintJob):
            about = (row.data, row.partition, settings(job.recipe), row.fingerprint)
            entries.append(Entry(digest(row.record["specification"]), *about, {}, row.hardware))
        else:
            curve = row.record["history"]["accuracy"] if row.status == "done" else None
            entries[-1].curves[algorithms.label(job.algorithm)] = curve
    return Catalogue(entries)


def build(
    cases: Iterable[Case], candidates: Sequence[FedAvg | str] = CANDIDATES, **options: Any
) -> Catalogue:
    """A catalogue of these federations and recipes. The `options` go to `sweep`."""
    listed = jobs(cases, candidates)
    return from_sweep(listed, sweep(listed, **options))


def add_to_catalogue(
    path: str | os.PathLike,
    federation: Federation,
    recipe: Recipe | None = None,
    extra: Sequence[FedAvg | str] = (),
    **options: Any,
) -> Catalogue:
    """Train the usual candidates and any `extra` ones, and add the entry to a file of your own."""
    path = Path(path)

    def existing() -> Catalogue:
        return Catalogue.load(path) if path.exists() else Catalogue()

    existing()  # a damaged file should be known before the training, not after
    options = {"results": cache_folder() / "results"} | options
    added = build([(federation, recipe or Recipe())], [*CANDIDATES, *extra], **options)
    with FileLock(path.with_name(f".{path.name}.lock")):
        whole = existing() + added
        whole.save(path)
    return whole
