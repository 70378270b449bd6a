"""Users' models train as they were written, or are refused in words that name the cause."""

import contextlib
import os
import subprocess
import sys
import threading
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine.networks import initial_model
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, plain_loop, small_recipe

FLAT = blobs(shape=(6,))


def train(model, federation=FLAT, **changes):
    return fl.train(federation, "fedavg", small_recipe(model=model, standardise=True, **changes))


def test_a_narrow_resnet_trains_without_avx512():
    code = """import fedlib as fl
digits = fl.Federation(fl.Subset("digits", size=600, image_size=24), fl.partition.Dirichlet(0.5), 4)
recipe = fl.Recipe("resnet18:4", 3, 2, precision="float32")
assert fl.train(digits, "fedavg", recipe, device="cpu").score > 0.15"""
    subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        check=True,
        timeout=200,
    )


@pytest.mark.parametrize(("channels", "guarded"), [(7, True), (8, False)])
def test_any_strided_pointwise_convolution_of_few_channels_is_steered_round(channels, guarded):
    class Functional(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.first, self.kernel = (
                nn.Conv2d(2, channels, 1),
                nn.Parameter(torch.randn(9, channels, 1, 1) / 3),
            )
            self.last = nn.Linear(9, classes)

        def forward(self, x):
            return self.last(F.conv2d(self.first(x), self.kernel, stride=2).mean((2, 3)))

    federation, recipe = blobs(shape=(2, 16, 16)), small_recipe(model=Functional)
    with Simulation(federation, fl.FedAvg(), recipe, 0, Resources("cpu")) as simulation:
        assert simulation.plan.guarded == guarded
    assert_same_model(fl.train(federation, "fedavg", recipe).model, plain_loop(federation, recipe))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32])
def test_tokens_reach_a_model_unscaled(dtype):
    class Reader(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.table, self.rnn, self.out = (
                nn.Embedding(40, 8),
                nn.LSTM(8, 16, batch_first=True),
                nn.Linear(16, classes),
            )

        def forward(self, tokens):
            return self.out(
                self.rnn(self.table(tokens.long() if dtype is np.float32 else tokens))[0][:, -1]
            )

    x = np.random.default_rng(0).integers(28, 40, size=(300, 4))
    data = fl.Dataset(
        x[:240].astype(dtype), x[:240, -1] % 3, x[240:].astype(dtype), x[240:, -1] % 3
    )
    run = train(Reader, fl.Federation(data, fl.partition.IID(), 3), learning_rate=0.5, rounds=8)
    assert (run.predict(data.x_test) == data.y_test.astype(str)).mean() > 0.9


def test_a_looked_up_column_stays_whole_while_the_others_are_scaled():
    class Mixed(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.table, self.line = nn.Embedding(20, classes), nn.Linear(1, classes)

        def forward(self, x):
            return self.table(x[:, 0].long()) + self.line(x[:, 1:])

    x, y = np.c_[np.arange(60) % 20, 1000.0 * np.arange(60)], np.arange(60) % 2
    scaling = train(Mixed, fl.Federation(fl.Dataset(x, y, x, y), fl.partition.IID(), 2)).model[0]
    assert scaling.deviation[0].tolist() == pytest.approx([1, x[:, 1].std()])


Both = namedtuple("Both", "logits aux_logits")
WRAPPINGS = {
    "in training only": lambda z, x, training: Both(z, z + 1) if training else z,
    "after features": lambda z, x, training: (x, z),
    "a dict": lambda z, x, training: {"hidden": x, "logits": z},
    "an object": lambda z, x, training: types.SimpleNamespace(loss=None, logits=z),
}


@pytest.mark.parametrize("way", WRAPPINGS)
def test_logits_are_found_in_a_larger_output(way):
    class Wrapping(nn.Linear):
        def forward(self, x):
            return WRAPPINGS[way](super().forward(x), x, self.training)

    run, plain = train(lambda c: Wrapping(6, c)), train(lambda c: nn.Linear(6, c))
    torch.testing.assert_close(run.model(torch.ones(1, 6)), plain.model(torch.ones(1, 6)))


class EvalOnly(nn.Linear):
    def forward(self, x):
        assert not self.training, "needs targets"
        return super().forward(x)


def locked(classes):
    model = nn.Linear(6, classes)
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (nn.Sequential(nn.Linear(6, 3), nn.Softmax(1)), "probabilities"),
        (nn.Sequential(nn.Linear(6, 3), nn.Sigmoid()), "probabilities"),
        (EvalOnly(6, 3), "fails in training mode: needs targets"),
        (locked, "cannot be copied"),
    ],
)
def test_models_that_cannot_train_are_refused(model, named):
    with pytest.raises(fl.InputError, match=named):
        train(model)


@pytest.mark.parametrize(("frozen", "whole"), [(True, False), (True, True), (False, True)])
def test_only_a_frozen_part_stays_in_eval_mode(frozen, whole):
    model = nn.Sequential(
        nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)), nn.BatchNorm1d(8), nn.Linear(8, 3)
    )
    model[0].requires_grad_(not frozen).eval()
    trained = train(model.train(False) if whole else model).model[-1]
    assert trained[0][1].running_mean.any() != frozen
    assert trained[1].running_mean.any()


def test_a_buffer_that_no_client_changed_keeps_its_bits():
    model = nn.Linear(6, 3)
    model.register_buffer("mask", torch.tensor([1, 0.1, -torch.inf]))
    model.register_buffer("turn", torch.tensor([1j]))
    assert train(model).model[-1].mask.equal(model.mask)
    assert fl.fingerprint(FLAT, small_recipe(model=model), 2).means[-1] > 0


def test_torchvisions_builders_get_the_classes_and_no_weights():
    data = blobs(shape=(3, 8, 8)).dataset
    assert initial_model(fl.Recipe(torchvision.models.resnet18), data, 0).fc.out_features == 3


@contextlib.contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    assert torch.get_default_dtype() == torch.float64
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [
        doubles,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_torchs_own_settings_change_nothing(setting, tmp_path):
    with setting():
        run = train("mlp:8")
        fl.save(run, tmp_path)
    assert run.history.equals(train("mlp:8").history)
