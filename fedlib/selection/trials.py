"""Settings to try, and their recorded runs on validation data."""

import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms.base import FedAvg, variants_of
from fedlib.data.federation import Federation
from fedlib.engine import scoring
from fedlib.engine.simulation import Simulation
from fedlib.engine.validation import COLUMN, out_of_fold
from fedlib.errors import Diverged, InputError
from fedlib.recipe import Recipe, plain
from fedlib.runs import keys, loop
from fedlib.selection import validation
from fedlib.selection.evidence import Evidence, mark
from fedlib.selection.fingerprints import Fingerprint, FingerprintJob
from fedlib.store.files import cache_folder, check_writable
from fedlib.store.identity import describe
from fedlib.sweeps import jobs
from fedlib.sweeps.running import sweep

RATES = (1, 3, 0.3, 0.1)  # times the recipe's, the likeliest first
FINGERPRINT_ROUNDS = 10
Curve = list[float] | None  # a score a round, or None for a run that diverged


@dataclasses.dataclass(frozen=True)
class Trial:
    algorithm: FedAvg = dataclasses.field(compare=False)
    learning_rate: float
    model: str | None = None  # in place of the recipe's
    # Stands for the algorithm, since a user's may compare equal whatever its settings.
    name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"{self.algorithm.name}{describe(vars(self.algorithm))}")

    def scaled(self, factor: float) -> "Trial":
        rate = self.learning_rate if factor == 1 else float(f"{self.learning_rate * factor:.3g}")
        return dataclasses.replace(self, learning_rate=rate)

    def variants(self) -> list["Trial"]:
        """With each other value that is worth trying, of the settings that nobody gave."""
        others = [dataclasses.replace(self, algorithm=a) for a in variants_of(self.algorithm)]
        return [trial for trial in others if trial != self]

    def applied_to(self, recipe: Recipe) -> Recipe:
        model = self.model or recipe.model
        return dataclasses.replace(recipe, model=model, learning_rate=self.learning_rate)

    def __str__(self) -> str:
        text = f"{algorithms.label(self.algorithm)} at learning rate {self.learning_rate:g}"
        return f"the model {self.model} with {text}" if self.model else text


def name_each(candidates: Iterable[FedAvg | str], recipe: Recipe) -> dict[str, FedAvg]:
    listed = [candidates] if isinstance(candidates, str | FedAvg) else candidates
    named: dict[str, FedAvg] = {}
    for algorithm in map(algorithms.resolve, listed):
        algorithm.check(recipe)
        namesake = named.setdefault(algorithms.label(algorithm), algorithm)
        if vars(namesake) != vars(algorithm) or namesake._given != algorithm._given:
            raise InputError(f"two candidates are both called {algorithms.label(algorithm)}")
    if not named:
        raise InputError("there are no candidates")
    return named


def refuse_private(candidates: Iterable[FedAvg]) -> None:
    if any(algorithm.is_private for algorithm in candidates):
        raise InputError(
            "choosing by validation data would void a private algorithm's ε; "
            "choose its settings on other data, and give them to train or compare"
        )


def at_each_rate(candidates: Iterable[FedAvg], recipe: Recipe) -> list[Trial]:
    given = [Trial(algorithm, recipe.learning_rate) for algorithm in candidates]
    return [trial.scaled(factor) for factor in RATES for trial in given]


@dataclasses.dataclass(frozen=True)
class MarkedJob(jobs.Job):
    """A full run that also records each sample's marks, averaged over the rounds of its score."""

    def specification(self) -> keys.Specification:
        return super().specification() | {"marks": 1}

    def checkpoint_key(self, key: str) -> str:
        return jobs.Job(self.federation, self.algorithm, self.recipe, self.seed).checkpoint_key(key)

    def work(self, simulation: Simulation, path: Path, result: jobs.Record, progress: bool) -> None:
        last = self.recipe.rounds
        first = last if self.recipe.is_folded else max(1, last - metrics.SCORED_ROUNDS + 1)
        marks = []
        with simulation:
            loop.resume(simulation, path, first)
            try:
                loop.run_rounds(simulation, first, path, jobs.SAVE_AFTER_SECONDS, progress)
                for round_ in range(first, last + 1):
                    loop.run_rounds(simulation, round_, progress=False)
                    rows, labels, predictions = _judged(simulation)
                    marks.append(mark(labels, predictions, self.recipe.metric, simulation.prior))
            finally:
                result["history"] = jobs.short(loop.as_columns(simulation.state.history))
        result |= {"rows": rows, "labels": labels, "marks": np.mean(marks, 0).round(4)}


