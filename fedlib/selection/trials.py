"""Successive halving: train many settings a little, and go on with those that lead."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.errors import Diverged, InputError
from fedlib.recipe import Recipe
from fedlib.selection.fingerprints import Fingerprint, FingerprintJob
from fedlib.store.files import cache_folder
from fedlib.store.identity import describe
from fedlib.sweeps.jobs import Job
from fedlib.sweeps.running import sweep

REVISION = 1  # raise it when a search would come to choose otherwise
RATES = (1, 3, 0.3, 0.1)  # times the recipe's, the likeliest first
RUNGS = (1 / 9, 1 / 3, 1)  # shares of a full run
RISE = 0.5
FINGERPRINT_ROUNDS = 10
Curve = list[float] | None  # a score a round, or None for a run that diverged


@dataclasses.dataclass(frozen=True)
class Trial:
    algorithm: FedAvg = dataclasses.field(compare=False)
    learning_rate: float
    # Stands for the algorithm, since a user's may compare equal whatever its settings.
    name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"{self.algorithm.name}{describe(vars(self.algorithm))}")

    def variants(self) -> list["Trial"]:
        """With each other value that the algorithm says is worth trying."""
        found = []
        for name, values in self.algorithm.worth_trying.items():
            if name not in {field.name for field in dataclasses.fields(self.algorithm)}:
                raise InputError(f"{self.algorithm.name} has no field {name!r}; is it a dataclass?")
            others = (dataclasses.replace(self.algorithm, **{name: value}) for value in values)
            found += [Trial(algorithm, self.learning_rate) for algorithm in others]
        return [trial for trial in found if trial != self]


def name_each(candidates: Iterable[FedAvg | str], recipe: Recipe) -> dict[str, FedAvg]:
    listed = [candidates] if isinstance(candidates, str | FedAvg) else candidates
    named: dict[str, FedAvg] = {}
    for algorithm in map(algorithms.resolve, listed):
        algorithm.check(recipe)
        if vars(named.setdefault(algorithms.label(algorithm), algorithm)) != vars(algorithm):
            raise InputError(f"two candidates are both called {algorithms.label(algorithm)}")
    if not named:
        raise InputError("there are no candidates")
    return named


def at_each_rate(candidates: Iterable[FedAvg], recipe: Recipe) -> list[Trial]:
    rates = [float(f"{recipe.learning_rate * factor:.6g}") for factor in RATES]
    return [Trial(algorithm, rate) for rate, algorithm in itertools.product(rates, candidates)]


class Trials:
    """Runs on validation data, each recorded, and each going on from where it was last stopped.

    The `recipe` is a resolved one, and the `options` go to `sweep`.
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
        self.recipe = recipe
        self.seed = seed
        self.options = options
        self.options.update(results=results or cache_folder() / "results", strict=True)
        self.curves: dict[Trial, list[float]] = {}
        self.diverged: dict[Trial, str] = {}

    def fingerprint(self, subsets: int) -> Fingerprint:
        job = FingerprintJob(self.federation, self.recipe, FINGERPRINT_ROUNDS, subsets, self.seed)
        [run] = sweep([job], **self.options).itertuples()
        if run.status == "diverged":
            raise Diverged(run.error)
        return run.fingerprint

    def __call__(self, trials: Sequence[Trial], rounds: int) -> list[Curve]:
        """Each one's scores up to that round."""
        jobs = []
        for trial in trials:
            recipe = dataclasses.replace(
                self.recipe, learning_rate=trial.learning_rate, score_every=1
            )
            jobs.append(Job(self.federation, trial.algorithm, recipe, self.seed, stop=rounds))
        for trial, run in zip(trials, sweep(jobs, **self.options).itertuples(), strict=True):
            self.curves[trial] = run.record["history"].get(self.recipe.metric, [])
            if run.status == "diverged":
                self.diverged[trial] = run.error
        if len(self.diverged) == len(self.curves):
            raise Diverged(next(iter(self.diverged.values())))
        return [None if trial in self.diverged else self.curves[trial] for trial in trials]

    def margin(self, first: float, second: float) -> float:
        counts = np.bincount(self.federation.dataset.y_test)
        return metrics.margin(first, second, counts, self.recipe.metric)

    def table(self) -> pd.DataFrame:
        """The longest and then the best first. A run that diverged has no score."""
        rows = []
        for trial, curve in self.curves.items():
            score = math.nan if trial in self.diverged else metrics.score(curve)
            rows.append((algorithms.label(trial.algorithm), trial.learning_rate, len(curve), score))
        table = pd.DataFrame(rows, columns=["algorithm", "learning_rate", "rounds", "score"])
        return table.sort_values(["rounds", "score"], ascending=False, kind="stable")


def halve(
    train: Callable[[Sequence[Trial], int], list[Curve]],
    trials: Sequence[Trial],
    rounds: int,
    budget: float,
    expected: Callable[[Trial, float], float] = lambda *_: 0.0,
    baseline: Callable[[Trial], bool] = lambda _: False,
    vary: bool = False,
) -> dict[Trial, float]:
    """The scores of the trials that went all the way, within `budget` full runs.

    `trials` come in order of promise. `expected` is what one should yet gain after a share of the
    rounds. The best `baseline` trial always goes on. With `vary`, the leaders' variants join in.
    """
    first, second, last = (max(1, round(share * rounds)) for share in RUNGS)
    left = math.floor(budget * rounds + 1e-9)
    given: dict[Trial, int] = {}

    def rung(listed: list[Trial], until: int, spend: float) -> dict[Trial, Curve]:
        """Train as many of these, in order, as so many rounds pay for."""
        nonlocal left
        chosen = []
        for trial in dict.fromkeys(listed):
            cost = until - given.get(trial, 0)
            if cost <= min(spend, left):
                chosen.append(trial)
                given[trial] = until
                spend -= cost
                left -= cost
        return dict(zip(chosen, train(chosen, until), strict=True))

    def ranked(curves: dict[Trial, Curve]) -> list[Trial]:
        alive = {trial: curve for trial, curve in curves.items() if curve}
        promise = {t: _projected(c) + expected(t, len(c) / rounds) for t, c in alive.items()}
        order = sorted(promise, key=promise.__getitem__, reverse=True)
        return [*filter(baseline, order)][:1] + order

    def variants(of: Iterable[Trial]) -> list[Trial]:
        return list(dict.fromkeys(v for trial in of for v in trial.variants() if vary))

    leaders = [*trials, *variants(trials)]
    if budget < len(leaders) and left >= last + 2 * first:
        reserve = max(1, int(budget / 2 + 0.25)) * (last - second)  # for the finalists
        leaders = list(dict.fromkeys(ranked(rung([*trials], first, (left - reserve) / 2))))
        if left - reserve >= second:
            newcomers = variants([t for t in leaders if t.variants()][:2])[: int(budget / 2)]
            places = max(1, (left - reserve - len(newcomers) * second) // max(1, second - first))
            listed = leaders[:places] + newcomers + leaders[places:]
            middle = rung(listed, second, left - reserve)
            leaders = ranked(middle) + [trial for trial in leaders if trial not in middle]
    finals = rung(leaders, last, left)
    return {trial: metrics.score(curve) if curve else 0.0 for trial, curve in finals.items()}


def _projected(curve: list[float]) -> float:
    """The latest level, with some of its recent rise: a low rate starts slowly and goes far."""
    span = max(1, len(curve) // 4)
    level = float(np.mean(curve[-span:]))
    return level + RISE * (level - float(np.mean(curve[-2 * span : -span] or [level])))
