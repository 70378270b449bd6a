"""Hooks mean what they seem to, and personal weights stay on their clients."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import fedlib as fl
from fedlib.engine.networks import initial_model
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, normed, plain_loop, small_recipe

FEDERATION, RECIPE = blobs(sizes=(43, 29, 40, 25)), small_recipe(clip_norm=None)


def model_of(algorithm, recipe=RECIPE):
    return fl.train(FEDERATION, algorithm, recipe).model


def test_fedprox_written_in_loss_or_by_returning_is_fedprox():
    class InLoss(fl.FedAvg):
        def begin(self, client, server):
            return {"anchor": server.weights}

        def loss(self, model, x, y, terms):
            distance = parameters_to_vector(model.parameters()) - terms["anchor"]
            return F.cross_entropy(model(x), y) + distance.square().sum() / 2

    class Returning(fl.FedProx):
        def correct(self, gradient, weights, terms):
            return gradient + weights - terms["anchor"]

    for algorithm in (InLoss(), Returning()):
        assert_same_model(model_of(algorithm), model_of(fl.FedProx(mu=1)))


def test_a_hook_can_ask_which_slice_is_which_layer():
    class HoldsTheFirst(fl.FedAvg):
        def begin(self, client, server):
            return {"first": server.slices["0.weight"]}

        def correct(self, gradient, weights, terms):
            gradient[terms["first"]] = 0

    start = initial_model(RECIPE, FEDERATION.dataset, 0)
    trained = model_of(HoldsTheFirst(), small_recipe(weight_decay=0))[-1]
    assert trained[0].weight.allclose(start[0].weight)
    assert not trained[4].weight.allclose(start[4].weight)


def test_two_calls_of_backward_give_two_gradients():
    class Twice(fl.FedAvg):
        def gradient(self, replica, backward):
            first = backward()
            replica.weights.add_(1)
            backward()
            replica.weights.sub_(1)
            return first

    recipe = small_recipe(model=lambda c: nn.Sequential(nn.Flatten(), nn.Linear(72, c)))
    assert_same_model(model_of(Twice(), recipe), model_of("fedavg", recipe))


def test_begin_may_set_the_steps_and_what_would_do_nothing_is_refused():
    def setting(name, hook):
        return type(
            "Setting", (fl.FedAvg,), {hook: lambda _, client, *__: setattr(client, name, 3) or {}}
        )()

    assert_same_model(
        model_of(setting("steps", "begin")),
        model_of("fedavg", small_recipe(local_steps=3, clip_norm=None)),
    )
    for name, hook in [("steps", "finish"), ("weight", "begin")]:
        with pytest.raises(fl.InputError, match=f"client.{name}"):
            model_of(setting(name, hook))
    with pytest.raises(fl.InputError, match="`aggregate` must return"):
        model_of(type("Forgetful", (fl.FedAvg,), {"aggregate": lambda *_: None})())


class Median(fl.FedAvg):
    def combine(self, server, uploads):
        sound = [upload for upload in uploads if upload.weights.isfinite().all()]
        buffers = torch.stack([upload.buffers for upload in sound]).median(0).values
        return super().combine(server, sound)._replace(buffers=buffers)


def test_combine_sees_every_upload_at_once():
    with Simulation(FEDERATION, Median(), RECIPE, 0, Resources("cpu")) as simulation:
        sent = []
        train_round(simulation, observe=lambda _, upload: sent.append(upload.buffers))
    assert simulation.server.buffers.equal(torch.stack(sent).median(0).values)


def test_send_changes_one_upload_and_combine_may_drop_it():
    class Spoiling(fl.FedAvg):
        def send(self, client, upload, server):
            spoilt = upload._replace(
                weights=upload.weights * torch.nan, loss=upload.loss * torch.nan
            )
            return spoilt if client.index == 1 else upload

    class Both(Spoiling, Median): ...

    with pytest.raises(fl.Diverged, match="round 1, on client 1"):
        model_of(Spoiling())
    assert fl.train(FEDERATION, Both(), RECIPE).score > 0.8


def test_uploads_that_cannot_all_be_kept_are_refused(monkeypatch):
    monkeypatch.setattr("fedlib.engine.hardware.free_memory", lambda _: 40 * 2**20)
    many = fl.Federation("digits", fl.partition.IID(), 50)
    with pytest.raises(fl.InputError, match="sees 50 uploads at once"):
        fl.train(many, Median(), fl.Recipe("mlp:500", 1, 1))


@pytest.mark.parametrize(
    "name",
    [
        "agregate",
        "Loss",
        "transfrom",
        "finished",
        "select_clients",
        "combine_uploads",
        "aggregate_updates",
    ],
)
def test_a_method_that_is_nearly_a_hook_is_refused_unless_it_is_called(name):
    with pytest.raises(fl.InputError, match=f"{name} would never be called"):
        model_of(type("Typo", (fl.FedAvg,), {name: lambda *_: None})())


def test_a_helper_may_be_named_like_a_hook():
    class Helped(fl.FedAvg):
        def losses(self, server):
            return {}

        def begin(self, client, server):
            return self.losses(server)

    assert_same_model(model_of(Helped()), model_of("fedavg"))


@pytest.mark.parametrize(
    ("layers", "own"), [(1, {"7"}), (2, {"4", "5", "7"}), (3, {"1", "2", "4", "5", "7"})]
)
def test_fedper_counts_no_batch_norm_as_a_layer(layers, own):
    model = model_of(fl.FedPer(layers), small_recipe(model="mlp:8,norm=batch", rounds=1))
    assert {name.partition(".")[0] for name in model.personal["0"]} == own


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [(fl.FedBN(), "1."), (fl.FedPer(), "6."), (fl.FedPer(2), ("4.", "6.")), (fl.Alone(), "")],
    ids=str,
)
def test_personal_algorithms_equal_plain_versions(algorithm, own, device):
    recipe = small_recipe(participation=0.5, momentum=0.5)
    run = fl.train(FEDERATION, algorithm, recipe, device=device)
    expected = plain_loop(FEDERATION, recipe, own=lambda name: name.startswith(own))
    data, right = FEDERATION.dataset, []
    for client, model in enumerate(expected):
        assert_same_model(run.model.of(client), model)
        rows = FEDERATION.test_owners == client
        right += [model(torch.tensor(data.x_test[rows])).argmax(1).numpy() == data.y_test[rows]]
    assert run.clients["accuracy"].tolist() == pytest.approx([r.mean() for r in right])
    assert run.history["accuracy"].iloc[-1] == pytest.approx(np.concatenate(right).mean())
    with pytest.raises(fl.InputError, match="client="):
        run.predict(data.x_test)


def test_fedper_keeps_the_layer_that_is_called_last():
    class HeadFirst(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.head, self.body = nn.Linear(8, classes), normed(8)

        def forward(self, x):
            return self.head(self.body(x))

    assert set(model_of("fedper", small_recipe(model=HeadFirst)).personal["0"]) == {
        "head.weight",
        "head.bias",
    }


def test_test_samples_are_dealt_in_each_clients_class_shares_and_at_its_noise():
    federation = fl.Federation("digits", fl.partition.Noise(0.4, fl.partition.Dirichlet(0.5)), 5)
    data, counts = federation.dataset, federation.label_counts.to_numpy()
    dealt = np.bincount(federation.test_owners * 10 + data.y_test, minlength=50).reshape(5, 10)
    assert np.abs(dealt - counts / counts.sum(0) * np.bincount(data.y_test)).max() < 1
    with Simulation(federation, fl.FedAvg(), fl.Recipe(), 0, Resources("cpu")) as simulation:
        noise = simulation.x_test_of_clients[:, 0].numpy() - data.x_test[..., 0] / 255
    levels = [noise[federation.test_owners == client].std() for client in range(5)]
    assert levels == pytest.approx([0, 0.1, 0.2, 0.3, 0.4], abs=0.02)
