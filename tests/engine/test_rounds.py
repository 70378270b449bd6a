import copy
import dataclasses
import gc
import random
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine import hardware
from fedlib.engine.networks import initial_model
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, dropping, normed, plain_loop, small_recipe, smooth

DIGITS = fl.Federation("digits", fl.partition.Dirichlet(0.5))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"momentum": 0.9, "clip_norm": 0.5},
        {"participation": 0.5, "schedule": "cosine", "rounds": 5},
        {"clip_norm": None, "weight_decay": 0, "batch_size": 64},
        {"local_steps": 7},
        {"optimiser": "adam", "model": smooth, "local_steps": 9},
        {"optimiser": "adamw", "model": smooth, "weight_decay": 0.5, "schedule": "cosine"},
    ],
    ids=",".join,
)
def test_equals_a_plain_loop(changes, device):
    federation, recipe = blobs(), small_recipe(**changes)
    run = fl.train(federation, fl.FedAvg(), recipe, 3, device=device)
    expected = plain_loop(federation, recipe, 3)
    assert_same_model(run.model, expected)
    data = federation.dataset
    loss = F.cross_entropy(expected(torch.tensor(data.x_test)), torch.tensor(data.y_test))
    assert run.history["loss"].iloc[-1] == pytest.approx(loss.item(), abs=1e-4)


def test_one_full_batch_step_is_centralised_gradient_descent(device):
    federation = blobs()
    recipe = small_recipe(model="mlp", rounds=1, local_epochs=1, batch_size=99, clip_norm=None)
    data = federation.dataset
    model = initial_model(recipe, data, 0)
    F.cross_entropy(model(torch.tensor(data.x_train)), torch.tensor(data.y_train)).backward()
    torch.optim.SGD(model.parameters(), 0.05, weight_decay=1e-3).step()
    assert_same_model(fl.train(federation, "fedavg", recipe, device=device).model, model)


@pytest.mark.parametrize("model", ["cnn", "resnet18:width=4"])
def test_a_seed_fixes_the_history(model, device):
    noisy = fl.Federation("digits", fl.partition.Noise(0.1, fl.partition.Labels(3)))
    recipe = fl.Recipe(model, rounds=2, local_epochs=1, augment=True, participation=0.5)
    first, again, other = (fl.train(noisy, "fedavg", recipe, s, device=device) for s in (0, 0, 1))
    pd.testing.assert_frame_equal(first.history, again.history, check_exact=True)
    assert not first.history.equals(other.history)


def test_dropout_depends_on_neither_lanes_nor_the_global_generator(device):
    federation, recipe = blobs(sizes=(20, 21, 19, 22, 18)), small_recipe(model=dropping)
    runs = []
    for lanes in (1, 3):
        torch.manual_seed(lanes)
        runs.append(fl.train(federation, "fedavg", recipe, lanes=lanes, device=device))
    assert_same_model(runs[0].model, runs[1].model, tolerance=0)


def test_an_algorithms_own_random_draws_follow_the_seed():
    class Jittery(fl.FedAvg):
        def begin(self, client, server):
            return {"scale": torch.rand(())}

        def correct(self, gradient, weights, terms):
            gradient.mul_(terms["scale"]).add_(torch.randn_like(gradient), alpha=0.01)

        def aggregate(self, server, mean, sums):
            return mean + 0.01 * torch.randn_like(mean)

    first, again = (fl.train(blobs(), Jittery(), small_recipe(), device="cpu") for _ in range(2))
    assert_same_model(first.model, again.model, tolerance=0)


def test_bfloat16_is_kept_from_maps_narrower_than_their_stride():
    recipe = fl.Recipe("resnet18:width=4", rounds=1, local_epochs=1)
    exact = dataclasses.replace(recipe, precision="float32")
    runs = [fl.train(DIGITS, "fedavg", r, device="cpu") for r in (recipe, exact)]
    assert runs[0].history.equals(runs[1].history)
    with pytest.raises(fl.InputError, match="narrower"):
        fl.train(DIGITS, "fedavg", dataclasses.replace(recipe, precision="bfloat16"), device="cpu")


def test_training_leaves_global_state_alone():
    def state():
        threads = []
        fresh = threading.Thread(target=lambda: threads.append(torch.get_num_threads()))
        fresh.start()
        fresh.join()
        return (
            (torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads(), threads),
            (torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32),
            (threading.active_count(), (torch.tensor(1e-39) * 2).item()),
        )

    fl.train(blobs(), "fedavg", small_recipe(rounds=1))  # starts tqdm's own thread
    before = state()
    fl.train(blobs(), "moon", small_recipe(model=dropping))
    assert state() == before


