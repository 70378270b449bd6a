"""Making catalogue entries from recorded runs."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.data import sources
from fedlib.data.federation import Federation
from fedlib.errors import InputError
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue, Entry
from fedlib.selection.fingerprints import FingerprintJob, resolve_plainly
from fedlib.store.files import cache_folder, check_writable
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Job
from fedlib.sweeps.running import sweep

CANDIDATES = ("fedavg", "feddyn", "fedrs", "scaffold", "fedlc", "fedavgm")
Case = tuple[Federation, Recipe | None]


def usable(candidates: Iterable[FedAvg | str], recipe: Recipe) -> list[FedAvg]:
    resolved = map(algorithms.resolve, candidates)
    return [a for a in resolved if recipe.optimiser == "sgd" or not a.assumes_sgd]


def jobs(
    cases: Iterable[Case], candidates: Sequence[FedAvg | str] = CANDIDATES, seed: int = 0
) -> list[AnyJob]:
    """For each case, its fingerprint and then a run of each candidate."""
    listed: list[AnyJob] = []
    for federation, given in cases:
        recipe = resolve_plainly(federation, given)
        listed.append(FingerprintJob(federation, recipe, seed=seed, holdout=500, by_prior=True))
        listed += [Job(federation, c, recipe, seed) for c in usable(candidates, recipe)]
    return listed


def from_sweep(listed: Sequence[AnyJob], table: pd.DataFrame) -> Catalogue:
    """The entries that a sweep of `jobs(…)` has recorded."""
    entries: list[Entry] = []
    for job, row in zip(listed, table.itertuples(), strict=True):
        if row.status != "done" and (row.status != "diverged" or isinstance(job, FingerprintJob)):
            raise InputError(f"{job.federation} cannot be catalogued: {row.error}")
        if isinstance(job, FingerprintJob):
            entry = Entry(
                key=digest(row.record["specification"]),
                data=sources.name_of(job.federation.data),
                partition=str(job.federation.partition),
                recipe=job.recipe.settings(),
                fingerprint=row.fingerprint,
                curves={},
                hardware=row.hardware,
            )
            entries.append(entry)
        else:
            curve = row.record["history"][row.metric] if row.status == "done" else None
            entries[-1].curves[algorithms.label(job.algorithm)] = curve
    return Catalogue(entries)


def add(path: Path, listed: Sequence[AnyJob], **options: Any) -> Catalogue:
    """Sweep these `jobs(…)`, and add their entries to those that the file has."""

    def existing() -> Catalogue:
        return Catalogue.load(path) if path.exists() else Catalogue()

    existing()  # a damaged file should be known before the training, not after
    check_writable(path.parent)
    added = from_sweep(listed, sweep(listed, **options))
    with FileLock(path.with_name(f".{path.name}.lock")):
        whole = existing() + added
        whole.save(path)
    return whole


def add_to_catalogue(
    path: str | os.PathLike,
    federation: Federation,
    recipe: Recipe | None = None,
    extra: Sequence[FedAvg | str] = (),
    **options: Any,
) -> Catalogue:
    """Train the usual candidates and any `extra` ones, and add the entry to a file of your own.

    The `options` go to `sweep`.
    """
    listed = jobs([(federation, recipe)], [*CANDIDATES, *extra])
    return add(Path(path), listed, **{"results": cache_folder() / "results"} | options)
