"""Robust, Compressed, Private and Attack, each against its formula in NumPy."""

import math
import sys
from dataclasses import dataclass, replace

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedlib as fl
from fedlib import cli
from fedlib.algorithms import label, resolve
from fedlib.algorithms.base import HOOKS, overrides
from fedlib.engine.randomness import Draw, random_stream
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation
from fedlib.runs import keys

from support import assert_same_model, blobs, small_recipe, smooth

UNEQUAL = blobs(sizes=(23, 9, 40, 5, 12, 17))
EQUAL = blobs(sizes=(16,) * 6)
NORMED, SMOOTH = small_recipe(), small_recipe(model=smooth)
WRAPPED = ["robust:rule=krum+moon", "compressed:keep=0.1+moon", "private+compressed+fedavgm"]


def simulation_of(algorithm, federation=UNEQUAL, recipe=SMOOTH, device="cpu"):
    return Simulation(federation, algorithm, recipe, 0, Resources(device))


def next_round(simulation):
    """The weights before it, and its uploads by client."""
    before, sent = simulation.server.weights.numpy(force=True), {}
    train_round(simulation, observe=sent.__setitem__)
    return before, dict(sorted(sent.items()))


def first_uploads(algorithm, federation=UNEQUAL, recipe=SMOOTH):
    with simulation_of(algorithm, federation, recipe) as simulation:
        return next_round(simulation)


def rows_of(uploads):
    return np.stack([torch.cat([u.weights, u.buffers]).numpy(force=True) for u in uploads.values()])


def model_of(simulation):
    return torch.cat(simulation.server.snapshot).numpy(force=True)


def spoiling(clients, part="weights", value=math.nan):
    class Spoiling(fl.FedAvg):
        def send(self, client, upload, server):
            if client.index not in clients:
                return upload
            return upload._replace(**{part: torch.full_like(getattr(upload, part), value)})

    return Spoiling()


def krum(rows, attackers):
    squares = np.sort(((rows[:, None] - rows) ** 2).sum(2), 1)
    return rows[squares[:, 1 : len(rows) - attackers - 1].sum(1).argmin()]


RULES = {
    "median": lambda rows: np.median(rows, 0),
    "trimmed": lambda rows: np.sort(rows, 0)[1:-1].mean(0),
    "krum": lambda rows: krum(rows, 1),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_robust_rule_on_weights_and_buffers(rule, device):
    with simulation_of(fl.Robust(rule=rule), recipe=NORMED, device=device) as simulation:
        for _ in range(2):
            _, sent = next_round(simulation)
            assert model_of(simulation) == pytest.approx(RULES[rule](rows_of(sent)), abs=1e-6)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("part", "value"), [("weights", math.nan), ("buffers", math.inf), ("loss", math.nan)]
)
def test_an_upload_that_is_not_finite_is_dropped(rule, part, value):
    with simulation_of(fl.Robust(spoiling({2}, part, value), rule), recipe=NORMED) as simulation:
        _, sent = next_round(simulation)
    del sent[2]
    assert model_of(simulation) == pytest.approx(RULES[rule](rows_of(sent)), abs=1e-6)
    assert simulation.server.logged == {"rejected": 1}


@pytest.mark.parametrize("rule", RULES)
def test_a_huge_upload_is_outvoted(rule):
    assert fl.train(EQUAL, fl.Robust(spoiling({0}, value=3e38), rule), NORMED).score > 0.7


def test_a_cohort_of_attackers_is_skipped_but_a_whole_federation_has_diverged():
    run = fl.train(EQUAL, fl.Robust(spoiling({0, 1, 2})), small_recipe(rounds=8, participation=0.2))
    assert set(run.history["rejected"]) == {0, 1}
    with pytest.raises(fl.Diverged, match="round 1"):
        fl.train(EQUAL, fl.Robust(spoiling(range(6))), NORMED)


