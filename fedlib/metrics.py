"""How answers are scored. Each metric runs from 0 to 1, and equals scikit-learn's."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auc": "AUC"}
SCORED_ROUNDS = 5
Z = 1.96
UNEVEN_FROM = 2  # the largest class over the smallest
IMAGINED = {"accuracy": 2, "balanced_accuracy": 3, "auc": 1.5, "loss": 6}  # set by simulation
Interval = tuple[float, float, float]  # a value, and the low and high ends of its interval


def default_metric(labels: np.ndarray) -> str:
    counts = np.bincount(labels)
    return "balanced_accuracy" if counts.max() > UNEVEN_FROM * counts.min() else "accuracy"


def score(curve: Iterable[float | None]) -> float:
    """A run's score: the mean of those of its last five rounds that were scored."""
    last = np.array(list(curve)[-SCORED_ROUNDS:], float)
    return math.nan if np.isnan(last).all() else float(np.nanmean(last))


def sample_weights(labels: np.ndarray, metric: str) -> np.ndarray:
    """What each right answer adds: the same for accuracy, or else the same for each class."""
    if metric == "accuracy":
        return np.full(len(labels), 1 / len(labels))
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


class Ranking(NamedTuple):
    """How many samples of a class, and how many others, got each log-probability of that class."""

    levels: np.ndarray  # ascending
    members: np.ndarray
    others: np.ndarray


class Tally(NamedTuple):
    """All that the metrics need of a client's samples: counts and a sum."""

    samples: np.ndarray  # of each class
    right: np.ndarray
    loss: float
    rankings: list[Ranking]  # one for each class, where the metric is the AUC


def decide(predictions: np.ndarray, prior: np.ndarray | None) -> np.ndarray:
    """Each sample's class, from log-probabilities: the likeliest, or the likeliest for its `prior`.

    The first is best for accuracy, and the second for balanced accuracy.
    """
    return (predictions if prior is None else predictions - np.log(prior)).argmax(1)


def tally(
    labels: np.ndarray, predictions: np.ndarray, metric: str, prior: np.ndarray | None = None
) -> Tally:
    """`predictions` are log-probabilities, samples × classes."""
    classes = predictions.shape[1]
    ranked = range(classes if metric == "auc" else 0)
    return Tally(
        samples=np.bincount(labels, minlength=classes),
        right=np.bincount(labels[decide(predictions, prior) == labels], minlength=classes),
        loss=-float(predictions[np.arange(len(labels)), labels].sum(dtype=float)),
        rankings=[_ranking(predictions[:, c], labels == c, labels != c) for c in ranked],
    )


def merge(tallies: Sequence[Tally]) -> Tally:
    samples, right, losses, rankings = zip(*tallies, strict=True)
    of_each_class = zip(*rankings, strict=True)
    merged = [_ranking(*map(np.concatenate, zip(*own, strict=True))) for own in of_each_class]
    return Tally(np.sum(samples, 0), np.sum(right, 0), sum(losses), merged)


def measure(tally: Tally) -> dict[str, float]:
    """Both accuracies and the loss, with the AUC if it was tallied. Of no samples, nothing."""
    present = tally.samples > 0
    if not present.any():
        return {}
    measured = {
        "accuracy": float(tally.right.sum() / tally.samples.sum()),
        "balanced_accuracy": float(np.mean(tally.right[present] / tally.samples[present])),
        "loss": float(tally.loss / tally.samples.sum()),
    }
    if tally.rankings:  # the mean over the classes present, of each against the rest
        areas = [_area(r) for r in tally.rankings if r.members.any() and r.others.any()]
        measured["auc"] = float(np.mean(areas)) if areas else math.nan
    return measured


def _ranking(values: np.ndarray, members: np.ndarray, others: np.ndarray) -> Ranking:
    levels, places = np.unique(values, return_inverse=True)
    return Ranking(levels, np.bincount(places, members), np.bincount(places, others))


def _area(ranking: Ranking) -> float:
    beaten = ranking.others.cumsum() - ranking.others / 2
    return ranking.members @ beaten / (ranking.members.sum() * ranking.others.sum())


