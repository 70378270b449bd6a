"""Stacked and replayed steps give what a lane's plain steps give, or are left to the lane."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine.fast import planning as probe
from fedlib.engine.fast.stacking import Stack
from fedlib.engine.fast.tapes import Tape

from support import assert_same_model, blobs, dropping, normed, small_recipe, smooth

UNEQUAL = blobs(sizes=(23, 9, 40, 5, 31, 17, 1, 26, 33))


@pytest.fixture
def both(monkeypatch):
    """Checks a run against plain steps, and counts its stacked groups and replayed steps."""

    def train(algorithm, federation=UNEQUAL, device="cpu", **changes):
        recipe, groups, replays = small_recipe(**{"model": smooth} | changes), [], []
        uploads, replay = Stack._uploads, Tape.replay
        with monkeypatch.context() as patch:
            patch.setattr(Stack, "_uploads", lambda *a: groups.append(1) or uploads(*a))
            patch.setattr(Tape, "replay", lambda tape: replays.append(1) or replay(tape))
            run = fl.train(
                federation, algorithm, recipe, device=device, stacked=device == "cuda" or None
            )
        with monkeypatch.context() as patch:
            patch.setattr(probe, "REPLAYED_UP_TO", 0)
            plain = fl.train(federation, algorithm, recipe, device=device, stacked=False)
        assert_same_model(run.model.of(2), plain.model.of(2))
        assert run.history["train_loss"].tolist() == pytest.approx(
            plain.history["train_loss"].tolist(), 1e-4
        )
        return len(groups), len(replays)

    return train


@pytest.mark.filterwarnings("ignore:without BatchNorm")
@pytest.mark.parametrize("name", fl.algorithms.BY_NAME)
def test_built_in_algorithms_stack_unequal_clients(name, both, device):
    groups, _ = both(name, device=device, participation=0.8, momentum=0.5, clip_norm=1)
    assert (groups >= 3) != (name == "harmofl")


@pytest.mark.parametrize(
    "changes", [{}, {"optimiser": "adamw"}, {"local_steps": 5, "schedule": "cosine"}], ids=str
)
def test_recipes_stack(changes, both):
    groups, replays = both("fedavg", **changes)
    assert groups == 3
    assert replays > 10


def test_noise_and_crops_are_each_clients_own(both):
    noisy = fl.Federation(fl.Subset("digits", size=200), fl.partition.Noise(0.3), 6)
    assert both("fedavg", noisy, model="mlp:8", augment=True)[0] == 3


@pytest.mark.parametrize("model", [normed, dropping])
def test_batch_norm_and_dropout_are_replayed_on_lanes(model, both):
    groups, replays = both("moon", model=model)
    assert groups == 0
    assert replays > 50


class Weighted(fl.FedAvg):
    """torch divides by the batch's summed weights, so this is no mean over samples."""

    def begin(self, client, server):
        return {"weights": 1 + (server.round - 1) * client.label_counts}

    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y, terms["weights"])


class Peeking(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y) * (1 + y.sum().item() % 2)


class Listing(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y) * (1 + sum(y.tolist()))


class Masking(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y, reduction="none")[y > 0].sum()


@pytest.mark.parametrize("kind", [Weighted, Peeking, Listing, Masking])
def test_what_cannot_be_stacked_exactly_is_not(kind, both):
    assert both(kind())[0] == 0


def test_values_kept_in_python_are_not_frozen_into_a_replay(both):
    now = {}

    class Annealed(fl.FedAvg):
        def loss(self, model, x, y, terms):
            return F.cross_entropy(model(x), y) / now.get("round", 1)

        def aggregate(self, server, mean, sums):
            now["round"] = server.round % 3 + 1
            return mean

    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x.flatten(1))

    both(Annealed())
    assert both("fedavg", model=lambda classes: Counting(72, classes)) == (0, 0)


def test_a_stacked_run_repeats_whatever_the_lanes():
    federation = fl.Federation("digits", fl.partition.Dirichlet(0.5), 30)
    first, again = (
        fl.train(federation, "scaffold", fl.Recipe("mlp", 3, 1), lanes=n, device="cpu")
        for n in (1, 3)
    )
    assert first.history.equals(again.history)


def test_stacked_scoring_gives_the_lanes_fingerprint(monkeypatch):
    stacked = fl.fingerprint(UNEQUAL, small_recipe(model=smooth), 2, 10, device="cpu")
    monkeypatch.setattr(probe, "REPLAYED_UP_TO", 0)
    plain = fl.fingerprint(UNEQUAL, small_recipe(model=smooth), 2, 10, device="cpu")
    torch.testing.assert_close(
        [stacked.means, stacked.losses], [plain.means, plain.losses], atol=1e-5, rtol=0
    )
