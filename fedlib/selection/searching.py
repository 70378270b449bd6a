"""Which algorithm, at which learning rate and with which setting of its own?"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.algorithms.base import overrides
from fedlib.data.federation import Federation
from fedlib.errors import Diverged, check_number
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.evidence import Evidence, Lead, choose
from fedlib.selection.fingerprints import Fingerprint
from fedlib.selection.halving import Halving
from fedlib.selection.recommendation import consult
from fedlib.selection.report import Report
from fedlib.selection.selectors import Vote
from fedlib.selection.trials import (
    FINGERPRINT_ROUNDS,
    RATES,
    Trial,
    Trials,
    at_each_rate,
    name_each,
    refuse_private,
)


@dataclass(frozen=True, eq=False, repr=False)
class Search(Report):
    """What a search found.

    federation, algorithm, recipe: the choice, ready for `train`.
    trials: a row a trial, with its settings, the `rounds` it was given and its validation `score`.
        Those that finished have a `loss` too.
    curves: each trial's score in each round, under the same row labels. For the models of
        tables it is the validation loss.
    gain: the choice's lead on validation data over the baseline that the verdict names, and the
        ends of its 95% interval. It is zero if the user's settings were kept.
    cost: the rounds trained, in full runs.
    """

    federation: Federation
    algorithm: FedAvg
    recipe: Recipe
    trials: pd.DataFrame
    curves: pd.DataFrame
    gain: Lead
    cost: float
    verdict: str

    def _tuned(self) -> dict[str, Any]:
        model = {"model": self.recipe.model_name} if self.recipe.is_folded else {}
        return model | {"learning_rate": self.recipe.learning_rate}

    def _details(self) -> dict[str, Any]:
        return {"gain": self.gain, "cost": self.cost, "trials": self.trials}

    def _tables(self) -> dict[str, pd.DataFrame]:
        title = f"The leaders among {len(self.trials)} trials, which cost {self.cost:.1f} full runs"
        leaders = self.trials.assign(score=(100 * self.trials["score"]).round(1)).head(8)
        alike = [name for name in ("model", "algorithm") if self.trials[name].nunique() == 1]
        score = f"validation {metrics.NAMES[self.metric]} (%)"
        names = {"learning_rate": "learning rate", "score": score, "loss": "calibrated log loss"}
        return {title: leaders.drop(columns=alike).round({"loss": 3}).rename(columns=names)}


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

    What `train` would do with the recipe always finishes, and is kept unless it is clearly beaten.
    The trials are recorded in `results`, by default in the cache folder, so the same call goes on
    from where it was stopped.
    """
    check_number("budget", budget, "[2, inf)")
    recipe = federation.resolve(recipe)
    options = {"executor": executor, "device": device, "replay": replay, "progress": progress}
    with Trials(federation, recipe, seed, results, **options) as trials:
        if recipe.is_folded:
            spent = 0
            named = {} if candidates is None else name_each(candidates, recipe)
            listed = _for_tables(federation, recipe, named)
            Halving(trials, recipe.rounds, budget + len(named)).finish(listed)
        else:
            spent = _race(trials, *consult(catalogue, candidates, recipe), budget)
    own = Trial(algorithms.default_for(federation, recipe), recipe.learning_rate)
    winner, gain, verdict = conclude(trials.finalists(), own, len(trials.curves))
    if overrides(winner.algorithm, "personal"):
        verdict += " It is personalised, so each client's model is scored on its own samples only."
    table = trials.table()
    curves = pd.DataFrame([pd.Series(curve, dtype=float) for curve in trials.curves.values()])
    curves.columns += 1
    return Search(
        federation=federation,
        algorithm=winner.algorithm,
        recipe=winner.applied_to(recipe),
        trials=table.reset_index(drop=True),
        curves=curves.loc[table.index].reset_index(drop=True),
        gain=gain,
        cost=spent / recipe.rounds + float(sum(trials.costs.values())),
        verdict=verdict.replace(algorithms.label(own.algorithm), own.algorithm.name),
    )


