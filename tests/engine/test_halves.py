"""The two halves of a round need nothing of each other but their messages."""

import io

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

import fedlib as fl
from fedlib import metrics
from fedlib.engine import networks
from fedlib.engine.client import ClientHalf
from fedlib.engine.fast.threads import to_the_end
from fedlib.engine.feed import Feed
from fedlib.engine.personal import Personal
from fedlib.engine.plan import Setup
from fedlib.engine.replica import Replica
from fedlib.engine.server import ServerHalf, new_server
from fedlib.engine.step import Worker

from support import assert_same_model, blobs, dropping, small_recipe

CPU = torch.device("cpu")
FEDERATION = blobs()
RECIPE = FEDERATION.resolve(small_recipe(model=dropping, participation=0.75))


def over_a_wire(message):
    """Only tensors, numbers, lists and dicts survive this."""
    torch.save(message._asdict(), file := io.BytesIO())
    return type(message)(**torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def party(algorithm):
    data = FEDERATION.dataset
    model = networks.initial_model(RECIPE, data, 0)
    layers = networks.layers_as_called(model, data)
    personal = Personal(Replica(model, CPU), algorithm.personal(layers), layers)
    return (
        model,
        new_server(model, CPU, RECIPE, 4, data.shape),
        personal if personal.count else None,
    )


def site(algorithm, index):
    """It holds its own rows, and no others."""
    model, server, personal = party(algorithm)
    x, y = (tensor[FEDERATION.indices[index]] for tensor in FEDERATION.dataset.tensors[:2])
    setup = Setup(model, algorithm, Feed(x, y, {index: np.arange(len(y))}, 3, RECIPE, CPU))
    return ClientHalf(setup, server, personal), Worker(setup)


@pytest.mark.parametrize("name", fl.algorithms.BY_NAME)
def test_separate_sites_train_the_simulations_model(name):
    algorithm = fl.algorithms.resolve(name)
    model, server, personal = party(algorithm)
    coordinator = ServerHalf(algorithm, server, range(4), FEDERATION.sizes, personal, 0)
    sites = [site(algorithm, index) for index in range(4)]
    for _ in range(RECIPE.rounds):
        broadcast, uploads = coordinator.begin_round(), []
        for index in coordinator.cohort:
            half, worker = sites[index]
            [upload] = to_the_end(half.train(worker, [index], over_a_wire(broadcast)))
            uploads.append(over_a_wire(upload))
        coordinator.end_round(uploads)
        if name in ("fedavg", "feddyn", "fedavgm", "fedadam"):
            assert not broadcast.state
        if name == "alone":
            assert all(upload.weights.equal(broadcast.weights) for upload in uploads)
    replica = Replica(model, CPU)
    replica.load(*sites[2][0].model_of(2, over_a_wire(coordinator.for_scoring())))
    simulated = fl.train(FEDERATION, name, RECIPE, device="cpu")
    assert_same_model(replica.export(), simulated.model.of(2))


def test_merged_tallies_give_scikit_learns_metrics_of_all_samples():
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(3, size=200))  # so that some clients hold one class
    predictions = (
        torch.tensor(np.eye(3)[labels] + rng.integers(3, size=(200, 3))).log_softmax(1).numpy()
    )
    clients = np.split(np.arange(200), [0, 30, 31, 120])
    tallies = [metrics.tally(labels[rows], predictions[rows], "auc") for rows in clients]
    assert metrics.measure(metrics.merge(tallies)) == pytest.approx(
        {
            "accuracy": np.mean(predictions.argmax(1) == labels),
            "balanced_accuracy": balanced_accuracy_score(labels, predictions.argmax(1)),
            "loss": log_loss(labels, np.exp(predictions)),
            "auc": np.mean([roc_auc_score(labels == c, predictions[:, c]) for c in range(3)]),
        }
    )
