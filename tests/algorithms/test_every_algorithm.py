"""The checks that every algorithm passes alike."""

import pytest
import torch

import fedlib as fl

from support import assert_same_model, blobs, dropping, on_the_fixture, small_recipe

EVERY = [kind() for kind in fl.algorithms.ALL]
EVERY += [fl.FedRS(rule="reference"), fl.HarmoFL(amplitude="full")]


@pytest.mark.parametrize("algorithm", EVERY, ids=str)
@pytest.mark.parametrize(
    "changes",
    [{}, {"participation": 0.5, "momentum": 0.5, "precision": "auto", "model": dropping}],
    ids=["plain", "partial"],
)
def test_learns_and_repeats_with_batch_norm(algorithm, changes, device):
    recipe = small_recipe(rounds=16, **changes)
    run, again = (fl.train(blobs(), algorithm, recipe, device=device) for _ in range(2))
    assert run.history["accuracy"].iloc[-1] > (0.8 if run.model.personal else 0.9)
    assert run.history.equals(again.history)
    norm = next(m for m in run.model.of(2).modules() if isinstance(m, torch.nn.BatchNorm2d))
    assert norm.running_mean.any()
    assert (norm.running_var > 0).all()


@pytest.mark.parametrize(
    ("algorithm", "changes", "sizes"),
    [
        (fl.FedProx(mu=0), {}, None),
        (fl.FedProx(mu=1), {"local_epochs": 1, "batch_size": 64}, None),
        (fl.FedRS(alpha=1), {}, None),
        (fl.FedRS(alpha=1, rule="reference"), {}, None),
        (fl.FedLC(tau=0), {}, None),
        (fl.FedLC(), {}, (24,)),
        (fl.Moon(mu=0), {}, None),
        (fl.Moon(), {"rounds": 1}, None),
        (fl.HarmoFL(alpha=0, amplitude=None), {}, None),
        (fl.Scaffold(), {"rounds": 1}, None),
        (fl.FedNova(), {}, (17, 20, 24, 18)),
        (fl.FedAvgM(beta=0), {}, None),
    ],
    ids=str,
)
def test_reduces_to_fedavg(algorithm, changes, sizes, device):
    federation = blobs(sizes) if sizes else blobs()
    recipe = small_recipe(momentum=0.5, participation=0.75, **changes)
    ours, fedavg = (fl.train(federation, a, recipe, device=device) for a in (algorithm, "fedavg"))
    assert_same_model(ours.model, fedavg.model)


@pytest.mark.parametrize("algorithm", EVERY[1:], ids=str)
def test_otherwise_differs_from_fedavg(algorithm):
    ours, fedavg = (fl.train(blobs(), a, small_recipe()).history for a in (algorithm, "fedavg"))
    assert (ours["loss"] - fedavg["loss"]).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (fl.FedAvg, {}, (1.362978, 1.975152, 2.474295)),
        (fl.FedProx, {"mu": 1}, (1.236759, 1.855561, 2.475211)),
        (fl.FedDyn, {"alpha": 1}, (1.515858, 2.440545, 2.56)),
        (fl.Scaffold, {}, (1.362978, 2.049742, 2.56)),
        (fl.Scaffold, {"momentum": 0.9}, (3.220578, 2.411326, 2.56)),
    ],
)
def test_the_numerical_fixture(kind, settings, expected, device):
    found = [on_the_fixture(kind, rounds, device=device, **settings) for rounds in (1, 2, 200)]
    assert found == pytest.approx(expected, abs=1e-5)
