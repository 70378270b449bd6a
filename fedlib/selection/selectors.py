"""Two ways to choose an algorithm. Each weighs the known federations, whose results then vote."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from fedlib.errors import InputError
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.features import Settings, features, traits
from fedlib.selection.fingerprints import Fingerprint, similarity

TREES = 300
# Set so that the ranges hold about 80% of the gains in groups held out from the catalogue.
RANGE_LEVEL, WIDENING = 0.12, 0.15
LEFT_ON_THE_TABLE = 0.5  # points that a shortlist may be expected to miss
RANGE_MARGIN = 0.25
REGRET_CAP = 10
Rows = tuple[tuple[float, ...], ...]  # a table that can be a cache's key


class Vote(ABC):
    """The known federations vote with their results. A selector says how much each one counts."""

    subsets: int  # the paper's τ, for the query's fingerprint
    closeness_is: str

    def fit(self, catalogue: Catalogue, candidates: Sequence[str] | None = None) -> Self:
        """Learn from the entries that have tried FedAvg and all the `candidates`."""
        self.candidates_ = list(catalogue.candidates if candidates is None else candidates)
        needed = {"fedavg", *self.candidates_}
        self.catalogue_ = Catalogue(e for e in catalogue.entries if needed <= e.curves.keys())
        if not self.candidates_ or not self.catalogue_.entries:
            raise InputError(
                f"no catalogue entry has tried the candidates {self.candidates_}; choose from "
                f"{', '.join(catalogue.candidates)}, add entries of your own, or "
                "have them trained with verify or search"
            )
        scores = self.catalogue_.scores()
        self.gains_ = scores[self.candidates_].sub(scores["fedavg"], axis=0)
        return self

    @abstractmethod
    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        """Each entry's share of the vote."""

    def closeness(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        return self.weights(fingerprint, recipe)

    def doubts(self, fingerprint: Fingerprint, recipe: Settings) -> list[str]:
        """How the query is unlike every entry."""
        return []

    def predict(self, fingerprint: Fingerprint, recipe: Settings) -> str:
        return str((self.weights(fingerprint, recipe) @ self.gains_).idxmax())

    def still_to_gain(self, fingerprint: Fingerprint, recipe: Settings, done: float) -> pd.Series:
        """The points that each candidate usually gains on FedAvg after this share of the rounds."""

        def so_far(curve: list[float] | None) -> float:
            return 100 * (curve[math.ceil(done * len(curve)) - 1] or 0) if curve else 0.0

        names = ("fedavg", *self.candidates_)
        early = np.array([[so_far(e.curves[n]) for n in names] for e in self.catalogue_.entries])
        later = (self.gains_ - (early[:, 1:] - early[:, :1])).clip(-REGRET_CAP, REGRET_CAP)
        return self.weights(fingerprint, recipe) @ later

    def bounds(self, weights: np.ndarray, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        """The ends of each candidate's 80% range. One entry's vote gives none."""
        return np.full((2, len(self.candidates_)), np.nan)

    def rank(self, fingerprint: Fingerprint, recipe: Settings) -> pd.DataFrame:
        """The candidates, best first: expected gain over FedAvg in points, and its 80% range.

        The shortlist runs down from the top until its best is expected to be within
        `LEFT_ON_THE_TABLE` of the best of all.
        """
        weights = self.weights(fingerprint, recipe)
        gains = self.gains_.to_numpy()
        expected = weights @ gains
        order = np.argsort(-expected, kind="stable")
        least = 1
        if self.doubts(fingerprint, recipe):  # the neighbours may mislead, so every entry has a say
            weights = (weights + 1 / len(weights)) / 2
            least = 3
        best_so_far = weights @ np.maximum.accumulate(gains[:, order], axis=1)
        too_short = int((best_so_far[-1] - best_so_far > LEFT_ON_THE_TABLE).sum())
        low, high = self.bounds(weights, fingerprint, recipe)
        index = pd.Index(self.candidates_, name="algorithm")
        ranking = pd.DataFrame({"gain": expected, "low": low, "high": high}, index).iloc[order]
        return ranking.assign(shortlisted=np.arange(len(order)) < max(least, too_short + 1))


class PaperSelector(Vote):
    """The winner of the known federation whose U is most similar, whatever its recipe."""

    subsets = 100
    closeness_is = "similarity"

    def closeness(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        length = len(fingerprint.variances)
        known = [entry.fingerprint.variances[:length] for entry in self.catalogue_.entries]
        return np.array([similarity(fingerprint, other) if other.any() else 0 for other in known])

    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        closeness = self.closeness(fingerprint, recipe)
        return (np.arange(len(closeness)) == closeness.argmax()).astype(float)


class View:
    """The catalogue as seen through the features that a query has."""

    def __init__(self, features: Rows, regrets: Rows) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        self.known = np.array(features)  # entries × features
        forest = ExtraTreesRegressor(TREES, min_samples_split=4, max_features=0.5, random_state=0)
        self.forest = forest.fit(self.known, regrets if len(regrets[0]) > 1 else np.ravel(regrets))
        self.leaves = forest.apply(self.known)  # entries × trees
        deviations = self.known.std(0)
        self.unit = np.where(deviations > 0, deviations, 1)
        apart = np.linalg.norm((self.known[:, None] - self.known) / self.unit, axis=2)
        np.fill_diagonal(apart, np.inf)
        self.widest_gap = np.nanmax(apart.min(1))  # between an entry and its nearest neighbour


_view_of = functools.lru_cache(8)(View)


def _rows(table: pd.DataFrame) -> Rows:
    return tuple(map(tuple, table.to_numpy().tolist()))


class Selector(Vote):
    """A known federation counts as often as it shares a leaf with the query in a random forest.

    The trees are grown to separate federations on which different candidates do well, from the
    recipe and the fingerprint's `features`.
    """

    subsets = 20  # it reads mostly means, which settle sooner than variances
    closeness_is = "share of the vote"

    def fit(self, catalogue: Catalogue, candidates: Sequence[str] | None = None) -> Self:
        super().fit(catalogue, candidates)
        entries = self.catalogue_.entries
        self.features_ = pd.DataFrame([entry.features for entry in entries])
        self.traits_ = {pair for entry in entries for pair in traits(entry.recipe).items()}
        # Capped, so that the trees tell winners apart and not degrees of disaster.
        self.regrets_ = self.gains_.rsub(self.gains_.max(axis=1), axis=0).clip(upper=REGRET_CAP)
        return self

    def _place(self, fingerprint: Fingerprint, recipe: Settings) -> tuple[dict[str, float], View]:
        query = {k: v for k, v in features(fingerprint, recipe).items() if not math.isnan(v)}
        return query, _view_of(_rows(self.features_[list(query)]), _rows(self.regrets_))

    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        query, view = self._place(fingerprint, recipe)
        point = np.array([list(query.values())], np.float32)
        leaves = np.concatenate([tree.tree_.apply(point) for tree in view.forest.estimators_])
        shared = view.leaves == leaves
        return (shared / shared.sum(0)).mean(1)

    def distance(self, fingerprint: Fingerprint, recipe: Settings) -> float:
        """To the nearest entry, in the features' deviations."""
        query, view = self._place(fingerprint, recipe)
        return np.linalg.norm((view.known - list(query.values())) / view.unit, axis=1).min()

    def bounds(self, weights: np.ndarray, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        """The voters' quantiles, pushed apart the further the query lies from them all."""
        levels = (RANGE_LEVEL, 1 - RANGE_LEVEL)
        gains = self.gains_.to_numpy()
        low, high = np.quantile(gains, levels, axis=0, weights=weights, method="inverted_cdf")
        pad = WIDENING * max(0, self.distance(fingerprint, recipe) - 1) * (high - low)
        return np.clip([low - pad, high + pad], -100, 100)

    def doubts(self, fingerprint: Fingerprint, recipe: Settings) -> list[str]:
        unmet = [trait for trait in traits(recipe).items() if trait not in self.traits_]
        doubts = [f"no entry has {name} {value}" for name, value in unmet]
        query, view = self._place(fingerprint, recipe)
        for (name, value), known in zip(query.items(), view.known.T, strict=True):
            margin = RANGE_MARGIN * np.ptp(known)
            if value < known.min() - margin:
                doubts.append(f"{name} is far lower than in any entry")
            elif value > known.max() + margin:
                doubts.append(f"{name} is far higher than in any entry")
        if not doubts and self.distance(fingerprint, recipe) > view.widest_gap:
            doubts.append("it lies further from every entry than any entry does from the rest")
        return doubts
