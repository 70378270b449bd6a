import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from torch import nn

import fedlib as fl
from fedlib.algorithms.base import variants_of
from fedlib.engine import rounds
from fedlib.selection import validation
from fedlib.sweeps import pools

DIGITS = fl.Federation(fl.Subset("digits", size=1100), fl.partition.Labels(3), clients=5)
SLOW = fl.Recipe("mlp:16", rounds=18, local_epochs=1)


@pytest.fixture
def trained_rounds(trained_rounds, monkeypatch):
    """Another process's rounds could not be counted."""
    monkeypatch.setattr("fedlib.sweeps.pools.SPREAD_AFTER_SECONDS", 1000)
    return trained_rounds


def test_a_search_keeps_to_its_budget_and_its_winner_is_ready_to_train(trained_rounds):
    found = fl.search(DIGITS, SLOW, budget=6)
    # The fingerprint's last round does not pass through the loop.
    assert 5 * 18 < len(trained_rounds) + 1 == round(found.cost * 18) <= 6 * 18
    assert sorted(set(found.trials["rounds"])) == [2, 6, 18]
    again = fl.train(replace(DIGITS, validation=True), found.algorithm, found.recipe)
    assert again.score == pytest.approx(found.trials["score"][0], abs=1e-4)
    fedavg = found.trials.query("algorithm == 'fedavg' and rounds == 18").set_index("learning_rate")
    assert 0.05 in fedavg.index
    assert found.gain.lead == pytest.approx(again.score - fedavg["score"].max(), abs=1e-4)
    assert f"fedavg at learning rate {fedavg['score'].idxmax()}," in found.verdict
    assert len(fl.plots.trials(found).axes[0].lines) == len(found.trials)


@pytest.mark.parametrize(("budget", "rounds"), [(2, 18), (2.5, 18), (3, 36), (3.5, 4), (50, 1)])
def test_at_any_budget_the_users_settings_and_a_rival_finish(budget, rounds):
    found = fl.search(DIGITS, replace(SLOW, rounds=rounds), ["fednova"], budget)
    finished = found.trials[found.trials["rounds"] == rounds]
    assert len(finished.query("algorithm == 'fedavg' and learning_rate == 0.05")) == 1
    assert "fednova" in set(finished["algorithm"])


def test_the_grid_goes_on_past_its_best_rate():
    crawling = replace(SLOW, rounds=9, learning_rate=0.002)
    found = fl.search(DIGITS, crawling, ["fedavg"], budget=3)
    assert 0.05 < found.recipe.learning_rate < found.trials["learning_rate"].max()
    assert fl.compare(DIGITS, ["fedavg"], crawling, 2)["learning rate"].item() > 0.05


def test_few_rows_are_all_judged_out_of_fold_and_noise_changes_nothing():
    x, y = np.random.default_rng(0).normal(size=(300, 5)), np.arange(300) % 10 == 0
    data = fl.Dataset(x[:200], y[:200], x[200:], y[200:], clients=np.r_[np.arange(199) % 3, 3])
    found = fl.search(fl.Federation(data), replace(SLOW, rounds=9), budget=3)
    assert found.verdict.startswith("Keep your settings: fedavg at learning rate 0.05.")
    assert "on 199 validation samples" in found.verdict  # one client cannot spare its only row
    assert (found.algorithm, found.recipe.learning_rate) == (fl.FedAvg(), 0.05)


@pytest.mark.parametrize(
    ("algorithm", "tried"),
    [
        (fl.FedProx(), 3),
        ("fedprox", 3),
        (fl.FedProx(mu=0.01), 0),
        (fl.FedProx(5), 0),
        ("fedprox:mu=0.01", 0),
        (fl.FedPer(layers=1), 0),
        (fl.FedAvgM(server_rate=0.5), 3),
        (fl.Robust(fl.FedProx()), 3),
        (fl.Robust(fl.FedProx(mu=0.01)), 0),
        (pickle.loads(pickle.dumps(fl.FedProx(mu=5))), 0),
    ],
)
def test_a_setting_that_was_given_is_not_varied(algorithm, tried):
    assert len(variants_of(fl.algorithms.resolve(algorithm))) == tried


def test_the_printed_code_runs_where_it_is_shown():
    class Own(fl.FedAvg):
        def aggregate(self, server, mean, sums):
            return server.weights.lerp(mean, 4)

    x = np.random.default_rng(0).normal(size=(2400, 4))
    mine = fl.Federation(fl.Dataset(x, x[:, 0] > 0, x, x[:, 0] > 0), fl.partition.IID(), 2)
    found = fl.search(mine, fl.Recipe(lambda n: nn.Linear(4, n), 2, 1, 200), [Own()], budget=2)
    assert found.code == "fl.train(mine, found.algorithm, found.recipe)"
    assert isinstance(eval(found.code).algorithm, Own)
    built_in = fl.search(replace(DIGITS, seed=1), replace(SLOW, rounds=2), budget=2)
    run = eval(built_in.code, {"fl": fl})
    assert (run.federation, run.recipe) == (built_in.federation, built_in.recipe)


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
    assert not list(tmp_path.rglob("*.checkpoint"))