def _judged(simulation: Simulation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that were not trained on, with their labels and their log-probabilities."""
    data = simulation.federation.dataset
    if simulation.recipe.is_folded and not simulation.federation.validation:
        predictions = out_of_fold(simulation)
        rows = np.flatnonzero(~np.isnan(predictions[:, 0]))
        return rows, data.y_train[rows], predictions[rows]
    rows, predictions = scoring.predictions_of_clients(simulation)
    return rows, data.y_test[rows], predictions


class Trials:
    """Runs on validation data, each recorded, and each going on from where it was last stopped.

    The `recipe` is a resolved one, and the `options` go to `sweep`. Their checkpoints are deleted
    when the `with` block ends, unless it was interrupted.
    """

    def __init__(
        self,
        federation: Federation,
        recipe: Recipe,
        seed: int,
        results: str | os.PathLike | None = None,
        **options: Any,
    ) -> None:
        self.federation = dataclasses.replace(federation, validation=True)
        # A fold's own class shares must not decide these again.
        self.recipe = dataclasses.replace(
            recipe, model=plain(recipe.model), metric=plain(recipe.metric), score_every=1
        )
        self.seed = seed
        self.results = results
        self.options = options
        self.curves: dict[Trial, list[float]] = {}
        self.finished: dict[Trial, Evidence] = {}
        self.diverged: dict[Trial, str] = {}
        self.costs: dict[Trial, float] = {}  # in full runs

    @cached_property
    def folds(self) -> list[validation.Fold]:
        return validation.folds(self.federation, self.recipe)

    def __enter__(self) -> Self:
        self._temporary = ExitStack()
        self.folder = Path(self.results or cache_folder() / "results")
        try:
            check_writable(self.folder / ".partial")
        except InputError:
            if self.results is None:  # the cache only saves time
                self.folder = Path(self._temporary.enter_context(tempfile.TemporaryDirectory()))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self.curves and error in (None, Diverged):
            for trial, fold in itertools.product(self.curves, self.folds):
                name = f"{self._job(trial, fold, 1).checkpoint_key('')}.checkpoint"
                for folder in (self.folder / ".partial", cache_folder() / "checkpoints"):
                    with suppress(OSError):  # the second is an executor's, if it ran here
                        (folder / name).unlink()
        self._temporary.close()

    def sweep(self, listed: Sequence[jobs.AnyJob]) -> pd.DataFrame:
        return sweep(listed, self.folder, strict=True, **self.options)

    def fingerprint(self, subsets: int) -> Fingerprint:
        job = FingerprintJob(
            self.federation, self.recipe, FINGERPRINT_ROUNDS, subsets, self.seed, by_prior=True
        )
        [run] = self.sweep([job]).itertuples()
        if run.status == "diverged":
            raise Diverged(run.error)
        return run.fingerprint

    def _job(self, trial: Trial, fold: validation.Fold, rounds: int) -> jobs.Job:
        work = (fold.federation, trial.algorithm, trial.applied_to(self.recipe), self.seed)
        return MarkedJob(*work) if rounds == self.recipe.rounds else jobs.Job(*work, stop=rounds)

    def __call__(self, trials: Sequence[Trial], rounds: int) -> list[Curve]:
        """Each one's scores up to that round. Only a full run is trained on every fold."""
        is_final = rounds == self.recipe.rounds
        folds = self.folds if is_final else self.folds[:1]
        listed = [self._job(trial, fold, rounds) for trial in trials for fold in folds]
        records = iter(self.sweep(listed)["record"])
        for trial in trials:
            self._note(trial, [next(records) for _ in folds], is_final)
        if len(self.diverged) == len(self.curves):
            raise Diverged(next(iter(self.diverged.values())))
        if self.recipe.is_folded:  # it keeps its best round, and is judged by that alone
            return [[-self.finished[t].loss] if t in self.finished else None for t in trials]
        return [None if trial in self.diverged else self.curves[trial] for trial in trials]

    def _note(self, trial: Trial, records: list[jobs.Record], is_final: bool) -> None:
        column = COLUMN if self.recipe.is_folded else self.recipe.metric
        curves = pd.DataFrame(
            [record["history"].get(column, []) for record in records], dtype=float
        )
        self.curves[trial] = curves.mean().tolist()
        self.costs[trial] = curves.count().sum() / self.recipe.rounds
        if errors := [record["error"] for record in records if record["status"] == "diverged"]:
            self.diverged[trial] = errors[0]
        elif is_final:
            labels = np.hstack([record["labels"] for record in records])
            marks = np.hstack([record["marks"] for record in records])
            people = [f.people[r["rows"]] for f, r in zip(self.folds, records, strict=True)]
            self.finished[trial] = Evidence(self.recipe.metric, labels, np.hstack(people), marks)
            self.costs[trial] = len(records)

    def finalists(self) -> dict[Trial, Evidence]:
        if not self.finished:
            raise Diverged(next(iter(self.diverged.values())))
        return self.finished

    def table(self) -> pd.DataFrame:
        """Those that finished, which alone have a loss, and then the longest; the best first."""
        rows = []
        for trial, curve in self.curves.items():
            row: dict[str, Any] = {"model": trial.applied_to(self.recipe).model_name}
            row["algorithm"] = algorithms.label(trial.algorithm)
            row |= {"learning_rate": float(trial.learning_rate), "rounds": len(curve)}
            row["score"] = math.nan if trial in self.diverged else metrics.score(curve)
            if trial in self.finished:
                row |= {"score": self.finished[trial].score, "loss": self.finished[trial].loss}
            rows.append(row)
        table = pd.DataFrame(rows)
        order = table.assign(rounds=table["rounds"].where(table["loss"].isna(), math.inf))
        return table.loc[order.sort_values(["rounds", "score"], ascending=False).index]
