"""Stacked and replayed steps give what plain steps give."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine.fast.stacking import StackingWorker
from fedlib.engine.fast.tapes import Tape

from support import assert_same_model, blobs, dropping, normed, small_recipe, smooth

UNEQUAL = blobs(sizes=(23, 9, 40, 5, 31, 17, 1, 26, 33))
MOSTLY_EQUAL = blobs(sizes=(20, 20, 20, 20, 13, 13, 13, 7))


@pytest.fixture
def both(monkeypatch):
    """Checks a run against plain steps, and counts its stacked groups and replayed steps."""

    def train(algorithm, federation=UNEQUAL, device="cpu", replay=None, stacked=None, **changes):
        recipe, groups, replays = small_recipe(**{"model": smooth} | changes), [], []
        finish, play = StackingWorker._finish_together, Tape.replay
        stacked = stacked or device == "cuda" or None
        with monkeypatch.context() as patch:
            patch.setattr(
                StackingWorker, "_finish_together", lambda *a: groups.append(1) or finish(*a)
            )
            patch.setattr(Tape, "replay", lambda tape: replays.append(1) or play(tape))
            run = fl.train(
                federation, algorithm, recipe, device=device, replay=replay, stacked=stacked
            )
            counts = len(groups), len(replays)
            plain = fl.train(federation, algorithm, recipe, device=device, replay=False)
            assert counts == (len(groups), len(replays))
        assert_same_model(run.model.of(2), plain.model.of(2))
        assert run.history["train_loss"].tolist() == pytest.approx(
            plain.history["train_loss"].tolist(), 1e-4
        )
        return counts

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


def dense(*layers, width=8):
    return lambda classes: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 8), *layers, nn.Flatten(), nn.Linear(width, classes)
    )


def spatial(*layers):
    return lambda classes: nn.Sequential(
        nn.Conv2d(2, 4, 3), *layers, nn.Flatten(), nn.LazyLinear(classes)
    )


def twice(layer):
    return dense(layer, nn.Tanh(), layer)


def with_unused(classes):
    model = smooth(classes)
    model.spare = nn.Parameter(torch.ones(3))
    return model


SERIES = nn.Unflatten(1, (2, 4))
ACTIVATIONS = [
    kind
    for name, kind in vars(nn).items()
    if getattr(kind, "__module__", "") == "torch.nn.modules.activation"
    and name not in ("MultiheadAttention", "Threshold", "Softmax2d", "GLU")
]
STOCK = {kind.__name__: dense(kind()) for kind in ACTIVATIONS} | {
    "GLU": dense(nn.GLU(), width=4),
    "Threshold": dense(nn.Threshold(0.1, 0)),
    "in place": dense(nn.ReLU(inplace=True)),
    "Softmax over the batch": dense(nn.Softmax(0)),
    "Softmax over the batch, from the end": dense(nn.LogSoftmax(-2)),
    "Softmax2d over the batch": dense(SERIES, nn.Softmax2d()),
    "one layer twice": twice(nn.Linear(8, 8)),
    "frozen": dense(nn.Linear(8, 8).requires_grad_(False)),
    "an unused parameter": with_unused,
    "Dropout": dense(nn.Dropout()),
    "AlphaDropout": dense(nn.AlphaDropout()),
    "Dropout2d": spatial(nn.Dropout2d()),
    "LayerNorm": dense(nn.LayerNorm(8)),
    "RMSNorm": dense(nn.RMSNorm(8)),
    "GroupNorm": dense(nn.GroupNorm(2, 8)),
    "BatchNorm": dense(nn.BatchNorm1d(8)),
    "BatchNorm, cumulative": dense(nn.BatchNorm1d(8, momentum=None)),
    "BatchNorm, untracked": dense(nn.BatchNorm1d(8, track_running_stats=False)),
    "SyncBatchNorm, untracked": dense(nn.SyncBatchNorm(8, track_running_stats=False)),
    "InstanceNorm": spatial(nn.InstanceNorm2d(4, affine=True)),
    "InstanceNorm, tracked": spatial(nn.InstanceNorm2d(4, track_running_stats=True)),
    "LocalResponseNorm": spatial(nn.LocalResponseNorm(2)),
    "Conv1d": dense(SERIES, nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular")),
    "Conv2d, grouped": spatial(nn.Conv2d(4, 4, 3, groups=2, padding="same", dilation=2)),
    "Conv3d": spatial(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2)),
    "ConvTranspose2d": spatial(nn.ConvTranspose2d(4, 2, 2, stride=2)),
    "MaxPool": spatial(nn.MaxPool2d(2)),
    "MaxPool1d": dense(SERIES, nn.MaxPool1d(2), width=4),
    "AvgPool": spatial(nn.AvgPool2d(2)),
    "LPPool": spatial(nn.LPPool2d(2, 2)),
    "AdaptiveAvgPool": spatial(nn.AdaptiveAvgPool2d(3)),
    "AdaptiveMaxPool": spatial(nn.AdaptiveMaxPool2d(1)),
    "FractionalMaxPool": spatial(nn.FractionalMaxPool2d(2, 2)),
    "padding": spatial(nn.ReflectionPad2d(1), nn.ZeroPad2d(1), nn.ReplicationPad2d(1)),
    "Upsample": spatial(nn.Upsample(scale_factor=2, mode="bilinear")),
    "shuffles": spatial(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2)),
    "Unfold and Fold": spatial(nn.Unfold(2), nn.Fold(4, 2)),
    "Transformer": dense(SERIES, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "Transformer, no dropout": dense(
        SERIES, nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    ),
    "Transformer over the batch": dense(SERIES, nn.TransformerEncoderLayer(4, 2, 8, 0.0)),
}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("kind", STOCK)
def test_each_kind_of_stock_layer(kind, both):
    groups, replays = both("fedavg", MOSTLY_EQUAL, stacked=True, model=STOCK[kind], rounds=2)
    assert groups or replays or "cumulative" in kind


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 0}, {"max_norm": 1}, {"scale_grad_by_freq": True}, {"sparse": True}],
    ids=str,
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_embeddings_keep_their_options(kind, options, both):
    def model(classes):
        return nn.Sequential(kind(6, 4, **options), nn.Flatten(), nn.LazyLinear(classes))

    x = np.random.default_rng(0).integers(6, size=(200, 3))
    federation = fl.Federation(fl.Dataset(x, x[:, 0] % 2, x, x[:, 0] % 2), fl.partition.IID(), 6)
    groups, _ = both("fedavg", federation, model=model)
    assert bool(groups) == (not options)


class Weighted(fl.FedAvg):
    """torch divides by the batch's summed weights, so this is no mean over samples."""

    def begin(self, client, server):
        return {"weights": 1 + (server.round - 1) * client.label_counts.long()}

    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y, terms["weights"].float(), label_smoothing=0.1)


