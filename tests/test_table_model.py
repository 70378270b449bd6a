"""The default for tables: members that hold out folds, sites' offsets, and stopping."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import fedlib as fl
from fedlib.engine import rounds
from fedlib.engine.simulation import Resources, Simulation

pytestmark = pytest.mark.filterwarnings("ignore:no test set", "ignore:site .west.")
SHIFTS = {"north": 1.5, "south": -1.5, "east": 0.0}


def table(count, seed=0, signal=1.0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.normal(60, 15, count), "dose": rng.normal(size=count)})
    rows["client"] = rng.choice(list(SHIFTS), count)
    logit = signal * ((rows["age"] - 60) / 10 - rows["dose"] + rows["client"].map(SHIFTS))
    return rows.assign(label=(rng.logistic(size=count) < logit).astype(int))


TRAIN, TEST = table(900), table(1500, seed=1)
FEDERATION = fl.Federation(fl.load(TRAIN, TEST))
SHORT = fl.Recipe(rounds=4)


@pytest.fixture(scope="module")
def run():
    return fl.train(FEDERATION)


def test_it_is_as_good_as_the_true_kind_of_model_pooled(run):
    x, z = (pd.get_dummies(rows.drop(columns="label")) for rows in (TRAIN, TEST))
    pooled = LogisticRegression(max_iter=1000).fit(x, TRAIN["label"]).predict_proba(z)
    loss = log_loss(TEST["label"], run.predict_proba(TEST))
    assert loss < log_loss(TEST["label"], pooled) + 0.015
    assert run.history["loss"].iloc[-1] == pytest.approx(loss, abs=1e-5)


def test_it_stops_and_keeps_its_best_round(run):
    losses = run.history["validation_loss"]
    assert len(losses) < run.recipe.rounds
    y = FEDERATION.dataset.y_train
    kept = -run.out_of_fold[np.arange(len(y)), y].mean()
    assert kept == pytest.approx(losses.min(), abs=2e-4)
    assert kept < losses.iloc[-1] or losses.idxmin() > len(losses) - 10


def test_on_noise_it_stays_near_the_base_rate():
    noise = [table(count, seed, signal=0) for count, seed in ((200, 2), (2000, 3))]
    found = fl.train(fl.Federation(fl.load(*noise))).predict_proba(noise[1])
    assert log_loss(noise[1]["label"], found) < np.log(2) + 0.02


def test_a_site_has_its_offsets_and_a_stranger_the_shared_model(run, tmp_path):
    fl.save(run, tmp_path)
    rows = pd.DataFrame({"age": 60, "dose": 0, "client": ["north", "west", "south"]})
    for model in (run.model, fl.load_model(tmp_path)):
        north, stranger, south = model.predict_proba(rows)[:, 1]
        assert north > 0.7 > stranger > 0.3 > south
        assert model.predict_proba(rows.drop(columns="client"))[:, 1] == pytest.approx(
            [stranger] * 3
        )


def test_offsets_need_named_clients():
    dealt = fl.Federation(FEDERATION.data, fl.partition.Dirichlet(0.5), 3)
    assert not fl.train(dealt, recipe=SHORT).model.personal
    assert not fl.train(
        FEDERATION, recipe=replace(SHORT, model="ensemble:offsets=false")
    ).model.personal


def test_test_rows_of_no_known_site_are_scored_by_the_shared_model():
    data = FEDERATION.dataset
    for owners in (None, np.where(np.arange(1500) % 2, data.test_clients, "west")):
        arrays = (
            np.asarray(array) for array in (data.x_train, data.y_train, data.x_test, data.y_test)
        )
        run = fl.train(
            fl.Federation(fl.Dataset(*arrays, clients=data.clients, test_clients=owners)),
            None,
            SHORT,
        )
        loss = log_loss(data.y_test, run.predict_proba(np.asarray(data.x_test), owners))
        assert run.history["loss"].iloc[-1] == pytest.approx(loss, abs=1e-5)


def test_a_member_never_trains_on_a_person_who_judges_it():
    rows = TRAIN.assign(patient_id=np.arange(900) // 3, client=np.arange(900) // 300)
    federation = fl.Federation(fl.load(rows, group_column="patient_id"))
    with Simulation(federation, fl.FedAvg(), None, 0, Resources("cpu")) as simulation:
        feed, people = simulation.feed, federation.dataset.groups
    held = feed.held_out()[0].reshape(-1, 5)
    drawn = np.concatenate([feed.draw(np.random.default_rng(0), c, 200).table for c in range(3)])
    assert sorted(held[held >= 0]) == list(range(len(people)))
    for judges, trains in zip(held.T, drawn.reshape(-1, 5).T, strict=True):
        assert set(people[judges[judges >= 0]]) == set(people) - set(people[trains])


def test_a_member_sees_only_its_own_samples():
    model, x = fl.Network("ensemble").build(2, (3,)), torch.randn(10, 3)
    model(x)[2::5].sum().backward()
    assert model.first.weight.grad.flatten(1).any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "feddyn", "moon", "fedper", "alone"])
def test_other_algorithms_train_it_alike_on_every_path(name, device):
    fast, plain = (
        fl.train(FEDERATION, name, SHORT, device=device, replay=r) for r in (None, False)
    )
    assert len(fast.history) == 4
    assert fast.history["loss"].tolist() == pytest.approx(plain.history["loss"].tolist(), abs=1e-4)
    assert fast.history["loss"].iloc[-1] < 0.6


def test_it_resumes_to_the_same_best_round(run, tmp_path, monkeypatch):
    last, train_round = len(run.history) - 2, rounds.train_round

    def interrupted(simulation):
        if simulation.server.round == last:
            raise KeyboardInterrupt
        return train_round(simulation)

    monkeypatch.setattr("fedlib.runs.loop.SAVING_SHARE", 1e9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "train_round", interrupted)
        fl.train(FEDERATION, checkpoint=tmp_path)
    resumed = fl.train(FEDERATION, checkpoint=tmp_path)
    assert resumed.history.equals(run.history)
    assert np.array_equal(resumed.predict_proba(TEST), run.predict_proba(TEST))


def test_the_linear_models_coefficients_are_its_log_odds_in_the_columns_units():
    model = fl.train(FEDERATION, recipe=fl.Recipe("linear")).model
    intercept, *slopes = model.of("north").coefficients["1"]
    assert slopes == pytest.approx([0.1, -1], rel=0.3)
    [[no, yes]] = model.predict_proba({"age": 70, "dose": 2, "client": "north"})
    assert np.log(yes / no) == pytest.approx(intercept + np.dot(slopes, [70, 2]), abs=1e-4)


def test_a_test_set_of_one_class_has_no_balanced_accuracy():
    with pytest.warns(UserWarning, match="no score"):
        data = fl.load(TRAIN, TEST.query("label == 0"))
    run = fl.train(fl.Federation(data), recipe=replace(SHORT, metric="balanced_accuracy"))
    assert np.isnan(run.score)
    assert "balanced accuracy unknown" in repr(run)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"model": "mlp", "patience": 3}, "patience"), ({"model": "linear:width=3"}, "width")],
)
def test_settings_of_other_models_are_refused(settings, named):
    with pytest.raises(fl.InputError, match=named):
        fl.train(FEDERATION, recipe=fl.Recipe(**settings))


def test_a_wide_table_of_few_rows_finds_the_columns_that_matter():
    rows = table(900, seed=4)
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 100))).add_prefix("noise")
    rows = rows.join(noise)
    wide, recipe = fl.Federation(fl.load(rows[:300], rows[300:])), fl.Recipe(metric="auc")
    adam = fl.algorithms.default_for(FEDERATION)
    assert fl.train(wide, None, recipe).score > fl.train(wide, adam, recipe).score + 0.05


def test_a_loss_that_weighs_a_rare_class_gets_to_predict_it():
    class Weighted(fl.FedAvg):
        def loss(self, model, x, y, terms):
            return torch.nn.functional.cross_entropy(model(x), y, torch.tensor([1.0, 6]))

    rare = TRAIN[(TRAIN["label"] == 0) | (np.arange(900) % 6 == 0)]
    assert fl.train(fl.Federation(fl.load(rare, TEST)), Weighted()).score > 0.7


def test_a_checkpoint_made_before_people_were_named_is_not_taken_up(tmp_path):
    x, y = TRAIN[["age", "dose"]].to_numpy(), TRAIN["label"].to_numpy()
    strangers, people = (
        fl.Federation(fl.Dataset(x, y, x[:50], y[:50], groups=groups), fl.partition.IID(), 3)
        for groups in (None, np.arange(len(y)) // 5)
    )
    fl.train(strangers, recipe=SHORT, checkpoint=tmp_path)
    again = fl.train(people, recipe=SHORT, checkpoint=tmp_path)
    assert again.history["loss"].equals(fl.train(people, recipe=SHORT).history["loss"])


def test_a_hook_that_sends_its_update_sends_no_offsets():
    sent = []

    class Telling(fl.FedAvg):
        def finish(self, client, model, server):
            sent.append(torch.equal(client.start.weights, server.weights))

    fl.train(FEDERATION, Telling(), SHORT)
    assert len(sent) == 12 and all(sent)


def test_attackers_validate_on_the_labels_that_they_hold():
    attacked = replace(FEDERATION, attack=fl.Attack("labels", 0.34))
    run = fl.train(attacked, recipe=SHORT)
    held = -run.out_of_fold[np.arange(len(TRAIN)), attacked.training_labels].mean()
    assert held == pytest.approx(run.history["validation_loss"].min(), abs=1e-3)