@pytest.mark.parametrize("wrapper", [fl.Robust, fl.Private])
def test_a_constant_buffer_keeps_its_bits(wrapper):
    def masked(classes):
        model = smooth(classes)
        model.register_buffer("mask", torch.tensor([-math.inf, 0.1]))
        return model

    run = fl.train(UNEQUAL, wrapper(), small_recipe(model=masked))
    assert run.model[-1].mask.equal(masked(3).mask)


def test_top_k_with_error_feedback(device):
    trained = {}

    class Watched(fl.FedAvg):
        def finish(self, client, model, server):
            trained[client.index] = model.weights.numpy(force=True)

    recipe = small_recipe(model=smooth, participation=0.5)
    with simulation_of(fl.Compressed(Watched(), 0.05), recipe=recipe, device=device) as simulation:
        owed = np.zeros((6, 611), np.float32)
        for _ in range(4):
            w, sent = next_round(simulation)
            expected = w.copy()
            for client in sent:
                owed[client] += trained[client] - w
                top = np.argsort(-np.abs(owed[client]))[:31]
                share = UNEQUAL.sizes[client] / UNEQUAL.sizes[list(sent)].sum()
                expected[top] += share * owed[client, top]
                owed[client, top] = 0
            assert model_of(simulation) == pytest.approx(expected, abs=1e-6)


def test_a_hundredth_of_an_update_costs_its_values_and_indices():
    whole, cut = (fl.train(UNEQUAL, a, SMOOTH).history for a in (fl.FedAvg(), fl.Compressed()))
    down = whole["megabytes"] / 2
    assert (cut["megabytes"] - down).tolist() == pytest.approx(6 * 7 * 8e-6 * np.arange(1, 4))
    assert (down / (cut["megabytes"] - down)).min() > 30
    assert not fl.train(UNEQUAL, fl.Compressed(fl.Alone()), NORMED).history["megabytes"].any()


@pytest.mark.parametrize(("keep", "bytes_up"), [(0.1, 2 * 8), (0.6, 19 * 4)])
def test_compression_counts_no_personal_weight(keep, bytes_up):
    def model(classes):  # FedPer shares its first 19 weights
        return nn.Sequential(nn.Conv2d(2, 1, 3), nn.Flatten(), nn.Linear(16, classes))

    run = fl.train(UNEQUAL, fl.Compressed("fedper", keep), small_recipe(model=model, rounds=1))
    assert run.history["megabytes"][0] == pytest.approx(6 * (19 * 4 + bytes_up) / 1e6)


@pytest.mark.parametrize(
    "name", [n for n, k in fl.algorithms.BY_NAME.items() if not k.assumes_mean]
)
def test_keeping_everything_changes_no_algorithm(name):
    plain, wrapped = (fl.train(UNEQUAL, a, NORMED) for a in (name, f"compressed:keep=1+{name}"))
    assert_same_model(wrapped.model.of(0), plain.model.of(0))
    assert wrapped.history["megabytes"].iloc[-1] <= plain.history["megabytes"].iloc[-1]


@pytest.mark.parametrize(
    ("wrapped", "federation"),
    [
        ("robust:rule=trimmed,share=0", EQUAL),
        ("robust:rule=median", blobs(sizes=(16, 16))),
        ("robust:rule=krum,share=0", blobs(sizes=(16,))),
        ("private:clip=1e+6,noise=0", EQUAL),
    ],
    ids=["trimmed", "median", "krum", "private"],
)
@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedprox"])
def test_each_is_what_it_wraps_where_its_formula_is(wrapped, federation, name):
    runs = [fl.train(federation, algorithm, SMOOTH) for algorithm in (name, f"{wrapped}+{name}")]
    assert_same_model(*(run.model for run in runs))


@pytest.mark.parametrize("inner", [fl.FedAvg(), fl.Compressed(keep=0.1)], ids=label)
def test_private_clips_and_divides_by_the_expected_cohort(inner, device):
    w, plain = first_uploads(inner)
    updates = np.zeros((6, len(w)))
    for client, upload in plain.items():
        places = slice(None) if upload.indices is None else upload.indices.numpy()
        updates[client, places] = upload.weights.numpy() - w[places]
    lengths = np.linalg.norm(updates, axis=1, keepdims=True)
    clip = float(np.median(lengths))
    recipe = small_recipe(model=smooth, participation=0.7)
    with simulation_of(fl.Private(inner, clip, 0), recipe=recipe, device=device) as simulation:
        _, sent = next_round(simulation)
        total = (updates * np.minimum(1, clip / lengths))[list(sent)].sum(0)
        assert model_of(simulation) == pytest.approx(w + total / 4.2, abs=1e-6)


