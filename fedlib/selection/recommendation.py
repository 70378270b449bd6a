"""Which algorithm for this federation?"""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import as_html
from fedlib.errors import InputError, check_choice
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.cataloguing import usable
from fedlib.selection.fingerprints import Fingerprint, fingerprint
from fedlib.selection.halving import Trial, Trials, halve, name_each
from fedlib.selection.selectors import PaperSelector, Selector, Vote

# Each selector with its τ. Ours reads mostly means, which settle with fewer subsets.
METHODS: dict[str, tuple[Callable[[], Vote], int]] = {
    "forest": (Selector, 20),
    "paper": (PaperSelector, 100),
}
NEAREST = 3


def training_code(algorithm: FedAvg, recipe: Recipe, own: str) -> str:
    """`own` stands for a recipe whose model is the user's."""
    prefix = "fl." if type(algorithm) in algorithms.ALL else ""
    settings = own if callable(recipe.model) else f"fl.{recipe!r}"
    return f"fl.train(federation, {prefix}{algorithm!r}, {settings})"


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    """`ranking` has each candidate's expected gain over FedAvg in points, with its 80% range.

    `doubts` says how the query is unlike the catalogue. With any, `algorithm` is only the first
    of the `shortlist` to try. After `verify`, the ranking has each one's `measured`
    score on validation data, which decides.
    """

    ranking: pd.DataFrame
    nearest: pd.DataFrame
    doubts: list[str]
    candidates: dict[str, FedAvg]
    recipe: Recipe
    fingerprint: Fingerprint
    metric: str = "accuracy"
    closeness_is: str = "share of the vote"

    @property
    def verified(self) -> bool:
        return "measured" in self.ranking

    @property
    def algorithm(self) -> FedAvg:
        return self.candidates[self.ranking.index[0]]

    @property
    def ties(self) -> list[str]:
        """The candidates that cannot be told from the first."""
        return list(self.ranking.index[self.ranking["tied"]][1:])

    @property
    def shortlist(self) -> list[FedAvg]:
        return [self.candidates[name] for name in self.ranking.index[self.ranking["shortlisted"]]]

    @property
    def code(self) -> str:
        return training_code(self.algorithm, self.recipe, "recipe")

    @property
    def options(self) -> str:
        return f"--algorithm {algorithms.label(self.algorithm)}"

    @property
    def verdict(self) -> str:
        best = self.ranking.index[0]
        if self.doubts and not self.verified:
            shortlist = ", ".join(map(algorithms.label, self.shortlist))
            return f"Unlike the catalogue: {'; '.join(self.doubts)}. Try {shortlist}."
        basis = "Measured" if self.verified else "Expected"
        if self.ties:
            return (
                f"{basis}: a tie between {', '.join([best, *self.ties[:-1]])} and {self.ties[-1]}."
            )
        if self.verified and len(self.shortlist) == 1:
            return f"Expected: {best} is best. No other was worth training."
        return f"{basis}: {best} is best."

    def to_json(self) -> dict[str, Any]:
        tables = {"ranking": self.ranking.reset_index(), "nearest": self.nearest}
        return {
            "algorithm": algorithms.label(self.algorithm),
            "metric": self.metric,
            "verdict": self.verdict,
            "ties": self.ties,
            "shortlist": [algorithms.label(candidate) for candidate in self.shortlist],
            "doubts": self.doubts,
            "verified": self.verified,
            **{k: json.loads(v.round(3).to_json(orient="records")) for k, v in tables.items()},
            "code": self.code,
        }

    def _sections(self) -> dict[str, pd.DataFrame]:
        ranking = self.ranking
        spans = [f"{r.low:+z.1f} to {r.high:+z.1f}" for r in ranking.itertuples()]
        shown = pd.DataFrame({"gain": ranking["gain"].map("{:+z.1f}".format), "80% range": spans})
        shown["shortlist"] = ranking["shortlisted"].map({True: "yes", False: ""})
        shown[ranking["gain"].isna()] = "unknown", "", "yes"
        if self.verified:
            shown["on validation data"] = (
                ranking["measured"].map("{:.1f}%".format).replace("nan%", "")
            )
        if ranking["low"].isna().all():
            del shown["80% range"]
        caveat = ", on federations unlike this one" if self.doubts else ""
        return {
            f"Points of {metrics.NAMES[self.metric]} over FedAvg{caveat}": shown.reset_index(),
            "Nearest known federations": self.nearest.round(2).rename(
                columns={"closeness": self.closeness_is}
            ),
        }

    def __repr__(self) -> str:
        tables = (f"{k}:\n{v.to_string(index=False)}" for k, v in self._sections().items())
        return "\n\n".join([self.verdict, *tables, self.code])

    def _repr_html_(self) -> str:
        sections = itertools.chain.from_iterable(self._sections().items())
        return as_html(self.verdict, *sections, f"Train with {self.code}", index=False)


