"""Two ways to choose an algorithm. Each weighs the known federations, whose results then vote."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from fedlib.errors import InputError
from fedlib.selection.catalogue import Catalogue
from fedlib.selection.features import Settings, features, traits
from fedlib.selection.fingerprints import Fingerprint, similarity

TREES = 300
# Set so that the ranges hold about 80% of the gains in groups held out from the catalogue.
RANGE_LEVEL, WIDENING = 0.12, 0.15
TIE_POINTS = 0.5
TIE_CHANCE = 0.35
LEFT_ON_THE_TABLE = 0.25  # points that a shortlist may be expected to miss
RANGE_MARGIN = 0.25
REGRET_CAP = 10


class Vote(ABC):
    """The known federations vote with their results. A selector says how much each one counts."""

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

        entries = self.catalogue_.entries
        early = np.array(
            [[so_far(e.curves[n]) for n in ("fedavg", *self.candidates_)] for e in entries]
        )
        later = (self.gains_ - (early[:, 1:] - early[:, :1])).clip(-REGRET_CAP, REGRET_CAP)
        return self.weights(fingerprint, recipe) @ later

    def bounds(self, weights: np.ndarray, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        """The ends of each candidate's 80% range. One entry's vote gives none."""
        return np.full((2, len(self.candidates_)), np.nan)

    def rank(self, fingerprint: Fingerprint, recipe: Settings) -> pd.DataFrame:
        """The candidates, best first: expected gain over FedAvg in points, and its 80% range."""
        weights, gains = self.weights(fingerprint, recipe), self.gains_.to_numpy()
        expected = weights @ gains
        order = np.argsort(-expected, kind="stable")
        doubtful = bool(self.doubts(fingerprint, recipe))
        if doubtful:  # the neighbours may mislead, so every entry has a say in what could happen
            weights = (weights + 1 / len(weights)) / 2
        chance = weights @ (gains >= gains[:, order[:1]])
        tied = (expected.max() - expected < TIE_POINTS) | (chance >= TIE_CHANCE)

        def missed(places: list[int]) -> float:
            return float(weights @ (gains.max(1) - gains[:, places].max(1)))

        shortlist, least = np.flatnonzero(tied).tolist(), min(3 if doubtful else 1, len(order))
        while len(shortlist) < least or missed(shortlist) > LEFT_ON_THE_TABLE:
            others = (place for place in order if place not in shortlist)
            shortlist.append(min(others, key=lambda place: missed([*shortlist, place])))
        low, high = self.bounds(weights, fingerprint, recipe)
        columns = {"gain": expected, "low": low, "high": high, "tied": tied}
        columns["shortlisted"] = np.isin(np.arange(len(order)), shortlist)
        return pd.DataFrame(columns, pd.Index(self.candidates_, name="algorithm")).iloc[order]


class PaperSelector(Vote):
    """The winner of the known federation whose U is most similar, whatever its recipe."""

    def closeness(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        known, length = [e.fingerprint for e in self.catalogue_.entries], len(fingerprint.variances)
        usable = [other.variances[:length].any() for other in known]
        pairs = zip(known, usable, strict=True)
        return np.array([similarity(fingerprint, other) if ok else 0 for other, ok in pairs])

    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        closeness = self.closeness(fingerprint, recipe)
        return (np.arange(len(closeness)) == closeness.argmax()).astype(float)


@functools.lru_cache(8)
def _grow(known: tuple, regrets: tuple) -> tuple:
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(TREES, min_samples_split=4, max_features=0.5, random_state=0)
    forest.fit(np.array(known), regrets if len(regrets[0]) > 1 else np.ravel(regrets))
    return forest, forest.apply(np.array(known))


class Selector(Vote):
    """A known federation counts as often as it shares a leaf with the query in a random forest.

    The trees are grown to separate federations on which different candidates do well, from the
    recipe and the fingerprint's `features`.
    """

    def fit(self, catalogue: Catalogue, candidates: Sequence[str] | None = None) -> Self:
        super().fit(catalogue, candidates)
        entries = self.catalogue_.entries
        self.features_ = pd.DataFrame([entry.features for entry in entries])
        self.traits_ = {pair for entry in entries for pair in traits(entry.recipe).items()}
        self.views_: dict[tuple[str, ...], View] = {}
        return self

    def view(self, columns: Sequence[str]) -> "View":
        if tuple(columns) not in self.views_:
            known = self.features_[list(columns)].to_numpy()
            # Capped, so that the trees tell winners apart and not degrees of disaster.
            regrets = self.gains_.rsub(self.gains_.max(axis=1), axis=0).clip(upper=REGRET_CAP)
            grown = _grow(
                *(tuple(map(tuple, table.tolist())) for table in (known, regrets.to_numpy()))
            )
            unit = np.where(known.std(0) > 0, known.std(0), 1)
            apart = np.linalg.norm((known[:, None] - known) / unit, axis=2)
            np.fill_diagonal(apart, np.inf)
            self.views_[tuple(columns)] = View(
                grown[0], grown[1], known, unit, np.nanmax(apart.min(1))
            )
        return self.views_[tuple(columns)]

    def _place(self, fingerprint: Fingerprint, recipe: Settings) -> tuple[dict[str, float], "View"]:
        query = {k: v for k, v in features(fingerprint, recipe).items() if not math.isnan(v)}
        return query, self.view(list(query))

    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        query, view = self._place(fingerprint, recipe)
        point = np.array([list(query.values())], np.float32)
        shared = view.leaves == np.concatenate(
            [t.tree_.apply(point) for t in view.forest.estimators_]
        )
        return (shared / shared.sum(0)).mean(1)

    def distance(self, fingerprint: Fingerprint, recipe: Settings) -> float:
        """To the nearest entry, in the features' deviations."""
        query, view = self._place(fingerprint, recipe)
        return np.linalg.norm((view.known - list(query.values())) / view.unit, axis=1).min()

    def bounds(self, weights: np.ndarray, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        """The voters' quantiles, pushed apart the further the query lies from them all."""
        levels, gains = (RANGE_LEVEL, 1 - RANGE_LEVEL), self.gains_.to_numpy()
        low, high = np.quantile(gains, levels, axis=0, weights=weights, method="inverted_cdf")
        pad = WIDENING * max(0, self.distance(fingerprint, recipe) - 1) * (high - low)
        return np.clip([low - pad, high + pad], -100, 100)

    def doubts(self, fingerprint: Fingerprint, recipe: Settings) -> list[str]:
        doubts = [
            f"no entry has {k} {v}" for k, v in traits(recipe).items() if (k, v) not in self.traits_
        ]
        query, view = self._place(fingerprint, recipe)
        for (name, value), low, high in zip(
            query.items(), view.known.min(0), view.known.max(0), strict=True
        ):
            if not low - RANGE_MARGIN * (high - low) <= value <= high + RANGE_MARGIN * (high - low):
                doubts.append(
                    f"{name} is far {'lower' if value < low else 'higher'} than in any entry"
                )
        if not doubts and self.distance(fingerprint, recipe) > view.loneliest:
            doubts.append("it lies further from every entry than any entry does from the rest")
        return doubts


class View(NamedTuple):
    """The catalogue as seen through the features that a query has."""

    forest: Any
    leaves: np.ndarray  # entries × trees
    known: np.ndarray  # entries × features
    unit: np.ndarray  # each feature's deviation
    loneliest: float  # the furthest, in those, that an entry lies from its nearest neighbour
