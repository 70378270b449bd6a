"""How answers are scored. Each metric runs from 0 to 1, and equals scikit-learn's."""

import math
from collections.abc import Iterable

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


def measure(labels: np.ndarray, log_probabilities: np.ndarray, metric: str) -> dict[str, float]:
    """Both accuracies and the loss, with the AUC if that is the `metric`."""
    right = log_probabilities.argmax(1) == labels
    found = {
        "accuracy": float(right.mean()),
        "balanced_accuracy": float(np.average(right, weights=sample_weights(labels, "balanced"))),
        "loss": -float(log_probabilities[np.arange(len(labels)), labels].mean(dtype=float)),
    }
    return found | ({"auc": auc(labels, log_probabilities)} if metric == "auc" else {})


def auc(labels: np.ndarray, log_probabilities: np.ndarray) -> float:
    """The mean over the classes present of each against the rest. NaN with only one present."""
    return _with_influences(labels, log_probabilities, "auc")[0]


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


def _worth(class_counts: np.ndarray, metric: str) -> float:
    """How many evenly weighted samples would give the metric as precisely."""
    counts = class_counts[class_counts > 0]
    return counts.sum() if metric == "accuracy" else len(counts) ** 2 / (1 / counts).sum()


def interval(labels: np.ndarray, found: np.ndarray, metric: str) -> tuple[float, float, float]:
    """The metric, and Wilson's 95% interval."""
    value, influences = _with_influences(labels, found, metric)
    variance = influences @ influences
    samples = (
        value * (1 - value) / variance if variance > 1e-15 else _worth(np.bincount(labels), metric)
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
        (ours - theirs) @ (ours - theirs) + 2 / _worth(np.bincount(labels), metric) ** 2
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
    samples = _worth(class_counts, metric)
    shares = (np.array([first, second]) * samples + 1) / (samples + 2)
    return Z * math.sqrt((shares * (1 - shares)).sum() / (samples + 2))