def test_clients_join_by_chance_and_every_round_has_the_stated_noise(device):
    recipe = small_recipe(model=smooth, participation=0.2, learning_rate=1e-9, local_epochs=1)
    cohorts, steps = [], []
    with simulation_of(fl.Private(clip=0.03, noise=2), recipe=recipe, device=device) as simulation:
        for _ in range(150):
            w, sent = next_round(simulation)
            cohorts.append(len(sent))
            steps.append(model_of(simulation) - w)
    cohorts, steps = np.array(cohorts), np.array(steps)
    assert (cohorts.mean(), cohorts.var()) == pytest.approx((6 * 0.2, 6 * 0.2 * 0.8), abs=0.3)
    for size in (0, 1, 2):
        assert steps[cohorts == size].std() == pytest.approx(2 * 0.03 / 1.2, 0.02)
    assert abs(np.corrcoef(steps[:-1].ravel(), steps[1:].ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(("participation", "noise"), [(0.3, 1.5), (1, 4)])
def test_epsilon_is_the_accountants_even_when_a_run_is_extended(
    participation, noise, tmp_path, trained_rounds
):
    recipe = small_recipe(model=smooth, participation=participation)
    algorithm = fl.Private(clip=0.1, noise=noise, delta=1e-4)
    fl.train(UNEQUAL, algorithm, replace(recipe, rounds=2), checkpoint=tmp_path)
    run = fl.train(UNEQUAL, algorithm, recipe, checkpoint=tmp_path)
    history = run.history
    assert trained_rounds == [1, 2, 3]
    event = dp_accounting.PoissonSampledDpEvent(participation, dp_accounting.GaussianDpEvent(noise))
    accountant = dp_accounting.rdp.RdpAccountant()
    expected = [accountant.compose(event).get_epsilon(1e-4) for _ in range(3)]
    assert history["epsilon"].tolist() == pytest.approx(expected)
    assert history["train_loss"].isna().all()
    assert f"ε = {expected[-1]:.3g} at δ = 0.0001" in repr(run)


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38, 1e6])
def test_no_client_moves_a_private_model_by_more_than_the_clip(value):
    models = []
    for inner in (fl.FedAvg(), spoiling({2}, value=value)):
        with simulation_of(fl.Private(inner, clip=0.01)) as simulation:
            next_round(simulation)
            models.append(model_of(simulation))
    assert 0 < np.linalg.norm(models[0] - models[1]) <= 2 * 0.01 / 6


def test_hooks_under_private_learn_nothing_of_other_clients():
    seen = set()

    class Curious(fl.FedAvg):
        def begin(self, client, server):
            seen.add((client.share, client.weight, server.cohort))
            return {}

        def finish(self, client, trained, server):
            self.begin(client, server)

        def aggregate(self, server, mean, sums):
            return self.scored(server) * 0 + mean

        def scored(self, server):
            seen.add((1 / 6, 1 / 3, server.cohort))
            return server.weights

    fl.train(UNEQUAL, fl.Private(Curious()), replace(SMOOTH, rounds=6, participation=0.5))
    assert seen == {(1 / 6, 1 / 3, 3)}


