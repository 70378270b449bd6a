"""Which algorithm, at which learning rate and with which setting of its own?"""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import as_html
from fedlib.errors import Diverged, InputError, check_number
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.fingerprints import FingerprintJob
from fedlib.selection.halving import RATES, Trial, Trials, at_each_rate, halve
from fedlib.selection.recommendation import consult, training_code
from fedlib.sweeps.running import sweep

FINGERPRINT_ROUNDS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Search:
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
    metric: str
    gain: tuple[float, float, float]
    cost: float

    @property
    def verdict(self) -> str:
        chosen = (
            f"{algorithms.label(self.algorithm)} at learning rate {self.recipe.learning_rate:g}"
        )
        if type(self.algorithm) is FedAvg:
            return f"Chosen: {chosen}. Nothing beat tuned FedAvg on validation data."
        gain, low, high = (100 * value for value in self.gain)
        doubt = "" if low > 0 else " These samples cannot tell the two apart."
        return (
            f"Chosen: {chosen}. On validation data it is {gain:+z.1f} points of "
            f"{metrics.NAMES[self.metric]} from tuned FedAvg "
            f"(95% interval {low:+z.1f} to {high:+z.1f}).{doubt}"
        )

    @property
    def code(self) -> str:
        changed = f"dataclasses.replace(recipe, learning_rate={self.recipe.learning_rate})"
        return training_code(self.algorithm, self.recipe, changed)

    @property
    def options(self) -> str:
        name = algorithms.label(self.algorithm)
        return f"--algorithm {name} --learning-rate {self.recipe.learning_rate}"

    def to_json(self) -> dict[str, Any]:
        return {
            "algorithm": algorithms.label(self.algorithm),
            "learning_rate": self.recipe.learning_rate,
            **{name: getattr(self, name) for name in ("verdict", "metric", "gain", "cost", "code")},
            "trials": json.loads(self.trials.to_json(orient="records")),
        }

    def _leaders(self) -> tuple[str, pd.DataFrame]:
        shown = self.trials.head(8).assign(score=lambda table: (100 * table["score"]).round(1))
        names = {
            "learning_rate": "learning rate",
            "score": f"validation {metrics.NAMES[self.metric]} (%)",
        }
        return (
            f"The leaders among {len(self.trials)} trials, which cost {self.cost:.1f} full runs",
            shown.rename(columns=names),
        )

    def __repr__(self) -> str:
        title, table = self._leaders()
        return f"{self.verdict}\n\n{title}:\n{table.to_string(index=False)}\n\n{self.code}"

    def _repr_html_(self) -> str:
        return as_html(self.verdict, *self._leaders(), f"Train with {self.code}", index=False)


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
    progress: bool = True,
) -> Search:
    """Choose on validation data, for the cost of `budget` full runs of the recipe.

    FedAvg always takes part, as the baseline. The trials are recorded in `results`, by default in
    the cache folder, so the same call goes on from where it was stopped.
    """
    check_number("budget", budget, "[2, inf)")
    recipe = Recipe() if recipe is None else recipe
    named, selector = consult(catalogue, candidates, recipe)
    named = {"fedavg": FedAvg()} | named
    train = Trials(
        federation, recipe, seed, results, executor=executor, device=device, progress=progress
    )
    query, spent = None, 0
    if budget * recipe.rounds >= 10 * FINGERPRINT_ROUNDS and len(federation.sizes) > 1:
        job = FingerprintJob(train.federation, recipe, FINGERPRINT_ROUNDS, 20, seed)
        [taken] = sweep([job], **train.options).itertuples()
        if taken.status == "failed":
            raise InputError(taken.error)
        query, spent = (
            taken.fingerprint and (taken.fingerprint, federation.resolve(recipe).settings()),
            FINGERPRINT_ROUNDS,
        )
    finals = choose(train, named, recipe, budget - spent / recipe.rounds, selector, query)
    winner = max(finals, key=finals.__getitem__)
    if winner in train.diverged:
        raise Diverged(train.diverged[winner])
    tuned = max(
        (score for trial, score in finals.items() if type(trial.algorithm) is FedAvg), default=0.0
    )
    lead, margin = finals[winner] - tuned, train.margin(finals[winner], tuned)
    table = train.table()
    curves = (
        pd.DataFrame([pd.Series(curve, dtype=float) for curve in train.curves.values()])
        .loc[table.index]
        .rename(columns=lambda r: r + 1)
    )
    return Search(
        winner.algorithm,
        dataclasses.replace(recipe, learning_rate=winner.learning_rate),
        table.reset_index(drop=True),
        curves.reset_index(drop=True),
        metric=federation.resolve(recipe).metric,
        gain=(lead, lead - margin, lead + margin)
        if type(winner.algorithm) is not FedAvg
        else (0.0, 0.0, 0.0),
        cost=float(spent + table["rounds"].sum()) / recipe.rounds,
    )


def choose(
    train: Any, named: dict[str, FedAvg], recipe: Recipe, budget: float, selector: Any, query: Any
) -> dict[Trial, float]:
    """Halve the candidates at every rate, starting with those that the catalogue favours."""
    gains = selector.rank(*query)["gain"] if query else pd.Series()
    later: Any = functools.cache(
        lambda done: selector.still_to_gain(*query, done) / 100 if query else {}
    )

    def rank(trial: Trial) -> tuple[bool, float]:
        step = np.argmin(np.abs(np.array(RATES) * recipe.learning_rate - trial.learning_rate))
        hope = gains.get(algorithms.label(trial.algorithm), gains.max() if query else 0)
        return not (is_fedavg(trial) and step < 3), 3 * step - hope

    def is_fedavg(trial: Trial) -> bool:
        return type(trial.algorithm) is FedAvg

    def expected(trial: Trial, done: float) -> float:
        return later(done).get(trial.algorithm.name, 0.0)

    trials = sorted(at_each_rate(named.values(), recipe), key=rank)
    return halve(train, trials, recipe.rounds, budget, expected, is_fedavg, vary=True)
