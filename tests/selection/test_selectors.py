import dataclasses

import numpy as np
import pytest

import fedlib as fl
from fedlib.selection.catalogue import Entry
from fedlib.selection.selectors import PaperSelector, Selector

import judging


def made_up(key, skewed, momentum):
    """FedDyn wins under skew, unless there is momentum, where it diverges and FedRS wins."""
    rng = np.random.default_rng(key)
    singles = (0.2 if skewed else 0.5) + rng.uniform(0, 0.03)
    variances = np.array([1, 3, 2, 0] if skewed else [5, 1, 0.5, 0]) * rng.uniform(1, 1.1, 4) / 1e4
    means = np.linspace(singles, 0.6, 4)
    found = fl.Fingerprint(
        variances, means, 2 - means, np.linspace(0.1, 0.6, 9), 0.1, np.full(4, 99), 10
    )
    scores = {"fedavg": 0.6, "feddyn": 0.6, "fedrs": 0.6 if skewed else 0.55}
    if skewed:
        scores |= {"feddyn": None, "fedrs": 0.68} if momentum else {"feddyn": 0.7}
    curves = {name: score and [score + rng.normal(0, 0.001)] * 12 for name, score in scores.items()}
    return Entry(
        str(key), "made up", "", fl.Recipe(momentum=momentum).settings(), found, curves, ""
    )


KINDS = [(skewed, momentum) for skewed in (0, 1) for momentum in (0.0, 0.9)]
KNOWN = fl.Catalogue(made_up(key, *KINDS[key % 4]) for key in range(32))


def query(skewed, momentum):
    entry = made_up(99, skewed, momentum)
    return entry.fingerprint, entry.recipe


def test_ours_knows_the_recipe_and_the_papers_does_not():
    ours, paper = Selector().fit(KNOWN), PaperSelector().fit(KNOWN)
    assert [ours.predict(*query(1, momentum)) for momentum in (0, 0.9)] == ["feddyn", "fedrs"]
    assert paper.predict(*query(1, 0)) == paper.predict(*query(1, 0.9))
    nearest = max(KNOWN.entries, key=lambda entry: fl.similarity(entry.fingerprint, query(1, 0)[0]))
    assert paper.predict(*query(1, 0)) == nearest.winner


def test_a_clear_winner_stands_alone_and_a_loser_is_left_out():
    ours = Selector().fit(KNOWN)
    clear, level = ours.rank(*query(1, 0)), ours.rank(*query(0, 0))
    assert clear["gain"]["feddyn"] == pytest.approx(10, abs=1)
    assert clear["low"]["feddyn"] < 10 < clear["high"]["feddyn"]
    assert list(clear.index[clear["shortlisted"]]) == ["feddyn"]
    assert set(level.index[:2]) == {"fedavg", "feddyn"}
    assert not level["shortlisted"]["fedrs"]
    assert ours.rank(*query(1, 0.9))["gain"]["feddyn"] < -50


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"participation": 0.1}, "participation"),
        ({"model": "resnet18"}, "resnet18"),
        ({"augment": True}, "augment"),
    ]
    + [({"learning_rate": 1e-4}, "local training a round is far lower")],
)
def test_an_unfamiliar_recipe_is_doubted_and_gets_a_longer_shortlist(change, named):
    found = KNOWN.entries[2].fingerprint
    assert not fl.recommend(found, catalogue=KNOWN).doubts
    answer = fl.recommend(found, fl.Recipe(**change), catalogue=KNOWN)
    assert named in answer.verdict
    assert len(answer.shortlist) == 3


def test_a_deployment_may_leave_out_the_curve_and_the_start():
    bare = dataclasses.replace(query(1, 0)[0], curve=np.array([]), agreement=None)
    assert fl.recommend(bare, catalogue=KNOWN).algorithm == fl.FedDyn()


def test_regret_is_the_distance_to_the_best():
    [row] = judging.judge(KNOWN, [made_up(99, 1, 0)]).to_dict("records")
    expected = {"always FedAvg": 10, "best on average": 10, "ten-round race": 0, "our selector": 0}
    assert {rule: row[rule] for rule in expected} == pytest.approx(expected, abs=0.5)


def test_a_held_out_group_informs_nothing():
    groups = [entry.recipe["momentum"] for entry in KNOWN.entries]
    judged = judging.hold_out(KNOWN, groups)
    # Knowing only the runs without momentum, it walks into FedDyn's divergence.
    assert (judged["our selector"][3::4] > 60).all()
    assert judged["doubted"].all()
    summary = judging.summarise(judged[list(judging.RULES)]).loc["our selector"]
    assert summary["low"] < summary["mean"] < summary["high"] < summary["worst"]
