"""Each algorithm against its equations, written out again."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.algorithms.base import Client
from fedlib.algorithms.harmofl import spectrum, with_amplitude
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, normed, on_the_fixture, plain_loop, small_recipe

K, B, SHARES = np.array([1, 2, 4]), np.array([0, 1, 3]), np.array([1, 2, 5]) / 8


def local_models(w):
    return B + (w - B) * (1 - 0.05 * K) ** 5


def client_with(*counts):
    return Client(0, torch.tensor(counts).float(), 1, 1, 1, {})


@pytest.mark.parametrize("kind", [fl.FedAvgM, fl.FedAdam, fl.FedYogi])
def test_server_optimisers(kind):
    w, m, v = 0, 0, 1e-6
    for _ in range(6):
        delta = SHARES @ local_models(w) - w
        if kind is fl.FedAvgM:
            m = 0.9 * m + delta
            w += m
            continue
        m = 0.9 * m + 0.1 * delta
        v -= 0.01 * (v - delta**2 if kind is fl.FedAdam else delta**2 * np.sign(v - delta**2))
        w += 0.01 * m / (v**0.5 + 1e-3)
    assert on_the_fixture(kind, 6) == pytest.approx(w, rel=1e-5)


def test_adam_without_memory_steps_by_the_sign():
    delta = SHARES @ local_models(0)
    expected = 0.01 * delta / (abs(delta) + 1e-3)
    assert on_the_fixture(fl.FedAdam, 1, beta1=0, beta2=0) == pytest.approx(expected)


def uploads(simulation):
    seen = {}
    train_round(simulation, observe=lambda client, model: seen.update({client: model.weights}))
    return seen


def test_fednova_normalises_unequal_work():
    recipe, federation = small_recipe(momentum=0.9), blobs()
    with Simulation(federation, fl.FedNova(), recipe, 0, Resources("cpu")) as simulation:
        w, trained = simulation.server.weights, uploads(simulation)
    p = federation.sizes / federation.sizes.sum()
    steps = [2 * math.ceil(size / 8) for size in federation.sizes]
    a = [sum(0.9**j for t in range(count) for j in range(t + 1)) for count in steps]
    expected = w - float(p @ a) * sum(p[i] * (w - u) / a[i] for i, u in trained.items())
    torch.testing.assert_close(simulation.server.weights, expected)


def test_feddyn_under_partial_participation():
    recipe = small_recipe(participation=0.5)
    with Simulation(blobs(), fl.FedDyn(), recipe, 0, Resources("cpu")) as simulation:
        h = [0] * 4
        for _ in range(4):
            w, trained = simulation.server.weights, uploads(simulation)
            for client, u in trained.items():
                h[client] = h[client] + u - w
            mean = sum(trained.values()) / 2
            torch.testing.assert_close(simulation.server.weights, mean + sum(h) / 4)
            torch.testing.assert_close(fl.FedDyn().scored(simulation.server), mean)


def test_feddyn_needs_a_positive_alpha_and_warns_of_tiny_clients():
    with pytest.raises(fl.InputError, match="alpha"):
        fl.FedDyn(alpha=0)
    with pytest.warns(UserWarning, match="unstable"):
        fl.train(blobs(), fl.FedDyn(alpha=6), small_recipe(rounds=1))


def test_scaffolds_server_variate_is_the_weighted_mean_of_the_clients():
    recipe, federation = small_recipe(participation=0.5, schedule="cosine"), blobs()
    q = federation.sizes / federation.sizes.sum()
    with Simulation(federation, fl.Scaffold(), recipe, 0, Resources("cpu")) as simulation:
        for _ in range(3):
            train_round(simulation)
            mean = sum(q[i] * state["c"] for i, state in simulation.state.clients.items())
            torch.testing.assert_close(simulation.server.state["c"], mean)


def test_logit_adjustments():
    client = client_with(16, 4, 0)
    assert fl.FedRS().begin(client, None)["scale"].tolist() == [1, 1, 0.5]
    assert fl.FedRS(rule="reference").begin(client, None)["scale"].tolist() == [1, 0.625, 0.5]
    assert fl.FedLC().begin(client, None)["offset"].tolist() == pytest.approx([0.5, 0.5**0.5, 100])


def test_fedrs_at_zero_leaves_absent_classes_alone():
    model, algorithm = nn.Linear(4, 3), fl.FedRS(alpha=0)
    terms = algorithm.begin(client_with(3, 1, 0), None)
    algorithm.loss(model, torch.rand(4, 4), torch.tensor([0, 0, 0, 1]), terms).backward()
    assert model.weight.grad.any(1).tolist() == model.bias.grad.bool().tolist() == [1, 1, 0]


def test_moon_equals_a_plain_version(device):
    previous = {}

    def gradient(local, x, y, client, server, **_):
        z = local[:-1](x)
        loss = F.cross_entropy(local[-1](z), y)
        if client in previous:
            others = (copy.deepcopy(m).eval()[:-1](x).detach() for m in (server, previous[client]))
            logits = torch.stack([F.cosine_similarity(z, other) for other in others], 1) / 0.4
            loss = loss + 3 * F.cross_entropy(logits, torch.zeros_like(y))
        loss.backward()

    recipe = small_recipe(
        model=lambda classes: fl.models.with_projection_head(normed(classes), 16),
        rounds=4,
        participation=0.75,
        momentum=0.5,
    )
    expected = plain_loop(blobs(), recipe, 0, gradient, previous.update)
    assert_same_model(fl.train(blobs(), fl.Moon(3, 0.4), recipe, device=device).model, expected)


def test_moon_with_identical_references_adds_ln_2_and_no_gradient():
    model, other = normed(3), normed(3).eval()
    x, y = torch.rand(5, 2, 6, 6), torch.arange(5) % 3
    extra = fl.Moon().loss(model, x, y, {"global": other, "previous": other})
    extra = extra - F.cross_entropy(model(x), y)
    assert extra.item() == pytest.approx(math.log(2))
    assert max(g.abs().max() for g in torch.autograd.grad(extra, model.parameters())) < 1e-6


def test_moon_says_what_it_needs_of_a_model():
    recipe = small_recipe(
        model=lambda classes: nn.Sequential(nn.Conv2d(2, classes, 6), nn.Flatten())
    )
    with pytest.raises(fl.InputError, match="nn.Linear"):
        fl.train(blobs(), "moon", recipe)


@pytest.mark.parametrize("mode", ["zero-frequency", "full"])
def test_harmofl_equals_a_plain_version(mode, device):
    running, frozen = {}, []

    def normalise(x, amplitude):
        transformed = torch.fft.fft2(x)
        swapped = transformed.abs()
        bins = slice(None) if mode == "full" else slice(1)
        swapped[..., bins, bins] = amplitude[..., bins, bins]
        return torch.fft.ifft2(swapped * torch.exp(1j * transformed.angle())).real

    def gradient(local, x, y, client, round_, **_):
        if round_ == 1:
            own = torch.fft.fft2(x).abs().mean(0)
            running[client] = 0.9 * running.get(client, own) + 0.1 * own
        x = normalise(x, running[client] if round_ == 1 else frozen[0])
        first = torch.autograd.grad(F.cross_entropy(local(x), y), local.parameters())
        norm, perturbed = torch.cat([g.flatten() for g in first]).norm(), copy.deepcopy(local)
        for parameter, g in zip(perturbed.parameters(), first, strict=True):
            parameter.data += 0.2 * g / (norm + 1e-12)
        F.cross_entropy(perturbed(x), y).backward()
        for parameter, twin in zip(local.parameters(), perturbed.parameters(), strict=True):
            parameter.grad = twin.grad

    def after(_):
        frozen.append(sum(running.values()) / len(running))

    recipe, federation = small_recipe(participation=0.75, momentum=0.5), blobs()
    expected = plain_loop(federation, recipe, 0, gradient, after)
    run = fl.train(federation, fl.HarmoFL(0.2, mode), recipe, device=device)
    assert_same_model(run.model[-1], expected)
    x = torch.tensor(federation.dataset.x_test)
    torch.testing.assert_close(run.model(x), expected(normalise(x, frozen[0])), atol=1e-4, rtol=0)


@pytest.mark.parametrize("full", [False, True])
def test_an_images_own_amplitude_returns_it(full):
    x = torch.rand(1, 3, 5, 8)
    torch.testing.assert_close(with_amplitude(x, spectrum(x, full).abs()[0]), x)


def test_a_hook_may_keep_the_lanes_own_tensors():
    class Keeper(fl.FedAvg):
        def finish(self, client, trained, server):
            client.state["last"] = trained.weights
            return {"sum": trained.weights}

        def aggregate(self, server, mean, sums):
            return sums["sum"] / server.cohort

    with Simulation(blobs(), Keeper(), small_recipe(), 0, Resources("cpu", 1)) as simulation:
        trained = uploads(simulation)
    assert all(simulation.state.clients[i]["last"].equal(u) for i, u in trained.items())
    torch.testing.assert_close(simulation.server.weights, sum(trained.values()) / 4)
