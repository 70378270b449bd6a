"""How answers are scored. Each metric runs from 0 to 1, and equals scikit-learn's."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auc": "AUC"}
SCORED_ROUNDS = 5
Z = 1.96
UNEVEN_FROM = 2  # the largest class over the smallest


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


def _with_influences(
    labels: np.ndarray, found: np.ndarray, metric: str
) -> tuple[float, np.ndarray]:
    """The metric, and how far each sample moves it. Their squares add up to its variance."""
    if metric != "auc":
        right, weights = found.argmax(1) == labels, sample_weights(labels, metric)
        groups = labels * (metric != "accuracy")
        usual = np.bincount(groups, right) / np.maximum(1, np.bincount(groups))
        return float(weights @ right), weights * (right - usual[groups])
    present, influences, areas = np.unique(labels), np.zeros(len(labels)), []
    if len(present) < 2:
        return math.nan, influences + math.nan
    for label in present:  # DeLong's placements
        for side, sign in ((labels == label, 1), (labels != label, -1)):
            own, others = sign * found[side, label], np.sort(sign * found[~side, label])
            beaten = (others.searchsorted(own) + others.searchsorted(own, "right")) / (
                2 * len(others)
            )
            influences[side] += (beaten - beaten.mean()) / (len(own) * len(present))
        areas.append(beaten.mean())
    return float(np.mean(areas)), influences


def _effective_n(class_counts: np.ndarray, metric: str) -> float:
    """How many evenly weighted samples would give the metric as precisely."""
    counts = class_counts[class_counts > 0]
    return counts.sum() if metric == "accuracy" else len(counts) ** 2 / (1 / counts).sum()


def interval(labels: np.ndarray, found: np.ndarray, metric: str) -> tuple[float, float, float]:
    """The metric, and Wilson's 95% interval."""
    value, influences = _with_influences(labels, found, metric)
    variance = influences @ influences
    samples = (
        value * (1 - value) / variance
        if variance > 1e-15
        else _effective_n(np.bincount(labels), metric)
    )
    centre = (value * samples + Z**2 / 2) / (samples + Z**2)
    half = Z * np.sqrt(max(0, value * (1 - value)) * samples + Z**2 / 4) / (samples + Z**2)
    return value, float(centre - half), float(centre + half)


def paired_interval(
    labels: np.ndarray, found: np.ndarray, other: np.ndarray, metric: str
) -> tuple[float, float, float]:
    """One model's lead over another on the same samples, and its 95% interval."""
    (first, ours), (second, theirs) = (_with_influences(labels, f, metric) for f in (found, other))
    # Two imagined disagreements keep a handful of agreeing answers from seeming certain.
    half = Z * np.sqrt(
        (ours - theirs) @ (ours - theirs) + 2 / _effective_n(np.bincount(labels), metric) ** 2
    )
    return (
        first - second,
        float(np.maximum(-1, first - second - half)),
        float(np.minimum(1, first - second + half)),
    )


def margin(first: float, second: float, class_counts: np.ndarray, metric: str) -> float:
    """Half the 95% interval of two scores' difference, where only the scores are known.

    It is Agresti and Caffo's, which takes two models' errors to be independent. They seldom are,
    so it errs on the wide side.
    """
    samples = _effective_n(class_counts, metric)
    shares = (np.array([first, second]) * samples + 1) / (samples + 2)
    return Z * math.sqrt((shares * (1 - shares)).sum() / (samples + 2))
