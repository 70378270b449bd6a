"""The table of a paper: algorithms tuned alike on validation data, then tested on fresh seeds."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlib import metrics
from fedlib.algorithms import FedAvg, label
from fedlib.data.federation import Federation
from fedlib.errors import InputError, check_count, check_number
from fedlib.recipe import Recipe
from fedlib.selection.halving import Trial, Trials, at_each_rate, halve, name_each
from fedlib.sweeps.jobs import Job
from fedlib.sweeps.running import sweep

TARGET_SHARE = 0.95
Federations = Federation | Sequence[Federation] | Mapping[str, Federation]


class Comparison(pd.DataFrame):
    """A DataFrame whose LaTeX has its text escaped, and no padded numbers."""

    @property
    def _constructor(self) -> type:
        return Comparison

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        usual = {"escape": True, "float_format": "%g", "na_rep": "--", "multirow": False}
        return pd.DataFrame(self).to_latex(*arguments, **usual | options)


def compare(
    federations: Federations,
    algorithms: Sequence[FedAvg | str],
    recipe: Recipe | None = None,
    seeds: int = 3,
    *,
    budget: float = 3,
    target: float | None = None,
    results: str | os.PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """A row for each federation and algorithm.

    Each algorithm's learning rate and own setting are tuned for `budget` full runs under seed 0;
    it is then trained under seeds 1 to `seeds`. The interval is Student's, over those. `target` is
    a score from 0 to 1, by default 95% of the federation's best. The `options`, such as
    `replay` and `executor`, go to `sweep`.
    """
    check_count("seeds", seeds, 2)
    check_number("budget", budget, "[1, inf)")
    if target is not None:
        check_number("target", target, "(0, 1]")
    by_title = _titled(federations)
    recipes = {title: federation.resolve(recipe) for title, federation in by_title.items()}
    named = {title: name_each(algorithms, recipes[title]) for title in by_title}
    rows = {}
    for title, federation in by_title.items():
        found = {}
        for name, algorithm in named[title].items():
            trials = Trials(federation, recipes[title], 0, results, **options)
            found[name] = _tune_and_test(federation, algorithm, trials, budget, seeds)
        best_mean = max(runs["score"].fillna(0).mean() for _, runs in found.values())
        for name, (best, runs) in found.items():
            rows[title, name] = _row(best, runs, recipes[title], target or TARGET_SHARE * best_mean)
    index = pd.MultiIndex.from_tuples(rows, names=["federation", "algorithm"])
    return Comparison(list(rows.values()), index)


def _titled(federations: Federations) -> Mapping[str, Federation]:
    if isinstance(federations, Mapping):
        return federations
    listed = [federations] if isinstance(federations, Federation) else federations
    by_title = {str(federation): federation for federation in listed}
    if len(by_title) < len(listed):
        raise InputError("two federations would have one name; give a dict of names to federations")
    return by_title


def _tune_and_test(
    federation: Federation, algorithm: FedAvg, trials: Trials, budget: float, seeds: int
) -> tuple[Trial, pd.DataFrame]:
    recipe = trials.recipe
    finals = halve(trials, at_each_rate([algorithm], recipe), recipe.rounds, budget, vary=True)
    best = max(finals, key=finals.__getitem__)
    tuned = dataclasses.replace(recipe, learning_rate=best.learning_rate)
    jobs = [Job(federation, best.algorithm, tuned, seed) for seed in range(1, seeds + 1)]
    return best, sweep(jobs, **trials.options)


def _row(best: Trial, runs: pd.DataFrame, recipe: Recipe, target: float) -> dict[str, Any]:
    """A run that diverged scores 0."""
    from scipy import stats

    metric = recipe.metric
    scores = 100 * runs["score"].fillna(0)
    records = list(runs["record"])
    half = stats.t.ppf(0.975, len(scores) - 1) * scores.sem()
    curves = pd.DataFrame([record["history"].get(metric, []) for record in records], dtype=float)
    reached = np.flatnonzero(curves.mean(skipna=False) >= target)
    values = records[0].get("shared_values", records[0]["parameters"])
    exchanges = recipe.cohort_size(runs["clients"].iloc[0]) * recipe.rounds
    sent = 4 * values * (2 + best.algorithm.also_sends) * exchanges
    return {
        "setting": label(best.algorithm).partition(":")[2] or "default",
        "learning rate": best.learning_rate,
        "metric": metrics.NAMES[metric],
        "mean": round(scores.mean(), 1),
        "low": round(max(0, scores.mean() - half), 1),
        "high": round(min(100, scores.mean() + half), 1),
        "target": round(100 * target, 1),
        "rounds to target": reached[0] + 1 if len(reached) else math.nan,
        "megabytes sent": float(f"{sent / 1e6:.3g}"),
    }
