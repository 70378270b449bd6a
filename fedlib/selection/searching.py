"""Which algorithm, at which learning rate and with which setting of its own?"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.errors import Diverged, check_number
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.fingerprints import Fingerprint
from fedlib.selection.halving import FINGERPRINT_ROUNDS, RATES, Trial, Trials, at_each_rate, halve
from fedlib.selection.recommendation import consult
from fedlib.selection.report import Report
from fedlib.selection.selectors import Vote


@dataclass(frozen=True, eq=False, repr=False)
class Search(Report):
    """What a search found.

    algorithm, recipe: the winner, ready for `train`.
    trials: a row a trial, with its settings, the `rounds` it was given and its validation `score`.
    curves: each trial's score in each round, under the same row labels.
    gain: the winner's lead over tuned FedAvg on validation data, and the ends of its 95% interval.
    cost: the rounds trained, in full runs.
    """

    algorithm: FedAvg
    recipe: Recipe
    trials: pd.DataFrame
    curves: pd.DataFrame
    gain: tuple[float, float, float]
    cost: float

    @property
    def verdict(self) -> str:
        name = algorithms.label(self.algorithm)
        chosen = f"{name} at learning rate {self.recipe.learning_rate:g}"
        if type(self.algorithm) is FedAvg:
            return f"Chosen: {chosen}. Nothing beat tuned FedAvg on validation data."
        gain, low, high = (100 * value for value in self.gain)
        doubt = "" if low > 0 else " These samples cannot tell the two apart."
        return (
            f"Chosen: {chosen}. On validation data it is {gain:+z.1f} points of "
            f"{metrics.NAMES[self.metric]} from tuned FedAvg "
            f"(95% interval {low:+z.1f} to {high:+z.1f}).{doubt}"
        )

    def _tuned(self) -> dict[str, float]:
        return {"learning_rate": self.recipe.learning_rate}

    def _details(self) -> dict[str, Any]:
        return {"gain": self.gain, "cost": self.cost, "trials": self.trials}

    def _tables(self) -> dict[str, pd.DataFrame]:
        title = f"The leaders among {len(self.trials)} trials, which cost {self.cost:.1f} full runs"
        leaders = self.trials.assign(score=(100 * self.trials["score"]).round(1)).head(8)
        score = f"validation {metrics.NAMES[self.metric]} (%)"
        return {title: leaders.rename(columns={"learning_rate": "learning rate", "score": score})}


def search(
    federation: Federation,
    recipe: Recipe | None = None,
    candidates: Sequence[FedAvg | str] | None = None,
    budget: float = 6,
    *,
    catalogue: Catalogue | str | os.PathLike | None = None,
    seed: int = 0,
    results: str | os.PathLike | None = None,
    executor: Executor | str | None = None,
    device: str | None = None,
    replay: bool | None = None,
    progress: bool = True,
) -> Search:
    """Choose on validation data, for the cost of `budget` full runs of the recipe.

    FedAvg always takes part, as the baseline. The trials are recorded in `results`, by default in
    the cache folder, so the same call goes on from where it was stopped.
    """
    check_number("budget", budget, "[2, inf)")
    recipe = federation.resolve(recipe)
    named, selector = consult(catalogue, candidates, recipe)
    options = {"executor": executor, "device": device, "replay": replay, "progress": progress}
    trials = Trials(federation, recipe, seed, results, **options)
    fingerprint = None
    spent = 0
    if budget * recipe.rounds >= 10 * FINGERPRINT_ROUNDS and len(federation.sizes) > 1:
        spent = FINGERPRINT_ROUNDS
        with suppress(Diverged):  # a lower rate may yet do
            fingerprint = trials.fingerprint(selector.subsets)
    listed = at_each_rate(({"fedavg": FedAvg()} | named).values(), recipe)
    advice = Advice(selector, fingerprint, recipe)
    listed.sort(key=advice.place)
    left = budget - spent / recipe.rounds
    finals = halve(trials, listed, recipe.rounds, left, advice.still_to_gain, _is_fedavg, vary=True)
    winner = max(finals, key=finals.__getitem__)
    if winner in trials.diverged:
        raise Diverged(trials.diverged[winner])
    table = trials.table()
    curves = pd.DataFrame([pd.Series(curve, dtype=float) for curve in trials.curves.values()])
    curves.columns += 1
    return Search(
        algorithm=winner.algorithm,
        recipe=dataclasses.replace(recipe, learning_rate=winner.learning_rate),
        trials=table.reset_index(drop=True),
        curves=curves.loc[table.index].reset_index(drop=True),
        gain=_gain(winner, finals, trials),
        cost=float(spent + table["rounds"].sum()) / recipe.rounds,
    )


def _is_fedavg(trial: Trial) -> bool:
    return type(trial.algorithm) is FedAvg


def _gain(winner: Trial, finals: dict[Trial, float], trials: Trials) -> tuple[float, float, float]:
    if _is_fedavg(winner):
        return 0.0, 0.0, 0.0
    tuned = max((score for trial, score in finals.items() if _is_fedavg(trial)), default=0.0)
    lead = finals[winner] - tuned
    margin = trials.margin(finals[winner], tuned)
    return lead, lead - margin, lead + margin


class Advice:
    """What the catalogue expects of each trial. Without a fingerprint it expects nothing."""

    def __init__(self, selector: Vote, fingerprint: Fingerprint | None, recipe: Recipe) -> None:
        self.rates = np.array(RATES) * recipe.learning_rate
        self.gains: dict[str, float] = {}
        self.to_gain: Callable[[float], Mapping[str, float]] = lambda _: {}
        if fingerprint:
            query = (fingerprint, recipe.settings())
            self.gains = selector.rank(*query)["gain"].to_dict()
            self.to_gain = functools.cache(lambda done: selector.still_to_gain(*query, done))

    def place(self, trial: Trial) -> tuple[bool, float]:
        """FedAvg's three likeliest rates first, and then by promise. A stranger promises most."""
        step = int(np.argmin(np.abs(self.rates - trial.learning_rate)))
        best = max(self.gains.values(), default=0.0)
        hope = self.gains.get(algorithms.label(trial.algorithm), best)
        return not (_is_fedavg(trial) and step < 3), 3 * step - hope

    def still_to_gain(self, trial: Trial, done: float) -> float:
        return self.to_gain(done).get(trial.algorithm.name, 0.0) / 100
