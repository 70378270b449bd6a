"""The table of a paper: algorithms tuned alike on validation data, then tested on fresh seeds."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedlib import metrics
from fedlib.algorithms import FedAvg, label
from fedlib.algorithms.base import overrides
from fedlib.data.federation import Federation
from fedlib.display import NamedTable
from fedlib.errors import InputError, check_count, check_number
from fedlib.recipe import Recipe
from fedlib.selection.evidence import choose
from fedlib.selection.halving import Halving
from fedlib.selection.trials import Trial, Trials, at_each_rate, name_each
from fedlib.sweeps.jobs import Job

TARGET_SHARE = 0.95
IN_THE_SCORE = ["mean", "deviation", "low", "high", "personalised", "best"]
ROUNDED = dict.fromkeys(["mean", "deviation", "low", "high", "target"], 1)
Federations = Federation | Sequence[Federation] | Mapping[str, Federation]


class Comparison(pd.DataFrame):
    """A DataFrame that is shown as in a paper: mean ± deviation, with the best in bold.

    `runs` is the sweep's table, with each seed's score and record.
    """

    _metadata = ["runs"]
    runs: pd.DataFrame

    @property
    def _constructor(self) -> type:
        return Comparison

    def _shown(self) -> pd.DataFrame:
        """The best score lies between ⟦ and ⟧, which no format escapes and each then replaces."""
        shown = NamedTable(self)
        if not set(IN_THE_SCORE) <= set(self.columns):  # a selection of its columns
            return shown
        scores = []
        for row in self[IN_THE_SCORE].itertuples():
            text = f"{row.mean:.1f} ± {row.deviation:.1f}"
            text += " (personalised)" if row.personalised else ""
            scores.append(f"⟦{text}⟧" if row.best else text)
        shown = NamedTable(shown.drop(columns=IN_THE_SCORE))
        shown.insert(0, "score", scores)
        return shown

    def __repr__(self) -> str:
        return self._shown().to_string().replace("⟦", "*").replace("⟧", "*")

    def _repr_html_(self) -> str:
        return self._shown()._repr_html_().replace("⟦", "<b>").replace("⟧", "</b>")

    def to_latex(self, buf: Any = None, **options: Any) -> str | None:
        usual = {"escape": True, "float_format": "%g", "na_rep": "--", "multirow": False}
        chosen = self[options.pop("columns", self.columns)]
        text = chosen._shown().to_latex(**usual | options)
        text = text.replace("⟦", r"\textbf{").replace("⟧", "}").replace("±", r"$\pm$")
        if buf is None:
            return text
        if isinstance(buf, str | os.PathLike):
            Path(buf).write_text(text, encoding="utf-8")
        else:
            buf.write(text)
        return None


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
) -> Comparison:
    """A row for each federation and algorithm.

    Each algorithm's learning rate, and any setting of its own that was not given, are tuned for
    `budget` full runs under seed 0; it is then trained under seeds 1 to `seeds`. `low` and `high`
    are Student's 95% interval, over those. `target` is a score from 0 to 1, by default 95% of the
    federation's best. The `options`, such as `replay` and `executor`, go to `sweep`.
    """
    check_count("seeds", seeds, 2)
    check_number("budget", budget, "[1, inf)")
    if target is not None:
        check_number("target", target, "(0, 1]")
    by_title = _titled(federations)
    recipes = {title: federation.resolve(recipe) for title, federation in by_title.items()}
    named = {title: name_each(algorithms, recipes[title]) for title in by_title}
    tables = {}
    all_runs: list[pd.DataFrame] = []
    for title, federation in by_title.items():
        rows, runs = {}, {}
        for name, algorithm in named[title].items():
            with Trials(federation, recipes[title], 0, results, **options) as trials:
                best = _tune(algorithm, trials, budget)
                work = (federation, best.algorithm, best.applied_to(recipes[title]))
                tags = {"federation": title, "algorithm": name}
                runs[name] = trials.sweep([Job(*work, seed + 1, tags) for seed in range(seeds)])
            rows[name] = _row(best, runs[name], recipes[title])
        scored = pd.DataFrame.from_dict(rows, orient="index")
        tables[title] = _with_target(scored, runs, recipes[title].metric, target)
        all_runs += runs.values()
    table = Comparison(pd.concat(tables, names=["federation", "algorithm"]).round(ROUNDED))
    table.runs = pd.concat(all_runs, ignore_index=True)
    return table


def _titled(federations: Federations) -> Mapping[str, Federation]:
    if isinstance(federations, Mapping):
        return federations
    listed = [federations] if isinstance(federations, Federation) else federations
    by_title = {str(federation): federation for federation in listed}
    if len(by_title) < len(listed):
        raise InputError("two federations would have one name; give a dict of names to federations")
    return by_title


def _tune(algorithm: FedAvg, trials: Trials, budget: float) -> Trial:
    listed = at_each_rate([algorithm], trials.recipe)
    if algorithm.is_private:  # a choice by validation data would spend privacy that ε omits
        return listed[0]
    halving = Halving(trials, trials.recipe.rounds, budget)
    if trials.recipe.is_folded:  # it stops by itself
        halving.finish([*listed[:2], *listed[0].variants(), *listed])
    else:
        halving.run(listed)
    return choose(trials.finalists(), listed[0])


def _row(best: Trial, runs: pd.DataFrame, recipe: Recipe) -> dict[str, Any]:
    """A run that diverged scores 0."""
    scores = 100 * runs["score"].fillna(0)
    half = stats.t.ppf(0.975, len(scores) - 1) * scores.sem()
    sent = _by_round(runs, "megabytes").max(axis=1).mean()
    setting = ",".join(re.findall(r":([^:]+?)(?=\+\D|$)", label(best.algorithm))) or "default"
    return {
        "setting": f"{setting}, untuned since it is private"
        if best.algorithm.is_private
        else setting,
        "learning rate": float(best.learning_rate),
        "metric": metrics.NAMES[recipe.metric],
        "mean": scores.mean(),
        "deviation": scores.std(),
        "low": max(0, scores.mean() - half),
        "high": min(100, scores.mean() + half),
        "personalised": overrides(best.algorithm, "personal"),
        "megabytes sent": float(f"{sent:.3g}"),
    }


def _with_target(
    table: pd.DataFrame, runs: Mapping[str, pd.DataFrame], metric: str, target: float | None
) -> pd.DataFrame:
    """A personalised model answers only its own client, an easier task, so it sets no one's bar."""
    rivals = ~table["personalised"] | table["personalised"].all()
    best = table["mean"][rivals].max()
    target = target or TARGET_SHARE * best / 100
    rounds = []
    for own in runs.values():
        curves = _by_round(own, metric)
        curves.update(curves[own["status"] == "done"].ffill(axis=1))  # it may have stopped early
        reached = np.flatnonzero(curves.mean(skipna=False) >= target)
        rounds.append(reached[0] + 1 if len(reached) else math.nan)
    columns = {"best": rivals & (table["mean"] == best), "target": 100 * target}
    return table.assign(**columns, **{"rounds to target": rounds})


def _by_round(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """Seeds × rounds."""
    return pd.DataFrame([run["history"].get(column, []) for run in runs["record"]], dtype=float)
