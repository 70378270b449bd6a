"""The units of work of a sweep."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.engine import hardware, training
from fedlib.engine.rounds import Resources, Simulation
from fedlib.errors import Diverged
from fedlib.experiments import records
from fedlib.recipe import Recipe
from fedlib.selection import fingerprints

SAVE_AFTER_SECONDS = 10.0
Record = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The arguments of `train`. `tags` become columns of the table, and are not in the record."""

    federation: Federation
    algorithm: FedAvg = FedAvg()
    recipe: Recipe = Recipe()
    seed: int = 0
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "algorithm", algorithms.resolve(self.algorithm))

    def specification(self) -> dict[str, Any]:
        return training.specification(self.federation, self.algorithm, self.recipe, self.seed)

    def work(self, simulation: Simulation, path: Path, result: Record, progress: bool) -> None:
        history = result["history"] = {}
        with simulation:
            result["parameters"] = len(simulation.server.weights)
            rounds, batches = self.recipe.rounds, simulation.test_batches()
            rows = training.run_rounds(
                simulation, rounds, batches, path, SAVE_AFTER_SECONDS, progress
            )
            for row in rows:
                for name, value in row.items():
                    history.setdefault(name, []).append(float(f"{value:.5g}"))
                history["round"][-1] = row["round"]


@dataclass(frozen=True)
class FingerprintJob:
    """The arguments of `fingerprint`."""

    federation: Federation
    recipe: Recipe = Recipe()
    rounds: int = 10
    max_subsets: int = 100
    seed: int = 0
    holdout: int = 1000
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def algorithm(self) -> FedAvg:
        return FedAvg()

    def specification(self) -> dict[str, Any]:
        settings = {name: int(getattr(self, name)) for name in ("rounds", "max_subsets", "holdout")}
        run = training.specification(self.federation, self.algorithm, self.recipe, self.seed)
        return run | {"fingerprint": settings | {"revision": fingerprints.REVISION}}

    def work(self, simulation: Simulation, path: Path, result: Record, progress: bool) -> None:
        settings = (self.rounds, self.max_subsets, self.holdout, path, SAVE_AFTER_SECONDS, progress)
        result["fingerprint"] = fingerprints.measure(simulation, *settings).to_json()


AnyJob = Job | FingerprintJob


def checkpoint_path(folder: Path, key: str, data_digest: str) -> Path:
    return folder / f"{key}-{data_digest[:8]}.checkpoint"


def perform(job: AnyJob, key: str, folder: Path, using: Resources, progress: bool) -> Record:
    """Do a job, resuming from its checkpoint in `folder`. Divergence is a result, not a failure."""
    # One core a client, so that no result depends on how many jobs or workers share a machine.
    using = dataclasses.replace(using, spread=False)
    simulation = Simulation(job.federation, job.algorithm, job.recipe, job.seed, using)
    data, start = job.federation.dataset, time.monotonic()
    result: Record = {"status": "done"}
    try:
        job.work(simulation, checkpoint_path(folder, key, data.digest), result, progress)
    except Diverged as error:
        result |= {"status": "diverged", "error": str(error)}
    return result | {
        "class_names": list(data.class_names),
        "label_counts": job.federation.label_counts.to_numpy().tolist(),
        "data_digest": data.digest,
        "seconds": round(time.monotonic() - start, 2),
        "hardware": hardware.describe(simulation.device),
        "lanes": simulation.pool.size,
        "precision": "bfloat16" if simulation.plan.mixed else "float32",
        **records.provenance(),
    }
