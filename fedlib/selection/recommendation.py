"""Which algorithm for this federation?"""

import dataclasses
import functools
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
from fedlib.errors import InputError, check_choice
from fedlib.recipe import Recipe
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.cataloguing import usable
from fedlib.selection.fingerprints import Fingerprint, resolve_plainly
from fedlib.selection.report import Report
from fedlib.selection.selectors import PaperSelector, Selector, Vote
from fedlib.selection.trials import Trial, Trials, name_each, refuse_private

METHODS: dict[str, Callable[[], Vote]] = {"forest": Selector, "paper": PaperSelector}
NEAREST = 3
NEAREST_COLUMNS = ["data", "partition", "clients", "momentum", "participation"]


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation(Report):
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
    closeness_is: str
    federation: Federation | None = None

    @property
    def verified(self) -> bool:
        return "measured" in self.ranking

    @property
    def algorithm(self) -> FedAvg:  # type: ignore[override]
        return self.candidates[self.ranking.index[0]]

    @property
    def ties(self) -> list[str]:
        """The candidates that cannot be told from the first."""
        return list(self.ranking.index[self.ranking["tied"]][1:])

    @property
    def shortlist(self) -> list[FedAvg]:
        return [self.candidates[name] for name in self.ranking.index[self.ranking["shortlisted"]]]

    @property
    def verdict(self) -> str:  # type: ignore[override]
        best = self.ranking.index[0]
        if self.doubts and not self.verified:
            shortlist = _listed([best, *self.ties], "and")
            return f"Unlike the catalogue: {'; '.join(self.doubts)}. Try {shortlist}."
        if self.verified and self.ties:
            return f"Measured: a tie between {_listed([best, *self.ties], 'and')}."
        if self.verified and len(self.shortlist) > 1:
            return f"Measured: {best} is the best of the {len(self.shortlist)} that were trained."
        if self.ties:
            return (
                f"Expected: {best} is the best guess, but {_listed(self.ties, 'or')} may beat it."
            )
        return f"Expected: {best} is best."

    def _tuned(self) -> dict[str, Any]:
        is_for_mlp = self.recipe.model_name == "mlp"  # which a table does not get unless named
        return {"model": "mlp"} if is_for_mlp else {}

    def _details(self) -> dict[str, Any]:
        return {
            "ties": self.ties,
            "shortlist": [algorithms.label(candidate) for candidate in self.shortlist],
            "doubts": self.doubts,
            "verified": self.verified,
            "ranking": self.ranking.reset_index().round(3),
            "nearest": self.nearest.round(3),
        }

    def _tables(self) -> dict[str, pd.DataFrame]:
        ranking = self.ranking
        spans = [f"{r.low:+z.1f} to {r.high:+z.1f}" for r in ranking.itertuples()]
        shown = pd.DataFrame({"gain": ranking["gain"].map("{:+z.1f}".format), "80% range": spans})
        shown["shortlist"] = ranking["shortlisted"].map({True: "yes", False: ""})
        shown[ranking["gain"].isna()] = "unknown", "", "yes"
        if self.verified:
            measured = ranking["measured"].map("{:.1f}%".format)
            shown["on validation data"] = measured.replace("nan%", "")
        if ranking["low"].isna().all():
            del shown["80% range"]
        caveat = ", on federations unlike this one" if self.doubts else ""
        nearest = self.nearest.round(2).rename(columns={"closeness": self.closeness_is})
        return {
            f"Points of {metrics.NAMES[self.metric]} over FedAvg{caveat}": shown.reset_index(),
            "Nearest known federations": nearest,
        }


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
    replay: bool | None = None,
    progress: bool = True,
) -> Recommendation:
    """Rank the candidates from ten rounds of FedAvg, or from a fingerprint taken under `recipe`.

    `method="paper"` is the published rule. `catalogue` is a file of entries to add to the shipped
    ones, or a `Catalogue` to use alone. `verify` trains the shortlist, and any candidate that the
    catalogue lacks. All training is recorded in the cache folder, and done on `executor` if given.
    The test set is never read.
    """
    check_choice("method", method, METHODS)
    if isinstance(federation, Fingerprint):
        if verify:
            raise InputError("verify trains, so it needs the federation, not just its fingerprint")
        sizes = federation.sizes
        recipe = (recipe or Recipe()).resolved("cnn", "accuracy", sizes.sum(), len(sizes))
        named, selector = consult(catalogue, candidates, recipe, method, strangers=False)
        return _expected(federation, recipe, named, selector)
    recipe = resolve_plainly(federation, recipe)
    named, selector = consult(catalogue, candidates, recipe, method, strangers=verify)
    options = {"executor": executor, "device": device, "replay": replay, "progress": progress}
    with Trials(federation, recipe, seed, None, **options) as trials:
        answer = _expected(trials.fingerprint(selector.subsets), recipe, named, selector)
        ranking = _verified(answer, trials) if verify else answer.ranking
    return dataclasses.replace(answer, ranking=ranking, federation=federation)


def _listed(names: Sequence[str], conjunction: str) -> str:
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _expected(
    fingerprint: Fingerprint, recipe: Recipe, named: dict[str, FedAvg], selector: Vote
) -> Recommendation:
    query = (fingerprint, recipe.settings())
    closeness = selector.closeness(*query)
    known = selector.catalogue_.to_frame()[NEAREST_COLUMNS]
    known = known.assign(winner=selector.gains_.idxmax(axis=1), closeness=closeness)
    ranking = selector.rank(*query)
    ranked = [name for name in ranking.index if name in named]
    ranking = ranking.reindex(list(dict.fromkeys([*ranked, *named])))
    shortlisted = ranking["shortlisted"].ne(False)  # what the catalogue lacks must be trained
    return Recommendation(
        ranking=ranking.assign(shortlisted=shortlisted, tied=shortlisted),
        nearest=known.nlargest(NEAREST, "closeness").reset_index(drop=True),
        doubts=selector.doubts(*query),
        candidates=named,
        recipe=recipe,
        fingerprint=fingerprint,
        closeness_is=selector.closeness_is,
    )


def _verified(answer: Recommendation, trials: Trials) -> pd.DataFrame:
    """By validation score. The ties reach down to the last that may be as good as the first."""
    names = answer.ranking.index[answer.ranking["shortlisted"]]
    listed = {name: Trial(answer.candidates[name], answer.recipe.learning_rate) for name in names}
    trials(list(listed.values()), answer.recipe.rounds)
    found = {name: trials.finished[t] for name, t in listed.items() if t in trials.finalists()}
    measured = pd.Series({name: 100 * evidence.score for name, evidence in found.items()})
    ranking = answer.ranking.assign(measured=measured.reindex(names, fill_value=0))
    ranking = ranking.sort_values("measured", ascending=False, kind="stable")
    best = found[measured.idxmax()]
    leads = {name: best.lead_over(other, len(found)) for name, other in found.items()}
    close = [name in leads and leads[name].low <= 0 for name in ranking.index]
    return ranking.assign(tied=np.logical_or.accumulate(close[::-1])[::-1])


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
        tried = [entry.curves for entry in catalogue.entries]
        everywhere = [name for name in catalogue.candidates if all(name in of for of in tried)]
        candidates = usable(everywhere, recipe)
    named = name_each(candidates, recipe)
    if strangers:
        refuse_private(named.values())
    known = [name for name in named if name in catalogue.candidates or not strangers]
    return named, METHODS[method]().fit(catalogue, known or ["fedavg"])


_shipped = functools.cache(Catalogue.load)