class Viewing(nn.Module):
    """Habits of hand-written models: .view(), F.dropout, unused, frozen and rebound tensors."""

    def __init__(self, classes):
        super().__init__()
        self.conv, self.unused = nn.Conv2d(2, 4, 3), nn.Linear(2, 2)
        self.frozen = nn.Linear(64, 16).requires_grad_(False)
        self.out = nn.LazyLinear(classes)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.level = 0.5 * self.level + 0.5 * x.detach().mean()
        x = F.dropout(self.conv(x).relu(), 0.1, self.training)
        return self.out(self.frozen(x.view(len(x), -1)))


def test_a_hand_written_model_trains(device):
    recipe, federation = small_recipe(model=Viewing, rounds=10, precision="auto"), blobs()
    run = fl.train(federation, "fedavg", recipe, device=device)
    assert isinstance(network := run.model[-1], Viewing)
    assert run.history["accuracy"].iloc[-1] > 0.9
    assert network.level == pytest.approx(1, abs=0.3)
    assert network.frozen.weight.equal(initial_model(recipe, federation.dataset, 0).frozen.weight)


def test_a_module_is_the_starting_point_and_is_not_changed():
    model = normed(3)
    before = copy.deepcopy(model)
    run = fl.train(blobs(), "fedavg", small_recipe(model=model, learning_rate=1e-9))
    assert_same_model(model, before, tolerance=0)
    torch.testing.assert_close(run.model[-1][0].weight, before[0].weight)


def test_batch_norm_never_meets_a_batch_of_one(device):
    def model(classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(72, classes), nn.BatchNorm1d(classes))

    federation = blobs(sizes=(17, 9, 1))
    assert fl.train(federation, "fedavg", small_recipe(model=model), device=device).score > 0.8
    with pytest.raises(fl.InputError, match="batch_size"):
        fl.train(federation, "fedavg", small_recipe(model=model, batch_size=1))


@pytest.mark.parametrize("algorithm", ["fedavg", "feddyn", "harmofl", "harmofl:amplitude=full"])
def test_the_returned_model_is_the_scored_one(algorithm):
    run = fl.train(DIGITS, algorithm, fl.Recipe(rounds=2, precision="float32"))
    data = DIGITS.dataset
    logits = run.model(torch.tensor(data.x_test).permute(0, 3, 1, 2) / 255)
    loss = F.cross_entropy(logits, torch.tensor(data.y_test)).item()
    assert loss == pytest.approx(run.history["loss"].iloc[-1], abs=1e-5)
    right = run.predict(data.x_test) == data.y_test.astype(str)
    assert right.mean() == pytest.approx(run.history["accuracy"].iloc[-1])


def test_mixed_precision_learns_as_float32_does(device):
    recipes = (fl.Recipe("mlp", rounds=8, precision=p) for p in ("bfloat16", "float32"))
    mixed, exact = (fl.train(DIGITS, "fedavg", recipe, device=device) for recipe in recipes)
    assert not mixed.history.equals(exact.history)
    assert mixed.score == pytest.approx(exact.score, abs=0.02)
    assert {parameter.dtype for parameter in mixed.model.parameters()} == {torch.float32}


def test_a_compiled_loss_gives_the_same_model(device, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    if device == "cpu":  # tracing is what can go wrong, and needs no C++ compiler
        monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=backend, **k))
    runs = [fl.train(blobs(), "fedrs", small_recipe(), device=device, compile=c) for c in (0, 1)]
    assert graphs or device == "cuda"
    assert_same_model(runs[0].model, runs[1].model)


def test_divergence_names_round_client_and_remedy(device):
    recipe = small_recipe(model="mlp", learning_rate=1e6, clip_norm=None)
    with pytest.raises(fl.Diverged, match=r"round 1, on client \d.*learning_rate.*clip_norm"):
        fl.train(blobs(), "fedavg", recipe, device=device)
    with pytest.raises(fl.Diverged, match="round 1"):
        fl.fingerprint(blobs(), recipe, device=device)


def crowd(clients):
    x, y = np.random.default_rng(0).normal(size=(2 * clients, 4)), np.arange(2 * clients) % 2
    return fl.Federation(fl.Dataset(x, y, x[:8], y[:8]), fl.partition.IID(), clients)