def recommend(
    federation: Federation | Fingerprint,
    recipe: Recipe | None = None,
    candidates: Sequence[FedAvg | str] | None = None,
    *,
    method: str = "forest",
    catalogue: Catalogue | str | os.PathLike | None = None,
    verify: bool = False,
    seed: int = 0,
    executor: Executor | str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Recommendation:
    """Rank the candidates from ten rounds of FedAvg, or from a fingerprint taken under `recipe`.

    `method="paper"` is the published rule. `catalogue` is a file of entries to add to the shipped
    ones, or a `Catalogue` to use alone. `verify` trains the shortlist, and any candidate that the
    catalogue lacks, on `executor` if given. The test set is never read.
    """
    check_choice("method", method, METHODS)
    recipe = Recipe() if recipe is None else recipe
    if verify and isinstance(federation, Fingerprint):
        raise InputError("verify trains, so it needs the federation and not just its fingerprint")
    named, selector = consult(catalogue, candidates, recipe, method, strangers=verify)
    found, suited = federation, recipe
    if not isinstance(found, Fingerprint):
        chosen_on = dataclasses.replace(found, validation=True)
        suited = found.resolve(recipe)
        found = fingerprint(
            chosen_on, recipe, 10, METHODS[method][1], seed, device=device, progress=progress
        )
    query = found, suited.settings()
    closeness, entries = selector.closeness(*query), selector.catalogue_.entries
    rows = np.argsort(-closeness, kind="stable")[:NEAREST]
    nearest = Catalogue(entries[row] for row in rows).to_frame()[
        ["data", "partition", "clients", "momentum", "participation"]
    ]
    nearest = nearest.assign(
        winner=selector.gains_.idxmax(axis=1)[rows].to_numpy(), closeness=closeness[rows]
    )
    ranking = selector.rank(*query).filter(named, axis=0)
    ranking = ranking.reindex(
        [
            *ranking["gain"].sort_values(ascending=False, kind="stable").index,
            *(n for n in named if n not in ranking.index),
        ]
    )
    ranking = (
        ranking.fillna({"tied": False, "shortlisted": True})
        .astype({"tied": bool, "shortlisted": bool})
        .rename_axis("algorithm")
    )
    metric = "accuracy" if suited.metric == "auto" else suited.metric
    about = (
        named,
        recipe,
        found,
        metric,
        "similarity" if method == "paper" else "share of the vote",
    )
    answer = Recommendation(ranking, nearest, selector.doubts(*query), *about)
    if not verify or isinstance(federation, Fingerprint):
        return answer

    trials = Trials(federation, recipe, seed, executor=executor, device=device, progress=progress)
    listed = [Trial(candidate, recipe.learning_rate) for candidate in answer.shortlist]
    scores = halve(trials, listed, recipe.rounds, budget=len(listed))
    measured = pd.Series([scores[trial] for trial in listed], ranking.index[ranking["shortlisted"]])
    ranking = ranking.assign(measured=100 * measured).sort_values(
        "measured", ascending=False, kind="stable"
    )
    margins = measured.map(lambda score: trials.margin(measured.max(), score))
    ranking["tied"] = (measured.max() - measured <= margins).reindex(
        ranking.index, fill_value=False
    )
    return dataclasses.replace(answer, ranking=ranking)


def consult(
    catalogue: Catalogue | str | os.PathLike | None,
    candidates: Sequence[FedAvg | str] | None,
    recipe: Recipe,
    method: str = "forest",
    strangers: bool = True,
) -> tuple[dict[str, FedAvg], Vote]:
    """The candidates by name, and a selector fitted to those that are no `strangers` to it."""
    if not isinstance(catalogue, Catalogue):
        catalogue = _shipped() + (Catalogue.load(catalogue) if catalogue else Catalogue())
    if candidates is None:
        everywhere = [
            c for c in catalogue.candidates if all(c in e.curves for e in catalogue.entries)
        ]
        candidates = usable(everywhere, recipe)
    named = name_each(candidates, recipe)
    known = [name for name in named if name in catalogue.candidates or not strangers]
    return named, METHODS[method][0]().fit(catalogue, known or ["fedavg"])


_shipped = functools.cache(Catalogue.load)