def test_a_private_model_holds_no_class_shares():
    recipe = replace(SMOOTH, metric="balanced_accuracy")
    assert fl.train(UNEQUAL, fl.Robust(fl.Moon()), recipe).model.prior is not None
    assert fl.train(UNEQUAL, fl.Private(), recipe).model.prior is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *(
            (f"{w}+{a}", "true mean")
            for w in fl.algorithms.WRAPPERS
            for a in ("feddyn", "fednova", "scaffold")
        ),
        ("private+compressed+scaffold", "true mean"),
        ("private+fedper", "personal layers"),
        ("private+robust", "combine"),
        ("robust+robust", "combine"),
        *((f"{wrapper}+private", "outermost") for wrapper in fl.algorithms.WRAPPERS),
        ("robust+compressed", "outvotes"),
        ("compressed+robust", "whole updates"),
        ("compressed+compressed", "one compression"),
        ("fedavg+robust", "unknown wrapper"),
        ("robust+", "unknown algorithm"),
        ("robust:rule=mean", "rule"),
        ("robust:share=0.5", "share"),
        ("compressed:keep=0", "keep"),
        ("private:noise=-1", "noise"),
    ],
)
def test_what_a_wrapper_cannot_be_right_for_is_refused(text, reason):
    with pytest.raises(fl.InputError, match=reason):
        resolve(text)


class NeedsSgd(fl.FedAvg):
    assumes_sgd = True


def test_what_would_pass_unchecked_or_unnoised_is_refused():
    for wrapper in (fl.Robust, fl.Private):
        with pytest.raises(fl.InputError, match="its extras"):
            fl.train(UNEQUAL, wrapper(fl.HarmoFL()), SMOOTH)
    with pytest.raises(fl.InputError, match="BatchNorm"):
        fl.train(UNEQUAL, fl.Private(), NORMED)
    with pytest.raises(fl.InputError, match="by chance"):
        fl.Private(type("First", (fl.FedAvg,), {"select": lambda *_: [0]})())
    with pytest.raises(fl.InputError, match="by validation"):
        fl.train(replace(UNEQUAL, validation=True), fl.Private(), SMOOTH)
    with pytest.raises(fl.InputError, match="an instance"):
        fl.Robust(fl.FedAvg)
    with pytest.raises(fl.InputError, match="assumes SGD"):
        fl.train(UNEQUAL, fl.Compressed(NeedsSgd()), replace(SMOOTH, optimiser="adam"))
    with pytest.raises(fl.InputError, match="never be called"):
        fl.train(UNEQUAL, fl.Robust(type("Typo", (fl.FedAvg,), {"agregate": lambda *_: 0})()))


@pytest.mark.parametrize("text", WRAPPED)
def test_a_wrapped_built_in_is_replayed_and_stacked_and_resumes(
    text, tmp_path, device, trained_rounds
):
    algorithm = resolve(text)
    assert label(algorithm) == text
    recipe = small_recipe(model="mlp:8", participation=0.8)
    with simulation_of(algorithm, recipe=recipe) as simulation:
        assert (simulation.plan.captured, simulation.plan.stack) == (True, 6)
    fl.train(UNEQUAL, text, replace(recipe, rounds=2), checkpoint=tmp_path, device=device)
    resumed = fl.train(UNEQUAL, text, recipe, checkpoint=tmp_path, device=device)
    assert trained_rounds == [1, 2, 3]
    assert resumed.history.equals(fl.train(UNEQUAL, text, recipe, device=device).history)


@dataclass(frozen=True)
class Mine(fl.FedAvg):
    scale: float = 1.0
    worth_trying = {"scale": (0.5, 2)}

    def loss(self, model, x, y, terms):
        return self.scale * nn.functional.cross_entropy(model(x), y)


def test_a_wrapper_shows_what_it_wraps(monkeypatch):
    with simulation_of(fl.Robust(Mine())) as simulation:
        assert simulation.plan.as_written
    assert {h for h in HOOKS if overrides(fl.Robust(Mine()), h)} == {"loss", "send", "combine"}
    assert fl.Robust(Mine()).worth_trying == {"algorithm": [Mine(0.5), Mine(2)]}
    assert fl.Robust("fedprox:mu=1") == fl.Robust(fl.FedProx(1))
    own_rule = type("OwnRule", (fl.Robust,), {"centre": lambda _, changes: changes.mean(0)})
    for wrapper in (fl.Compressed, own_rule):
        with simulation_of(wrapper("fedadam")) as simulation:
            next_round(simulation)
            assert not simulation.server_half.begin_round().state

    def key_of(algorithm):
        return next(keys.run_keys(UNEQUAL, algorithm, SMOOTH, 0))

    inner = (Mine(), Mine(2), fl.FedProx(), fl.FedProx(1))
    found = {key_of(fl.Robust(algorithm)) for algorithm in inner}
    monkeypatch.setattr(fl.FedProx, "revision", 2)
    assert len(found | {key_of(fl.Robust(fl.FedProx()))}) == 5