class Estimate(NamedTuple):
    """A metric or the "loss", measured on some samples."""

    metric: str
    value: float
    influences: np.ndarray  # how far each sample moves it: their squares add up to its variance
    samples: float  # as many evenly weighted ones would give it as precisely

    def interval(self) -> Interval:
        """A metric, and Wilson's 95% interval."""
        spread = max(0, self.value * (1 - self.value))
        variance = self.influences @ self.influences
        # The few members of a rare class can agree by chance, and so hide the variance.
        samples = min(self.samples, spread / variance) if variance > 1e-15 else self.samples
        centre = (self.value * samples + Z**2 / 2) / (samples + Z**2)
        half = Z * math.sqrt(spread * samples + Z**2 / 4) / (samples + Z**2)
        return self.value, float(centre - half), float(centre + half)

    def lead_over(self, other: "Estimate") -> Interval:
        """How much better it is than another model's on the same samples, with a 95% interval."""
        differences = self.influences - other.influences
        # Imagined disagreements keep a handful of agreeing answers from seeming certain.
        floor = IMAGINED[self.metric] / self.samples**2
        half = Z * math.sqrt(differences @ differences + floor)
        lead = self.value - other.value
        if self.metric == "loss":
            return -lead, -lead - half, -lead + half
        return lead, float(np.maximum(-1, lead - half)), float(np.minimum(1, lead + half))


def estimate(
    labels: np.ndarray, found: np.ndarray, metric: str, folds: np.ndarray | int = 0
) -> Estimate:
    """`found` are log-probabilities. Where each of the `folds` had its own model, say so."""
    samples = _effective_n(np.bincount(labels), metric)
    if metric == "auc":
        folds = np.broadcast_to(folds, len(labels))
        samples = min(samples, _ranked_n(labels, folds))
        return Estimate(metric, *_auc(labels, found, folds), samples)
    if metric == "loss":
        losses = -found[np.arange(len(labels)), labels].astype(float)
        return Estimate(metric, losses.mean(), (losses - losses.mean()) / samples, samples)
    right = found.argmax(1) == labels
    weights = sample_weights(labels, metric)
    groups = np.zeros_like(labels) if metric == "accuracy" else labels
    usual = np.bincount(groups, right) / np.maximum(1, np.bincount(groups))
    return Estimate(metric, float(weights @ right), weights * (right - usual[groups]), samples)


def _auc(labels: np.ndarray, found: np.ndarray, folds: np.ndarray) -> tuple[float, np.ndarray]:
    """With DeLong's influences. Only samples of one fold are ranked against each other.

    A model that holds out more of a class learns a lower rate of it, so across folds a model that
    knows nothing would score under a half.
    """
    areas, influences = [], []
    for label in np.unique(labels):
        wins, pairs = np.zeros((2, len(labels)))
        for side, sign in ((labels == label, 1), (labels != label, -1)):
            ranks = np.unique(sign * found[:, label], return_inverse=True)[1]
            starts = folds[side] * len(labels)  # each fold's ranks get a range of their own
            others = np.sort((folds * len(labels) + ranks)[~side])
            own, before = starts + ranks[side], others.searchsorted(starts)
            wins[side] = (others.searchsorted(own) + others.searchsorted(own, "right")) / 2 - before
            pairs[side] = others.searchsorted(starts + len(labels)) - before
        if pairs.any():
            areas.append(wins.sum() / pairs.sum())
            influences.append(2 * (wins - areas[-1] * pairs) / pairs.sum())
    if not areas:
        return math.nan, np.full(len(labels), math.nan)
    return float(np.mean(areas)), np.mean(influences, 0)


def _effective_n(class_counts: np.ndarray, metric: str) -> float:
    """How many evenly weighted samples would give the metric as precisely."""
    counts = class_counts[class_counts > 0]
    if metric in ("accuracy", "loss"):
        return counts.sum()
    balanced = len(counts) ** 2 / (1 / counts).sum()
    return 0.75 * balanced if metric == "auc" else balanced  # exact for a model that guesses


def _ranked_n(labels: np.ndarray, folds: np.ndarray) -> float:
    """Only folds of several classes rank anything, and a handful of rows make fewer pairs still."""
    counts = np.array(
        [np.bincount(labels[folds == k], minlength=labels.max() + 1) for k in np.unique(folds)]
    )
    mixed = counts[np.count_nonzero(counts, axis=1) > 1]
    if not len(mixed):
        return math.inf  # there is no AUC
    pairs = (mixed * (mixed.sum(1, keepdims=True) - mixed)).sum(0)
    return min(sum(_effective_n(own, "auc") for own in mixed), pairs[pairs > 0].min())


def interval(labels: np.ndarray, found: np.ndarray, metric: str) -> Interval:
    """The metric, and its 95% interval."""
    return estimate(labels, found, metric).interval()


def margin(first: float, second: float, class_counts: np.ndarray, metric: str) -> float:
    """Half the 95% interval of two scores' difference, where only the scores are known.

    It is Agresti and Caffo's, which takes two models' errors to be independent. They seldom are,
    so it errs on the wide side.
    """
    samples = _effective_n(class_counts, metric)
    shares = (np.array([first, second]) * samples + 1) / (samples + 2)
    return Z * math.sqrt((shares * (1 - shares)).sum() / (samples + 2))
