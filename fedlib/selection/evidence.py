"""What validation samples say of two models: which is better, by how much, and how surely."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special, stats

from fedlib import metrics

CLEAR = 2  # standard errors
SCALES = (0, *np.geomspace(1 / 16, 8, 15))  # of the logits: the inverses of temperatures
Name = TypeVar("Name", bound=Hashable)


class Lead(NamedTuple):
    """In the metric, with the ends of a 95% interval."""

    lead: float
    low: float
    high: float


def mark(
    labels: np.ndarray, predictions: np.ndarray, metric: str, prior: np.ndarray | None
) -> np.ndarray:
    """Rows of marks: each sample's credit towards the metric, then its log loss at each scale."""
    logits = predictions.astype(float) - (0 if prior is None else np.log(prior))
    samples = np.arange(len(labels))
    losses = [-special.log_softmax(scale * logits, 1)[samples, labels] for scale in SCALES]
    credits = _placements(labels, logits) if metric == "auc" else logits.argmax(1) == labels
    return np.array([credits, *losses])


def _placements(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The share of the other classes' samples that each sample outranks for its own class."""
    shares = np.full(len(labels), 0.5)
    for label in np.unique(labels):
        own = labels == label
        if not own.all():
            beaten = stats.rankdata(logits[:, label])[own] - stats.rankdata(logits[own, label])
            shares[own] = beaten / (~own).sum()
    return shares


class Evidence:
    """A model's `marks` on samples that it never trained on. A person's samples share a group.

    Its loss is taken at the scale of the logits that suits it best. Otherwise the loss would
    favour a timid model over one that is right more often.
    """

    def __init__(
        self, metric: str, labels: np.ndarray, groups: np.ndarray, marks: np.ndarray
    ) -> None:
        self.metric = metric
        self.groups = groups
        self.weights = metrics.sample_weights(labels, metric)
        self.loss_weights = self.weights
        if metric == "auc":  # its logits are not corrected for the classes' shares
            self.loss_weights = metrics.sample_weights(labels, "accuracy")
        self.credits = marks[0]
        self.losses = min(marks[1:], key=self.loss_weights.dot)
        self.score = float(self.weights @ self.credits)
        self.loss = float(self.loss_weights @ self.losses)

    def clearly_beats(self, other: "Evidence") -> bool:
        """The loss can show a lead that the metric is too noisy to. The metric must still agree."""
        error = np.sqrt(self._variance(other.losses - self.losses, self.loss_weights))
        return self.score > other.score and other.loss - self.loss > CLEAR * error

    def lead_over(self, other: "Evidence", comparisons: int) -> Lead:
        """Paired. It holds for all of so many `comparisons` at once, and so for the best."""
        variance = self._variance(self.credits - other.credits, self.weights)
        # Two imagined disagreements keep a handful of agreeing answers from seeming certain.
        variance += 2 * self.weights.max() ** 2
        if self.metric == "auc":  # a sample also moves the placements of the other classes
            variance *= 4
        half = float(stats.norm.isf(0.025 / comparisons) * np.sqrt(variance))
        lead = self.score - other.score
        return Lead(lead, max(-1, lead - half), min(1, lead + half))

    def _variance(self, differences: np.ndarray, weights: np.ndarray) -> float:
        influences = weights * (differences - weights @ differences)
        return float(np.square(np.bincount(self.groups, influences)).sum())


def choose(finalists: Mapping[Name, Evidence], own: Name) -> Name:
    """The user's `own` settings, unless some others clearly beat them, or they diverged."""
    rivals = [
        name
        for name, evidence in finalists.items()
        if own not in finalists or evidence.clearly_beats(finalists[own])
    ]
    return max(rivals, key=lambda name: finalists[name].score, default=own)