def test_wrappers_and_attacks_in_a_sweep_a_comparison_and_a_command(tmp_path, monkeypatch):
    attacked = replace(UNEQUAL, attack=fl.Attack())
    jobs = [fl.Job(f, text, SMOOTH) for f in (UNEQUAL, attacked) for text in WRAPPED]
    table = fl.sweep(jobs)
    assert table["algorithm"].tolist() == 2 * WRAPPED
    assert table["attack"].tolist() == 3 * ["none"] + 3 * ["sign:share=0.2"]
    assert set(table["status"]) == {"done"}
    assert fl.curves(table)["epsilon"].notna().sum() == 6
    compared = fl.compare(attacked, ["fedavg", "robust+fedprox"], SMOOTH, seeds=2, budget=1)
    assert compared["mean"].is_monotonic_increasing
    line = (
        "fedlib train digits --split iid --model mlp:8 --rounds 2 --attack labels:0.3 --algorithm"
    )
    monkeypatch.setattr(sys, "argv", [*line.split(), WRAPPED[2], "--out", str(tmp_path / "run")])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0
    assert pd.read_csv(tmp_path / "run/history.csv")["epsilon"].is_monotonic_increasing
    assert "attack labels:share=0.3" in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize("name", ["fedavg", "feddyn", "scaffold", "fednova"])
def test_an_attacker_scales_all_that_carries_its_update(name, device):
    attacked = replace(UNEQUAL, attack=fl.Attack("sign", 0.4, -3))
    found = []
    for federation in (UNEQUAL, attacked):
        with simulation_of(resolve(name), federation, device=device) as simulation:
            w = simulation.server.weights
            found.append((next_round(simulation)[1], simulation.state.clients))
    (honest, honest_states), (sent, states) = found
    assert len(attacked.attackers) == 2
    torch.testing.assert_close(states, honest_states)
    for client, upload in sent.items():
        factor = -3 if client in attacked.attackers else 1
        torch.testing.assert_close(upload.weights - w, factor * (honest[client].weights - w))
        if name == "scaffold":
            expected = factor * honest[client].extras["change"]
            torch.testing.assert_close(upload.extras["change"], expected)


def test_an_attacker_keeps_its_own_layers_true():
    runs = [fl.train(replace(UNEQUAL, attack=a), "alone", SMOOTH) for a in (None, fl.Attack())]
    assert runs[0].history.equals(runs[1].history)


def test_flipped_labels_are_trained_on_and_the_test_set_stays_true():
    attacked = replace(UNEQUAL, attack=fl.Attack("labels", 0.4))
    data, labels = UNEQUAL.dataset, UNEQUAL.dataset.y_train.copy()
    for client in attacked.attackers:
        labels[UNEQUAL.indices[client]] = 2 - labels[UNEQUAL.indices[client]]
    by_hand = replace(UNEQUAL, data=fl.Dataset(data.x_train, labels, data.x_test, data.y_test))
    runs = [fl.train(federation, "fedlc", SMOOTH) for federation in (attacked, by_hand, UNEQUAL)]
    assert runs[0].history.equals(runs[1].history)
    assert not runs[0].history.equals(runs[2].history)


