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

INTERVAL = (0.1, 0.9)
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

    def rank(self, fingerprint: Fingerprint, recipe: Settings) -> pd.DataFrame:
        """The candidates, best first: expected gain over FedAvg in points, and its 80% range."""
        weights, gains = self.weights(fingerprint, recipe), self.gains_
        expected = (weights @ gains).sort_values(ascending=False, kind="stable")
        best = expected.index[0]
        doubtful = bool(self.doubts(fingerprint, recipe))
        if doubtful:  # the neighbours may mislead, so every entry has a say in what could happen
            weights = (weights + 1 / len(weights)) / 2
        ranking = expected.rename_axis("algorithm").to_frame("gain")
        bounds = np.quantile(gains, INTERVAL, axis=0, weights=weights, method="inverted_cdf")
        one_vote = np.count_nonzero(weights) == 1
        for name, bound in zip(("low", "high"), bounds, strict=True):
            ranking[name] = pd.Series(np.nan if one_vote else bound, gains.columns)
        chance = weights @ gains.ge(gains[best], axis=0)
        ranking["tied"] = (expected.iloc[0] - expected < TIE_POINTS) | (chance >= TIE_CHANCE)

        def missed(names: list[str]) -> float:
            return float(weights @ (gains.max(axis=1) - gains[names].max(axis=1)))

        shortlist = list(ranking.index[ranking["tied"]])
        least = min(3 if doubtful else 1, len(ranking))
        while len(shortlist) < least or missed(shortlist) > LEFT_ON_THE_TABLE:
            others = ranking.index.drop(shortlist)
            shortlist.append(min(others, key=lambda name: missed([*shortlist, name])))
        return ranking.assign(shortlisted=ranking.index.isin(shortlist))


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

    forest = ExtraTreesRegressor(300, min_samples_split=4, max_features=0.5, random_state=0)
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
        self.features_ = pd.DataFrame([features(e.fingerprint, e.recipe) for e in entries])
        self.traits_ = pd.DataFrame([traits(e.recipe) for e in entries], dtype=object)
        return self

    def forest(self, columns: Sequence[str]) -> tuple:
        """The forest on these features, and each entry's leaves in it."""
        # Capped, so that the trees tell winners apart and not degrees of disaster.
        regrets = self.gains_.rsub(self.gains_.max(axis=1), axis=0).clip(upper=REGRET_CAP)
        tables = self.features_[list(columns)], regrets
        return _grow(*(tuple(map(tuple, table.to_numpy().tolist())) for table in tables))

    def weights(self, fingerprint: Fingerprint, recipe: Settings) -> np.ndarray:
        query = pd.Series(features(fingerprint, recipe)).dropna()
        forest, leaves = self.forest(list(query.index))
        point = query.to_numpy(np.float32)[None]
        shared = leaves == np.concatenate([tree.tree_.apply(point) for tree in forest.estimators_])
        return (shared / shared.sum(0)).mean(1)

    def doubts(self, fingerprint: Fingerprint, recipe: Settings) -> list[str]:
        doubts = [
            f"no entry has {name} {value}"
            for name, value in traits(recipe).items()
            if value not in list(self.traits_[name])
        ]
        query = pd.Series(features(fingerprint, recipe)).dropna()
        known = self.features_[query.index]
        margin = RANGE_MARGIN * (known.max() - known.min())
        outside = {"lower": query < known.min() - margin, "higher": query > known.max() + margin}
        for side, flags in outside.items():
            doubts += [f"{name} is far {side} than in any entry" for name in query.index[flags]]
        if not doubts and len(known) > 1:
            points = (pd.concat([known, query.to_frame().T]) / known.std().replace(0, 1)).to_numpy()
            distances = np.sort(np.linalg.norm(points[:, None] - points[:-1], axis=2))
            if distances[-1, 0] > distances[:-1, 1].max():
                doubts.append("it lies further from every entry than any entry does from the rest")
        return doubts
