"""The units of work of a sweep."""

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.engine import hardware, scoring
from fedlib.engine.simulation import Resources, Simulation
from fedlib.errors import Diverged, InputError, check_count
from fedlib.recipe import Recipe
from fedlib.runs import keys, loop
from fedlib.store import records
from fedlib.store.identity import describe

SAVE_AFTER_SECONDS = 10.0
Record = dict[str, Any]


class AnyJob:
    """What a sweep asks of a job."""

    federation: Federation
    algorithm: FedAvg
    recipe: Recipe
    seed: int
    tags: Mapping[str, Any]
    # A subclass's code is part of its records' key, unless it vouches for `specification` alone.
    pinned: ClassVar[bool] = False

    def resolved_recipe(self) -> Recipe:
        return self.federation.resolve(self.recipe)

    def specification(self) -> keys.Specification:
        recipe = self.resolved_recipe()
        return keys.specification(self.federation, self.algorithm, recipe, self.seed)

    def simulation(self, resources: Resources) -> Simulation:
        return Simulation(self.federation, self.algorithm, self.recipe, self.seed, resources)

    def work(self, simulation: Simulation, path: Path, result: Record, progress: bool) -> None:
        """Fill the `result`, keeping a checkpoint at the `path`."""
        raise NotImplementedError

    def columns(self, record: Record) -> dict[str, Any]:
        """What the sweep's table shows of a finished job's record."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Its own fields."""
        common = ("federation", "algorithm", "recipe", "seed", "tags")
        return {name: value for name, value in vars(self).items() if name not in common}

    def whole_specification(self) -> keys.Specification:
        if self.pinned or type(self).__module__.startswith("fedlib."):
            return self.specification()
        return self.specification() | {"job": describe([type(self), self.settings()])}

    def checkpoint_key(self, key: str) -> str:
        return f"{key}-{self.federation.source.digest[:8]}"

    def on(self, federation: Federation) -> Any:
        return dataclasses.replace(self, federation=federation)  # type: ignore[type-var]


@dataclass(frozen=True)
class Job(AnyJob):
    """The arguments of `train`. `tags` become columns of the table, and are not in the record.

    `by_client` records each client's own scores. `stop` ends the run after that round.
    """

    federation: Federation
    algorithm: FedAvg = None  # type: ignore[assignment]
    recipe: Recipe = Recipe()
    seed: int = 0
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)
    by_client: bool = field(default=False, kw_only=True)
    stop: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        try:
            algorithm = self.algorithm or algorithms.default_for(self.federation, self.recipe)
        except InputError:  # the sweep meets it again, and reports it in this job's row
            algorithm = FedAvg()
        object.__setattr__(self, "algorithm", algorithms.resolve(algorithm))
        if self.stop is not None:
            check_count("stop", self.stop)

    @property
    def last_round(self) -> int:
        return int(min(self.stop or math.inf, self.recipe.rounds))

    def specification(self) -> keys.Specification:
        whole = keys.specification(
            self.federation, self.algorithm, self.recipe, self.seed, self.by_client
        )
        return whole | ({"stop": self.last_round} if self.last_round < self.recipe.rounds else {})

    def checkpoint_key(self, key: str) -> str:
        if type(self) is not Job:
            return super().checkpoint_key(key)
        return next(keys.run_keys(self.federation, self.algorithm, self.recipe, self.seed))

    def work(self, simulation: Simulation, path: Path, result: Record, progress: bool) -> None:
        with simulation:
            server, last = simulation.server, self.last_round
            personal = simulation.personal.count if simulation.personal else 0
            result["parameters"] = len(server.weights)
            result["shared_values"] = len(server.weights) + len(server.buffers) - personal
            loop.resume(simulation, path, last)
            try:
                keep = simulation.resources.keep_checkpoint or last < self.recipe.rounds
                loop.run_rounds(simulation, last, path, SAVE_AFTER_SECONDS, progress, keep=keep)
            finally:
                result["history"] = short(loop.as_columns(simulation.state.history))
            if self.by_client or simulation.personal:
                table = scoring.by_client(simulation, *scoring.predictions_of_clients(simulation))
                result["clients"] = short(table.reset_index().to_dict("list"))

    def columns(self, record: Record) -> dict[str, Any]:
        metric = record["specification"]["recipe"].get("metric", "accuracy")
        curve = record.get("history", {}).get(metric, [])
        best = max((value for value in curve if value is not None), default=math.nan)
        kept = curve[-1:] if self.recipe.is_folded else curve  # its best round
        return {"metric": metric, "score": metrics.score(kept), "best": best}


def short(columns: dict[str, list]) -> dict[str, list]:
    def rounded(value: Any) -> Any:
        if not isinstance(value, float):
            return value
        if math.isinf(value):  # JSON has no such number
            return str(value)
        return None if math.isnan(value) else float(f"{value:.5g}")

    return {name: list(map(rounded, column)) for name, column in columns.items()}


def perform(
    job: AnyJob, key: str, folder: Path, using: Resources, progress: bool
) -> tuple[Record, Path | None]:
    """Do a job, resuming from its checkpoint in `folder`. Divergence is a result, not a failure.

    With the result comes the checkpoint to delete once that is safe.
    """
    # One core a client, so that no result depends on how many jobs or workers share a machine.
    using = dataclasses.replace(using, spread=False)
    simulation = job.simulation(using)
    data, start = job.federation.source, time.monotonic()
    path = folder / f"{job.checkpoint_key(key)}.checkpoint"
    result: Record = {"status": "done"}
    try:
        job.work(simulation, path, result, progress)
    except Diverged as error:
        result |= {"status": "diverged", "error": str(error)}
    result |= {
        "class_names": list(data.class_names),
        "label_counts": job.federation.label_counts.to_numpy().tolist(),
        "data_digest": data.digest,
        "seconds": round(time.monotonic() - start, 2),
        "hardware": hardware.describe(simulation.device),
        **records.provenance(),
    }
    if simulation.has_started:
        result["precision"] = "bfloat16" if simulation.plan.mixed else "float32"
        if using.replay and simulation.plan.own_code:
            result["vouched"] = True
    unfinished = isinstance(job, Job) and job.last_round < job.recipe.rounds
    return result, None if using.keep_checkpoint or unfinished else path