def _for_tables(federation: Federation, recipe: Recipe, named: dict[str, FedAvg]) -> list[Trial]:
    """Each changes one thing about the default. All can finish, since they stop by themselves."""
    own = Trial(algorithms.default_for(federation, recipe), recipe.learning_rate)
    refuse_private(named.values())
    rivals = [Trial(algorithm, own.learning_rate) for algorithm in named.values()]
    models = []
    if "model" not in recipe.given:
        models = ["linear", "ensemble:offsets=false"] if federation.names_clients else ["linear"]
    # The default's rate is already tuned, but only for the default's other settings.
    rates = RATES[:3] if recipe.given.keys() - {"metric"} else ()
    return [
        own,
        *rivals,
        *(replace(own, model=model) for model in models),
        *map(own.scaled, rates),
        *(variant for rival in rivals for variant in rival.variants()),
    ]


def _race(trials: Trials, named: dict[str, FedAvg], selector: Vote, budget: float) -> int:
    """Halve, on the catalogue's advice if that is affordable. It gives the rounds of the advice."""
    recipe = trials.recipe
    fingerprint = None
    spent = 0
    is_affordable = budget >= 3 and budget * recipe.rounds >= 10 * FINGERPRINT_ROUNDS
    if is_affordable and len(trials.federation.sizes) > 1:
        spent = FINGERPRINT_ROUNDS
        with suppress(Diverged):  # a lower rate may yet do
            fingerprint = trials.fingerprint(selector.subsets)
    advice = Advice(selector, fingerprint, recipe)
    kinds = [lambda trial: not _is_fedavg(trial), _is_fedavg]
    halving = Halving(trials, recipe.rounds, budget, spent, kinds, advice.still_to_gain)
    listed = at_each_rate(({"fedavg": FedAvg()} | named).values(), recipe)
    halving.run(sorted(listed, key=advice.place))
    return spent


def _is_fedavg(trial: Trial) -> bool:
    return type(trial.algorithm) is FedAvg


def conclude(
    finalists: Mapping[Trial, Evidence], own: Trial, tried: int
) -> tuple[Trial, Lead, str]:
    """The choice among the finalists of so many trials, its gain, and the verdict."""
    winner = choose(finalists, own)
    # An ensemble is judged by single members, and averaging them lowers its loss more than a
    # line's. So the loss is not enough to change the model, and the metric must show the gain.
    is_new_model = winner.model is not None and own in finalists
    if is_new_model and finalists[winner].lead_over(finalists[own], tried - 1).low <= 0:
        winner = choose({t: e for t, e in finalists.items() if t.model is None}, own)
    others = [trial for trial in finalists if trial != winner]
    others.sort(key=lambda trial: finalists[trial].score, reverse=True)
    baselines = [trial for trial in others if trial == own or _is_fedavg(trial)]
    evidence = finalists[winner]
    nothing = Lead(0.0, 0.0, 0.0)

    def in_words(lead: Lead) -> str:
        points, low, high = (100 * value for value in lead)
        doubt = ", so that may be chance" if low <= 0 <= high else ""
        return (
            f"{points:+z.1f} points of {metrics.NAMES[evidence.metric]} on "
            f"{len(evidence.credits):,} validation samples "
            f"(95% interval {low:+z.1f} to {high:+z.1f}{doubt})"
        )

    if winner == own:
        verdict = f"Keep your settings: {own}. No other trial finished."
        if others:
            lead = finalists[others[0]].lead_over(evidence, tried - 1)
            verdict = (
                f"Keep your settings: {own}. "
                "No other trial that finished was clearly better by log loss as well as by score. "
                f"The best, {others[0]}, gained {in_words(lead)}."
            )
        return own, nothing, verdict
    reason = "Your settings had a clearly higher log loss"
    if own not in finalists:
        reason = "Your settings diverged"
    if not baselines:
        return winner, nothing, f"Chosen: {winner}. {reason}."
    gain = evidence.lead_over(finalists[baselines[0]], tried - 1)
    baseline = "them" if baselines[0] == own else f"the best FedAvg that finished, {baselines[0]},"
    return winner, gain, f"Chosen: {winner}. {reason}. Over {baseline} it gained {in_words(gain)}."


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
