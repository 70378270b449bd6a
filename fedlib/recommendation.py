"""Which algorithm for this federation?"""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import as_html
from fedlib.errors import Diverged, InputError, check_choice
from fedlib.experiments.jobs import Job
from fedlib.experiments.sweeps import sweep
from fedlib.files import cache_folder
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue, settings
from fedlib.selection.fingerprints import Fingerprint, fingerprint
from fedlib.selection.selectors import TIE_POINTS, PaperSelector, Selector

# Each selector with its τ. Ours reads mostly means, which settle with fewer subsets.
METHODS = {"forest": (Selector, 20), "paper": (PaperSelector, 100)}
NEAREST = 3


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation:
    """`ranking` has each candidate's expected gain over FedAvg in points, with its 80% range.

    `doubts` says how the query is unlike the catalogue. With any, `algorithm` is only the first
    of the `shortlist` to try. After `verify`, the ranking has a `measured` score, which decides.
    """

    ranking: pd.DataFrame
    nearest: pd.DataFrame
    doubts: list[str]
    candidates: dict[str, FedAvg]
    recipe: Recipe
    fingerprint: Fingerprint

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
        prefix = "fl." if type(self.algorithm) in algorithms.ALL else ""
        recipe = "recipe" if callable(self.recipe.model) else f"fl.{self.recipe!r}"
        return f"fl.train(federation, {prefix}{self.algorithm!r}, {recipe})"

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
        return f"{basis}: {best} is best."

    def to_json(self) -> dict[str, Any]:
        tables = {"ranking": self.ranking.reset_index(), "nearest": self.nearest}
        return {
            "algorithm": self.algorithm.name,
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
        spans = [f"{r.low:+.1f} to {r.high:+.1f}" for r in ranking.itertuples()]
        shown = pd.DataFrame({"gain": ranking["gain"].map("{:+.1f}".format), "80% range": spans})
        shown["shortlist"] = ranking["shortlisted"].map({True: "yes", False: ""})
        if self.verified:
            shown["measured"] = ranking["measured"].map("{:.1f}%".format).replace("nan%", "")
        if ranking["low"].isna().all():
            del shown["80% range"]
        caveat = ", on federations unlike this one" if self.doubts else ""
        return {
            f"Points over FedAvg{caveat}": shown.reset_index(),
            "Nearest known federations": self.nearest.round(2),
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
    ones, or a `Catalogue` to use alone. `verify` trains the shortlist, on `executor` if given.
    """
    check_choice("method", method, METHODS)
    kind, max_subsets = METHODS[method]
    recipe = Recipe() if recipe is None else recipe
    if verify and isinstance(federation, Fingerprint):
        raise InputError("verify trains, so it needs the federation and not just its fingerprint")
    if not isinstance(catalogue, Catalogue):
        catalogue = Catalogue.load() + (Catalogue.load(catalogue) if catalogue else Catalogue())
    if candidates is None:
        candidates = [c for c in catalogue.candidates if catalogue.scores()[c].notna().all()]
    named = {algorithms.label(a): a for a in map(algorithms.resolve, candidates)}
    selector = kind().fit(catalogue, list(named))

    found = federation
    if not isinstance(found, Fingerprint):
        found = fingerprint(found, recipe, 10, max_subsets, seed, device=device, progress=progress)
    query = found, settings(recipe)
    known = selector.catalogue_.to_frame().assign(closeness=selector.closeness(*query))
    known["winner"] = selector.gains_.idxmax(axis=1)
    columns = ["data", "partition", "clients", "momentum", "participation", "winner", "closeness"]
    nearest = known.nlargest(NEAREST, "closeness")[columns].reset_index(drop=True)
    ranking, doubts = selector.rank(*query), selector.doubts(*query)
    answer = Recommendation(ranking, nearest, doubts, named, recipe, found)
    if not verify or isinstance(federation, Fingerprint):
        return answer

    jobs = [Job(federation, candidate, recipe, seed) for candidate in answer.shortlist]
    runs = sweep(
        jobs, cache_folder() / "results", executor=executor, device=device, progress=progress
    )
    if (runs["status"] == "failed").any():
        raise InputError(runs["error"][runs["status"] == "failed"].iloc[0])
    if (runs["status"] == "diverged").all():
        raise Diverged(runs["error"].iloc[0])
    measured = 100 * runs["score"].fillna(0).set_axis(ranking.index[ranking["shortlisted"]])
    ranking = ranking.assign(measured=measured).sort_values(
        "measured", ascending=False, kind="stable"
    )
    ranking["tied"] = measured.max() - ranking["measured"] < TIE_POINTS
    return dataclasses.replace(answer, ranking=ranking)
