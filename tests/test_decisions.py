"""Under balanced accuracy, a class is chosen by its probability over its prior."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

import fedlib as fl

RNG = np.random.default_rng(0)
Y = (RNG.random(4000) < 0.06).astype(int)
X = RNG.normal(size=(4000, 2)) + 0.8 * Y[:, None]
RARE = fl.Federation(fl.Dataset(X[:2000], Y[:2000], X[2000:], Y[2000:]), fl.partition.IID(), 3)


@pytest.mark.parametrize(
    ("algorithm", "metric", "by_prior"),
    [
        ("fedavg", "auto", True),
        ("moon", "auto", True),
        ("fedavg", "accuracy", False),
        ("fedlc", "auto", False),
    ],
)
def test_scoring_and_predicting_decide_alike(algorithm, metric, by_prior, tmp_path):
    run = fl.train(RARE, algorithm, fl.Recipe("mlp:8", 6, metric=metric))
    fl.save(run, tmp_path)
    probabilities = run.predict_proba(X[2000:])
    expected = (probabilities / np.bincount(Y[:2000]) ** by_prior).argmax(1)
    for model in (run, fl.load_model(tmp_path)):
        assert (model.predict(X[2000:]).astype(int) == expected).all()
    score = balanced_accuracy_score(Y[2000:], expected)
    assert run.history["balanced_accuracy"].iloc[-1] == pytest.approx(score)
    assert run.confusion.sum().tolist() == np.bincount(expected, minlength=2).tolist()
    assert (score > 0.65) == by_prior
    if algorithm != "fedlc":
        assert probabilities[:, 1].mean() == pytest.approx(Y.mean(), abs=0.015)


def test_a_checkpoint_of_one_rule_does_not_serve_the_other(tmp_path, trained_rounds):
    for metric in ("accuracy", "balanced_accuracy"):
        fl.train(RARE, "fedavg", fl.Recipe("mlp:8", 1, metric=metric), checkpoint=tmp_path)
    assert trained_rounds == [1, 1]
