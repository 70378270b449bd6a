from dataclasses import dataclass, replace

import numpy as np
import pytest

import fedlib as fl
from fedlib.engine import rounds
from fedlib.sweeps import pools

DIGITS = fl.Federation(fl.Subset("digits", size=500), fl.partition.Labels(3), clients=5)
SLOW = fl.Recipe("mlp:16", rounds=18, local_epochs=1)


@pytest.fixture
def trained_rounds(trained_rounds, monkeypatch):
    """Another process's rounds could not be counted."""
    monkeypatch.setattr("fedlib.sweeps.pools.SPREAD_AFTER_SECONDS", 1000)
    return trained_rounds


def test_a_search_keeps_to_its_budget_and_its_winner_is_ready_to_train(trained_rounds, tmp_path):
    found = fl.search(DIGITS, SLOW, budget=6)
    # The fingerprint's last round does not pass through the loop.
    assert 5 * 18 < len(trained_rounds) + 1 == round(found.cost * 18) <= 6 * 18
    assert sorted(set(found.trials["rounds"])) == [2, 6, 18]
    assert found.recipe == DIGITS.resolve(replace(SLOW, learning_rate=0.15))
    again = fl.train(replace(DIGITS, validation=True), found.algorithm, found.recipe)
    assert again.score == pytest.approx(found.trials["score"][0], abs=1e-4)
    tuned = found.trials.query("algorithm == 'fedavg' and rounds == 18")["score"].max()
    assert found.gain[0] == pytest.approx(again.score - tuned, abs=1e-4)
    assert found.gain[1] < found.gain[0] < found.gain[2]
    assert len(fl.plots.trials(found).axes[0].lines) == len(found.trials)


@pytest.mark.parametrize("budget", [2, 3.5, 50])
def test_any_budget_ends_with_a_full_run_of_fedavg(budget):
    found = fl.search(DIGITS, replace(SLOW, rounds=4), ["fednova"], budget)
    assert found.cost <= budget
    assert len(found.trials.query("algorithm == 'fedavg' and rounds == 4"))


def test_an_interrupted_search_goes_on_to_the_same_answer(trained_rounds, tmp_path, monkeypatch):
    expected, total, train_round = (
        fl.search(DIGITS, SLOW, results=tmp_path),
        len(trained_rounds),
        rounds.train_round,
    )

    def interrupted(*arguments):
        if len(trained_rounds) >= total + 60:
            raise KeyboardInterrupt
        return train_round(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "train_round", interrupted)
        fl.search(DIGITS, SLOW)
    assert fl.search(DIGITS, SLOW).trials.equals(expected.trials)
    assert len(trained_rounds) < 2 * total + 20


@pytest.mark.parametrize("choose", [fl.search, lambda *a: fl.recommend(*a, verify=True)])
def test_choosing_never_reads_the_test_set(choose):
    x, y = np.random.default_rng(0).normal(size=(200, 5)), np.arange(200) % 2
    tests = [(x[150:], y[150:]), (-x[150:], 1 - y[150:])]
    federations = [
        fl.Federation(fl.Dataset(x[:150], y[:150], *test), fl.partition.Dirichlet(1), 3)
        for test in tests
    ]
    first, second = (
        choose(federation, replace(SLOW, rounds=9)).to_json() for federation in federations
    )
    assert first == second


def test_an_own_algorithm_takes_part_by_declaring_its_values():
    @dataclass(frozen=True)
    class Stretched(fl.FedAvg):
        factor: float = 1.5
        worth_trying = {"factor": (0.01, 5)}

        def aggregate(self, server, mean, sums):
            return server.weights.lerp(mean, self.factor)

    tried = set(fl.search(DIGITS, SLOW, [Stretched()]).trials["algorithm"])
    assert tried == {"fedavg", "stretched", "stretched:factor=0.01", "stretched:factor=5"}


def test_rates_that_diverge_are_passed_over():
    class Brittle(fl.FedAvg):
        def aggregate(self, server, mean, sums):
            return mean / (server.recipe.learning_rate < 0.1)

    found = fl.search(DIGITS, SLOW, [Brittle()])
    [lost] = found.trials[found.trials["score"].isna()].itertuples()
    assert (lost.algorithm, lost.learning_rate) == ("brittle", 0.15)
    assert len(found.trials.query("rounds == 18")) >= 3


def test_compare_tunes_alike_and_tests_on_fresh_seeds():
    table = fl.compare(
        {"a_b & 5%": DIGITS}, ["fedavg", "scaffold", "alone"], SLOW, seeds=3, target=0.3
    )
    row = table.loc["a_b & 5%", "scaffold"]
    runs = [
        fl.train(DIGITS, "scaffold", replace(SLOW, learning_rate=row["learning rate"]), s)
        for s in (1, 2, 3)
    ]
    scores = 100 * np.array([run.score for run in runs])
    assert (row["mean"], row["high"]) == pytest.approx(
        scores.mean() + np.array([0, 4.303 * scores.std(ddof=1) / 3**0.5]), abs=0.06
    )
    assert (
        row["rounds to target"]
        == 1 + (sum(run.history["accuracy"] for run in runs) / 3 >= 0.3).argmax()
    )
    one_way = 1482 * 4 * 5 * 18 / 1e6
    assert table["megabytes sent"].tolist() == pytest.approx(
        [2 * one_way, 4 * one_way, 0], abs=0.01
    )
    assert r"a\_b \& 5\%" in table.to_latex()
    assert "0000" not in table.to_latex()


@pytest.mark.parametrize(
    "choose",
    [
        lambda recipe: fl.search(DIGITS, recipe, budget=2, replay=False),
        lambda recipe: fl.recommend(DIGITS, recipe, verify=True, replay=False),
        lambda recipe: fl.compare(DIGITS, ["fedavg"], recipe, 2, budget=1, replay=False),
    ],
    ids=["search", "recommend", "compare"],
)
def test_replay_reaches_every_run(choose, monkeypatch):
    asked, perform = [], pools.perform
    monkeypatch.setattr(pools, "perform", lambda *a: asked.append(a[3].replay) or perform(*a))
    choose(replace(SLOW, rounds=2))
    assert set(asked) == {False}