def test_a_search_on_an_executor_leaves_no_checkpoints(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        found = fl.search(DIGITS, replace(SLOW, rounds=9), budget=3, executor=executor)
    assert found.trials["rounds"].min() < 9
    assert not list(tmp_path.rglob("*.checkpoint"))


@pytest.mark.parametrize("choose", [fl.search, lambda *a: fl.recommend(*a, verify=True)])
def test_choosing_never_reads_the_test_set(choose):
    x, y = np.random.default_rng(0).normal(size=(200, 5)), np.arange(200) % 2
    tests = [(x[150:], y[150:]), (-x[150:], 1 - y[150:])]
    federations = [
        fl.Federation(fl.Dataset(x[:150], y[:150], *test), fl.partition.Dirichlet(1), 3)
        for test in tests
    ]
    first, second = (
        choose(federation, replace(SLOW, rounds=3)).findings() for federation in federations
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
    lost = found.trials[found.trials["score"].isna()]
    assert ("brittle", 0.15) in zip(lost["algorithm"], lost["learning_rate"], strict=True)
    assert set(lost["algorithm"]) == {"brittle"}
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
        [2 * one_way, 4 * one_way, 0], abs=0.04
    )
    assert table.runs.query("algorithm == 'scaffold'")["score"].tolist() == pytest.approx(
        scores / 100, abs=1e-4
    )
    assert row["deviation"] == pytest.approx(scores.std(ddof=1), abs=0.06)
    assert [len(ax.lines) for ax in fl.plots.comparison(table).axes] == [9, 9]
    assert r"a\_b \& 5\%" in table.to_latex()
    assert "0000" not in table.to_latex()


def test_a_personalised_row_is_marked_and_is_neither_best_nor_the_target(tmp_path):
    table = fl.compare({"<i>": DIGITS}, ["fedavg", "alone"], replace(SLOW, rounds=4), 2, budget=1)
    shared, alone = table.itertuples()
    assert alone.mean > shared.mean
    assert shared.target == pytest.approx(0.95 * shared.mean, abs=0.1)
    assert f"<b>{shared.mean} ± {shared.deviation}</b>" in table._repr_html_()
    assert "<i>" not in table._repr_html_()
    assert f"{alone.deviation} (personalised)" in repr(table)
    table.to_latex(tmp_path / "table.tex")
    assert rf"\textbf{{{shared.mean} $\pm$" in (tmp_path / "table.tex").read_text()
    assert "mean" in repr(table[["mean"]])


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


def test_a_private_algorithm_is_never_chosen_by_validation_data(trained_rounds):
    private, recipe = fl.Private(fl.FedAvgM(), noise=2), replace(SLOW, rounds=2)
    with pytest.raises(fl.InputError, match="void"):
        fl.search(DIGITS, recipe, [private])
    with pytest.raises(fl.InputError, match="void"):
        fl.recommend(DIGITS, recipe, [private], verify=True)
    [setting] = fl.compare(DIGITS, [private], recipe, seeds=2)["setting"]
    assert setting == "noise=2, untuned since it is private"
    assert trained_rounds == [1, 2, 1, 2]


def test_on_a_table_it_starts_from_the_default_and_weighs_the_line_and_the_offsets(tmp_path):
    rng = np.random.default_rng(0)
    x, sites = rng.normal(size=(900, 3)), np.arange(900) % 3
    y = x[:, 0] * x[:, 1] + sites - 1 > 0  # it needs both the network and the offsets
    table = fl.Federation(fl.Dataset(x, y, x[:9], y[:9], clients=sites))
    found = fl.search(table, budget=3)
    assert found.trials["model"].tolist()[0] == "ensemble"
    assert set(found.trials["model"]) == {"ensemble", "linear", "ensemble:offsets=false"}
    assert found.verdict.startswith("Keep your settings: fedadam at learning rate")
    default = fl.train(table)
    assert (found.algorithm, found.recipe) == (default.algorithm, default.recipe)
    assert found.trials["score"][0] == pytest.approx(np.mean(default.out_of_fold.argmax(1) == y))
    assert len(fl.plots.trials(found).axes[0].lines) == found.cost == 3
    named = fl.search(table, fl.Recipe("linear", rounds=3), budget=3)
    assert set(named.trials["model"]) == {"linear"}
    assert not list(tmp_path.rglob("*.checkpoint"))


@pytest.mark.parametrize("model", ["mlp:8", "linear"])
@pytest.mark.parametrize("size", [300, 1500])
def test_a_persons_samples_are_judged_together_and_never_trained_on(model, size):
    people = np.arange(size) // 3
    x = np.c_[people, np.random.default_rng(0).normal(size=size)]
    data = fl.Dataset(x, people % 2, x, people % 2, clients=people % 3, groups=people)
    federation = fl.Federation(data, validation=True)
    for fold in validation.folds(federation, federation.resolve(fl.Recipe(model))):
        part = fold.federation.dataset
        judged = part.x_train if model == "linear" else part.x_test
        assert fold.people.tolist() == judged[:, 0].tolist()
        assert model == "linear" or not np.isin(judged[:, 0], part.x_train[:, 0]).any()


def test_on_a_table_named_candidates_take_no_other_trials_place():
    x = np.random.default_rng(0).normal(size=(200, 3))
    table = fl.Federation(fl.Dataset(x, x[:, 0] > 0, x[:9], x[:9, 0] > 0, clients=x[:, 1] > 0))
    found = fl.search(table, fl.Recipe(rounds=2), ["fedprox", "fedavgm", "fedlc"], budget=2)
    assert {"fedprox", "fedavgm", "fedlc"} <= set(found.trials["algorithm"])
    assert "linear" in set(found.trials["model"])
    assert "--model mlp" in fl.recommend(table, fl.Recipe(rounds=2)).options


def test_a_personalised_choice_says_so():
    skewed = fl.Federation(fl.load("digits"), fl.partition.Labels(2), 5)
    found = fl.search(skewed, fl.Recipe("mlp:8", rounds=2, local_epochs=1), ["fedper"], budget=2)
    assert found.algorithm.name == "fedper"
    assert "It is personalised" in found.verdict


def test_a_fixed_setting_is_not_merged_with_an_open_one():
    with pytest.raises(fl.InputError, match="both called"):
        fl.search(DIGITS, SLOW, ["fedprox", fl.FedProx(mu=fl.FedProx().mu)])