def test_attackers_belong_to_the_federation():
    def attackers(share, **settings):
        attack = fl.Attack(share=share)
        return set(
            fl.Federation("digits", fl.partition.IID(), 20, attack=attack, **settings).attackers
        )

    assert attackers(0) < attackers(0.1) < attackers(0.2) == attackers(0.2, validation=True)
    assert attackers(0.2) != attackers(0.2, seed=1)
    assert "attack" not in UNEQUAL.specification()
    assert replace(UNEQUAL, attack=fl.Attack()).specification()["attack"]["factor"] == -5
    with pytest.raises(fl.InputError, match="no attacker"):
        attackers(0.01)
    for settings in ({"kind": "noise"}, {"factor": 2}, {"kind": "labels", "factor": -1}):
        with pytest.raises(fl.InputError, match=list(settings)[-1].replace("kind", "attack")):
            fl.Attack(**settings)


def test_a_fifth_of_the_clients_ruin_the_mean_and_not_the_median():
    clean = fl.Federation("digits", fl.partition.IID(), 20)
    attacked, recipe = replace(clean, attack=fl.Attack("sign", 0.2)), fl.Recipe("mlp:32", 30)
    usual = fl.train(clean, fl.FedAvg(), recipe).score
    assert usual - fl.train(attacked, fl.FedAvg(), recipe).score > 0.2
    assert usual - fl.train(attacked, fl.Robust(), recipe).score < 0.05


@pytest.mark.parametrize(
    "recipe", [fl.Recipe("ensemble"), fl.Recipe("linear", 5), fl.Recipe("mlp", patience=3)], ids=str
)
def test_private_refuses_whatever_stops_by_validation(recipe):
    with pytest.raises(fl.InputError, match="name another model, such as 'mlp'"):
        fl.Private().check(recipe)


def sending(clients=range(6), **changes):
    class Sending(fl.FedAvg):
        def send(self, client, upload, server):
            return upload._replace(**changes) if client.index in clients else upload

    return Sending()


class Centring(nn.Module):
    """It keeps the mean of the first batch that it reads."""

    def forward(self, x):
        vars(self).setdefault("mean", x.detach().mean(0))
        return x - self.mean


def test_private_refuses_a_model_that_keeps_a_trace_of_the_samples_it_is_checked_on():
    x, y = np.random.default_rng(0).integers(50, size=(40, 4)), np.arange(40) % 2
    tokens = fl.Federation(fl.Dataset(x[:30], y[:30], x[30:], y[30:]), fl.partition.IID(), 3)

    def train(*layers):
        model = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2))
        return fl.train(tokens, fl.Private(), small_recipe(model=model, rounds=1))

    assert train(nn.Embedding(50, 8)).model[-1][-1].in_features == 32
    for layers in ([nn.Embedding(50, 8, max_norm=1)], [nn.Embedding(50, 8), Centring()]):
        with pytest.raises(fl.InputError, match="changes when it reads samples"):
            train(*layers)


@pytest.mark.parametrize("hook", ["select", "personal", "send", "combine", "aggregate"])
def test_a_subclass_of_private_cannot_replace_what_epsilon_rests_on(hook):
    with pytest.raises(fl.InputError, match="subclass cannot replace"):
        type("Leaky", (fl.Private,), {hook: lambda *_: []})()


def test_one_of_thousands_of_clients_moves_the_sum_by_its_clip():
    clients, clip, sums = 3000, 0.01, []
    generator = torch.Generator().manual_seed(0)
    updates = clip * nn.functional.normalize(torch.randn(clients, 611, generator=generator))

    class Summing(fl.FedAvg):
        def aggregate(self, server, mean, _):
            sums.append((mean - server.weights) * clients)
            return server.weights

    with simulation_of(fl.Private(Summing(), clip, noise=0)) as simulation:
        half, server = simulation.server_half, simulation.server
        half.sizes, server.clients = np.ones(clients, int), clients
        blank = fl.Upload(server.weights, server.buffers, [], {}, torch.zeros(()), 1, 1.0)
        for joined in (clients, clients - 1):
            half.begin_round()
            half.cohort, server.cohort = list(range(joined)), joined
            half.end_round(blank._replace(weights=server.weights + u) for u in updates[:joined])
    assert float((sums[0] - sums[1]).norm()) == pytest.approx(clip, 0.005)


