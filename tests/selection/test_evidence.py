"""The search's choice and its interval, in simulations where each trial's true score is known."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import fedlib as fl
from fedlib import metrics
from fedlib.selection.evidence import Evidence, mark
from fedlib.selection.halving import Halving
from fedlib.selection.searching import conclude
from fedlib.selection.trials import at_each_rate

TRIALS = at_each_rate([fl.FedAvg(), fl.Scaffold(), fl.FedNova(), fl.FedBN()], fl.Recipe())
OWN = TRIALS[0]
REPEATS = 100


def simulated_search(rng, metric, people, positives, visits, spread):
    """The verdict, and each trial's true score. Models err on much the same people."""
    labels = np.repeat(np.arange(people) < positives, visits).astype(int)
    groups = np.repeat(np.arange(people), visits)
    hardness = rng.normal(size=people)
    truth, evidence = {}, {}

    def train(trials, rounds):
        for trial in [trial for trial in trials if trial not in evidence]:
            skill = 0.8 + spread * rng.normal()
            margins = skill + 0.8 * hardness + 0.6 * rng.normal(size=people)
            logits = np.c_[np.zeros(len(labels)), (2 * labels - 1) * margins[groups]]
            marks = mark(labels, special.log_softmax(logits, 1), metric, None)
            evidence[trial] = Evidence(metric, labels, groups, marks)
            truth[str(trial)] = 100 * stats.norm.cdf(skill * (2**0.5 if metric == "auc" else 1))
        return [[evidence[trial].score] * rounds for trial in trials]

    halving = Halving(train, 9, 6, kinds=[lambda trial: trial.algorithm != OWN.algorithm])
    halving.run(TRIALS)
    finalists = {trial: evidence[trial] for trial in evidence if halving.given[trial] == 9}
    return conclude(finalists, OWN, len(evidence))[2], truth


@pytest.mark.parametrize(
    "case",
    [
        ("accuracy", 200, 100, 1, 0),  # the winner's curse at its worst: all trials are equal
        ("accuracy", 60, 30, 6, 0.15),
        ("balanced_accuracy", 200, 10, 1, 0.15),
        ("auc", 100, 20, 1, 0.15),
    ],
)
def test_the_printed_interval_covers_although_the_best_of_many_is_chosen(case):
    rng = np.random.default_rng(0)
    covered, kept = [], []
    for _ in range(REPEATS):
        verdict, truth = simulated_search(rng, *case)
        named = re.findall(r"\w+ at learning rate [\d.e-]*\d", verdict)
        kept.append(verdict.startswith("Keep"))
        ahead, behind = named[::-1] if kept[-1] else [*named, str(OWN)][:2]
        low, high = map(float, re.search(r"interval (\S+) to ([-+.\d]+)", verdict).groups())
        covered.append(low <= truth[ahead] - truth[behind] <= high)
    assert np.mean(covered) >= 0.9
    if case[-1] == 0:
        assert np.mean(kept) > 0.75
    else:
        assert np.mean(kept) < 0.9


@pytest.mark.parametrize("metric", metrics.NAMES)
def test_credits_add_up_to_the_metric_and_confidence_does_not_move_the_loss(metric):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    logits = rng.normal(size=(200, 3)) + np.eye(3)[labels]
    timid, bold = (
        Evidence(metric, labels, np.arange(200), mark(labels, scaled, metric, None))
        for scaled in (special.log_softmax(logits, 1), special.log_softmax(8 * logits, 1))
    )
    right = logits.argmax(1) == labels
    expected = {
        "accuracy": right.mean(),
        "balanced_accuracy": np.mean([right[labels == label].mean() for label in range(3)]),
        "auc": roc_auc_score(labels, special.softmax(logits, 1), multi_class="ovr"),
    }
    assert timid.score == pytest.approx(expected[metric])
    assert bold.loss == pytest.approx(timid.loss, abs=1e-4)


@pytest.mark.parametrize(("mended", "is_chosen"), [(3, False), (60, True)])
def test_a_tables_model_changes_only_if_the_metric_shows_the_gain(mended, is_chosen):
    rows = np.arange(400)

    def evidence(errors, loss):
        return Evidence("accuracy", rows % 2, rows, np.array([rows >= errors, loss + 0 * rows]))

    line = replace(OWN, model="linear")
    finalists = {OWN: evidence(100, 0.5), line: evidence(100 - mended, 0.4)}
    assert finalists[line].clearly_beats(finalists[OWN])
    assert conclude(finalists, OWN, 3)[0] == (line if is_chosen else OWN)