def live_tensor_bytes():
    gc.collect()
    tensors = (o for o in gc.get_objects() if type(o) is torch.Tensor)
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize(("algorithm", "stateful"), [(fl.FedAvg(), False), (fl.Scaffold(), True)])
def test_only_clients_that_have_trained_hold_state(algorithm, stateful):
    recipe = fl.Recipe("mlp:8", rounds=2, local_epochs=1, participation=0.01)
    with Simulation(crowd(10_000), algorithm, recipe, 0, Resources("cpu")) as simulation:
        train_round(simulation)
        train_round(simulation)
    trained = {client for r in (1, 2) for client in simulation.server_half.draw_cohort(r)}
    assert set(simulation.state.clients) == (trained if stateful else set())


def test_a_round_holds_few_uploads_at_a_time():
    recipe, seen = fl.Recipe("mlp:700", rounds=1, local_epochs=1), []  # 2 MB each
    with Simulation(crowd(400), fl.FedAvg(), recipe, 0, Resources("cpu", 1)) as simulation:
        simulation.lanes.backlog, before = 4, live_tensor_bytes()
        train_round(simulation, observe=lambda c, _: c % 133 or seen.append(live_tensor_bytes()))
        assert len(seen) == 4
        assert max(seen) - before < 20 * simulation.server.weights.nbytes


@pytest.mark.parametrize(("spread", "expected"), [(True, {0: 3, 1: 1}), (False, {0: 1, 1: 1})])
def test_a_client_with_most_of_the_work_gets_spare_cores(spread, expected, monkeypatch):
    cores = {}

    class Watch(fl.FedAvg):
        replayable = True

        def finish(self, client, trained, server):
            cores[client.index] = torch.get_num_threads()

    monkeypatch.setattr(hardware, "most_lanes", lambda _: 4)
    using = Resources("cpu", spread=spread)
    with Simulation(blobs((80, 20)), Watch(), fl.Recipe("mlp:1000"), 0, using) as simulation:
        train_round(simulation)
    assert cores == expected


def test_lanes_fit_the_free_memory_and_state_that_cannot_is_refused(monkeypatch):
    recipe = fl.Recipe("mlp:500", rounds=1, local_epochs=1)  # 1 MB
    monkeypatch.setattr(hardware, "free_memory", lambda _: 30 * 2**20)
    with Simulation(crowd(100), fl.FedAvg(), recipe, 0, Resources("cpu", 8)) as simulation:
        assert 1 <= len(simulation.lanes.workers) <= 3
    with pytest.raises(fl.InputError, match=r"feddyn's state for 100 clients needs 0\.09 GiB"):
        fl.train(crowd(100), "feddyn", recipe)
    assert fl.train(crowd(100), "feddyn", dataclasses.replace(recipe, participation=0.05)).score


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: fl.Recipe(participation=20), "participation"),
        (lambda: fl.Recipe(rounds=0), "rounds"),
        (lambda: fl.Recipe(learning_rate=float("nan")), "learning_rate"),
        (lambda: fl.Recipe(model="resnet-18"), "did you mean 'resnet18'"),
        (lambda: fl.train(blobs(), fl.FedAvg), "instance"),
        (lambda: fl.train(blobs(), "fedavg", small_recipe(augment=True)), "augment"),
        (lambda: fl.train(blobs(), "fedavg", small_recipe(model=normed(7))), "2×3 logits"),
        (lambda: fl.train(DIGITS, "fedavg", small_recipe()), r"samples of \(1, 8, 8\)"),
        (lambda: fl.train(blobs(shape=(5,)), "fedavg", fl.Recipe("cnn")), "mlp"),
        (lambda: fl.train(blobs(), "fedavg", fl.Recipe("mlp:width=200000")), "GiB.*width"),
        (lambda: fl.train(blobs(), "scaffold", fl.Recipe(optimiser="adam")), "scaffold.*SGD"),
        (lambda: fl.train(blobs(), "fednova", fl.Recipe(optimiser="adamw")), "fednova.*adamw"),
        (lambda: fl.Recipe(optimiser="adam", momentum=0.9), "momentum"),
        (lambda: fl.train(blobs(), device="cuda:99"), "device"),
    ],
)
def test_bad_settings_are_named(make, named):
    with pytest.raises(fl.InputError, match=named):
        make()