def test_the_noise_and_the_cohort_come_from_all_of_the_seed():
    seed, recipe = 2**100 + 1, replace(SMOOTH, participation=0.5, learning_rate=1e-12)
    with Simulation(UNEQUAL, fl.Private(), recipe, seed, Resources("cpu")) as simulation:
        w, sent = next_round(simulation)
    rng = random_stream(seed, Draw.SERVER_RNG, 1)
    assert list(sent) == np.flatnonzero(rng.random(6) < 0.5).tolist()
    assert model_of(simulation) - w == pytest.approx(rng.normal(size=611) / 3, abs=1e-6)


def test_a_private_broadcast_does_not_tell_who_joined():
    with simulation_of(fl.Private(), recipe=replace(SMOOTH, participation=0.5)) as simulation:
        sent = [simulation.server_half.begin_round() for _ in range(5)]
    assert {(b.cohort, b.cohort_samples, b.all_samples) for b in sent} == {(3, None, None)}
    assert simulation.client_half.server_in(sent[0]).rng is None


def test_curves_keep_an_infinite_epsilon_and_a_withheld_loss_as_numbers():
    curves = fl.curves(fl.sweep([fl.Job(UNEQUAL, fl.Private(noise=0), SMOOTH)]))
    assert curves["epsilon"].tolist() == [math.inf] * 3
    assert curves[["epsilon", "train_loss"]].dtypes.tolist() == [float, float]


@pytest.mark.parametrize(
    ("algorithm", "participation", "reason"),
    [
        (fl.Private(delta=1 / 6), 1, "below 1/6"),
        (fl.Robust(rule="krum", share=0.34), 1, "n = 6 clients is f = 2, and Krum"),
        (fl.Robust(rule="trimmed"), 0.5, "n = 3 clients is f = 0"),
    ],
)
def test_a_setting_that_the_number_of_clients_makes_void_is_refused(
    algorithm, participation, reason
):
    with pytest.raises(fl.InputError, match=reason):
        simulation_of(algorithm, recipe=replace(SMOOTH, participation=participation))


@pytest.mark.parametrize(
    "odd", [{"importance": 9.0}, {"extras": {"a": torch.ones(2)}}, {"samples": -83}], ids=str
)
def test_one_odd_upload_does_not_end_a_robust_run(odd):
    with simulation_of(fl.Robust(sending({0}, **odd))) as simulation:
        _, sent = next_round(simulation)
    if "samples" not in odd:  # which no rule reads
        del sent[0]
    assert model_of(simulation) == pytest.approx(np.median(rows_of(sent), 0), abs=1e-6)


def test_uploads_that_a_wrapper_would_be_wrong_for_are_refused():
    sparse = sending(weights=torch.ones(1), indices=torch.tensor([0]))
    for algorithm, reason in [
        (fl.Robust(sparse), "outvotes"),
        (fl.Compressed(sparse), "one compression"),
        (fl.Compressed(sending(extras={"shared": torch.ones(611)})), "as large as the model"),
        (fl.Private(sending(weights=torch.ones(1))), "`send` must return weights"),
        (sending(weights=torch.ones(1)), "`send` must return weights"),
        (sending(indices=torch.tensor([0])), "`send` must return weights"),
        (sending(buffers=torch.ones(1)), "`send` must return buffers"),
    ]:
        with pytest.raises(fl.InputError, match=reason):
            fl.train(UNEQUAL, algorithm, SMOOTH)


@pytest.mark.parametrize(("wrapper", "name"), [(fl.Private, "epsilon"), (fl.Robust, "rejected")])
def test_the_algorithm_inside_cannot_log_over_a_wrappers_column(wrapper, name):
    class Logging(fl.FedAvg):
        def aggregate(self, server, mean, sums):
            server.log(**{name: 0.5})
            return mean

    with pytest.raises(fl.InputError, match=f"also logs '{name}'"):
        fl.train(UNEQUAL, wrapper(Logging()), SMOOTH)


def test_divergence_under_attack_names_the_attackers():
    with pytest.raises(fl.Diverged, match="; attackers scale"):
        fl.train(replace(UNEQUAL, attack=fl.Attack(factor=-3e38)), "fedavg", NORMED)