class Spread(fl.FedAvg):
    def begin(self, client, server):
        return {"on": server.round > 1, "samples": 0}

    def loss(self, model, x, y, terms):
        terms["samples"].add_(len(y))
        return F.cross_entropy(logits := model(x), y) + terms["on"] * logits.var(0).sum() / 9

    def finish(self, client, trained, server):
        assert client.terms["samples"] == 2 * client.label_counts.sum()


class Ignoring(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y.masked_fill(y == 2, -100), reduction="sum") / 8


@pytest.mark.parametrize("kind", [Weighted, Spread, Ignoring])
def test_a_vouched_loss_sees_whole_batches_when_stacked(kind, both, device):
    assert both(kind(), MOSTLY_EQUAL, device) == (0, 0)
    assert both(kind(), MOSTLY_EQUAL, device, replay=True)[0] == 6


class Peeking(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y) * (1 + y.sum().item() % 2)


class Masking(fl.FedAvg):
    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y, reduction="none")[y > 0].sum() / 8


class Noisy(fl.FedAvg):
    def correct(self, gradient, weights, terms):
        gradient += 0.01 * torch.randn_like(gradient)


class Rebinding(fl.FedAvg):
    def begin(self, client, server):
        return {"steps": 0.0}

    def correct(self, gradient, weights, terms):
        terms["steps"] = terms["steps"] + 1
        gradient /= terms["steps"]


class Mixing(fl.FedAvg):
    def transform(self, x, terms):
        return x.lerp(x.flip(0), np.random.beta(0.4, 0.4))  # noqa: NPY002


class Reversing(fl.FedAvg):
    def loss(self, model, x, y, terms):
        hidden = model[:2](x)
        if hidden.requires_grad:
            hidden.register_hook(torch.neg)
        return F.cross_entropy(model[2:](hidden), y)


@pytest.mark.parametrize("kind", [Peeking, Masking, Noisy, Rebinding, Mixing, Reversing])
def test_vouched_code_that_vmap_refuses_trains_one_client_at_a_time(kind, both, device):
    assert both(kind(), MOSTLY_EQUAL, device, replay=True)[0] == 0


class Recurrent(nn.Module):
    replayable = True

    def __init__(self, kind, classes):
        super().__init__()
        self.rnn, self.out = kind(12, 8, batch_first=True), nn.Linear(8, classes)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.rnn.flatten_parameters()
        self.out.weight.data = torch.renorm(self.out.weight.data, 2, 0, 0.7)
        self.level = 0.9 * self.level + 0.1 * x.mean()
        return self.out(self.rnn(x.reshape(len(x), 6, 12))[0][:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_vouched_model_may_move_its_tensors(kind, both, device):
    _, replays = both("fedavg", device=device, model=lambda classes: Recurrent(kind, classes))
    assert replays or device == "cuda" or kind is nn.LSTM


def test_a_stacked_run_repeats_whatever_the_lanes():
    federation = fl.Federation("digits", fl.partition.Dirichlet(0.5), 30)
    first, again = (
        fl.train(federation, "scaffold", fl.Recipe("mlp", 3, 1), lanes=n, device="cpu")
        for n in (1, 3)
    )
    assert first.history.equals(again.history)


def test_stacked_scoring_gives_the_plain_fingerprint():
    stacked, plain = (
        fl.fingerprint(UNEQUAL, small_recipe(model=smooth), 2, 10, device="cpu", replay=replay)
        for replay in (None, False)
    )
    torch.testing.assert_close(
        [stacked.means, stacked.losses], [plain.means, plain.losses], atol=1e-5, rtol=0
    )
