"""Faults that users of other federated learning libraries have reported, one test to a report."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import fedlib as fl
from fedlib.algorithms.base import Client, Server
from fedlib.engine.replica import Snapshot
from fedlib.partition import ById, ClientDirichlet, Dirichlet, Labels, Partition

from support import assert_same_model, blobs, on_the_fixture, plain_loop, small_recipe


def split(labels, partition, clients=None, x=None):
    x = np.zeros((len(labels), 1)) if x is None else x
    return fl.Federation(fl.Dataset(x, labels, x, labels), partition, clients)


def test_dirichlet_splitting_ends():
    with pytest.raises(fl.InputError, match="50 samples cannot.*lower clients or min_size"):
        split(np.arange(50) % 2, Dirichlet(0.1), 10).sizes.sum()
    with pytest.raises(fl.InputError, match="none of 1,000 draws.*raise beta"):
        split(np.arange(200) % 2, Dirichlet(0.01, min_size=5), 20).sizes.sum()


def test_equal_size_dirichlet_does_not_stall():
    federation = split([0] * 10 + [1] * 90, ClientDirichlet(0.001), 4)
    assert federation.sizes.tolist() == [25] * 4
    assert sorted(np.concatenate(federation.indices)) == list(range(100))


def test_the_last_sample_is_assigned_without_dividing_by_zero():
    with np.errstate(all="raise"):
        assert split(np.arange(20) % 2, ClientDirichlet(100), 2).sizes.tolist() == [10, 10]


def test_a_split_neither_reads_nor_changes_the_global_generators():
    def draws():
        return np.random.rand(), random.random(), torch.rand(1).item()  # noqa: NPY002

    def reseed(seed):
        np.random.seed(seed), random.seed(seed), torch.manual_seed(seed)  # noqa: NPY002

    found = []
    for seed in (1, 2):
        reseed(seed)
        found.append(np.concatenate(fl.Federation("digits", Labels(2)).indices).tolist())
        after = draws()
        reseed(seed)
        assert draws() == after
    assert found[0] == found[1]


def test_a_client_smaller_than_a_batch_trains_and_an_empty_one_is_named():
    federation, recipe = blobs(sizes=(5,)), small_recipe(rounds=1, local_epochs=1)
    run = fl.train(federation, "fedavg", recipe)
    assert run.model[-1][1].num_batches_tracked == 1
    assert_same_model(run.model, plain_loop(federation, recipe))

    class SkipsOne(Partition):
        def owners(self, labels, clients, rng):
            return 2 * labels

    with pytest.raises(fl.InputError, match="client 1 has no"):
        fl.train(split([0, 1, 0, 1], SkipsOne(), 3), "fedavg", fl.Recipe("mlp"))


def last_batch_mean(classes):
    return nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.Linear(1, classes))


def test_batch_norm_statistics_are_averaged_and_handed_out():
    owners = np.repeat([0, 1], [2, 6])
    federation = split(np.arange(8) % 2, ById(owners), x=8.0 * owners[:, None])
    for rounds, expected in [(1, 3), (2, 4.5)]:  # clients end at 0 and 4, then at 1.5 and 5.5
        run = fl.train(
            federation,
            "fedavg",
            fl.Recipe(last_batch_mean, rounds, local_epochs=1, standardise=False),
        )
        assert run.model[-1][0].running_mean.item() == pytest.approx(expected)


def test_integer_counters_take_the_maximum():
    federation = split(np.arange(14) % 2, ById(np.repeat([0, 1], [6, 8])))
    run = fl.train(federation, "fedavg", fl.Recipe(last_batch_mean, 1, 1, batch_size=2))
    counter = run.model[-1][0].num_batches_tracked
    assert (counter.item(), counter.dtype) == (4, torch.int64)


def test_scaffold_converges_under_momentum_and_a_bad_update_stops_the_run():
    assert on_the_fixture(fl.Scaffold, 200, momentum=0.9) == pytest.approx(2.56, abs=1e-5)

    class Poisoned(fl.Scaffold):
        def begin(self, client, server):
            return {"shift": np.inf if (server.round, client.index) == (2, 3) else 0.0}

    with pytest.raises(fl.Diverged, match="round 2, on client 3"):
        fl.train(blobs(), Poisoned(), small_recipe(local_epochs=1))


def scalar_server(clients, cohort):
    recipe = fl.Recipe(learning_rate=1)
    return Server(torch.ones(1), torch.zeros(0), [], recipe, clients, (1,), round=1, cohort=cohort)


def test_scaffolds_variates_start_at_zero_and_the_server_takes_a_share():
    server, client, algorithm = scalar_server(4, 1), Client(0, None, 0.25, 1, 1, {}), fl.Scaffold()
    assert algorithm.begin(client, server)["shift"] == 0
    sums = algorithm.finish(client, Snapshot(torch.zeros(1), server.buffers), server)
    algorithm.aggregate(server, torch.zeros(1), sums)
    assert (client.state["c"].item(), server.state["c"].item()) == (1, 0.25)


def test_feddyns_server_stays_put_when_its_clients_do():
    server, algorithm = scalar_server(2, 2), fl.FedDyn()
    clients = [Client(index, None, 0.5, 0.5, 1, {}) for index in (0, 1)]
    for client in clients:
        algorithm.finish(client, server.snapshot, server)
        assert client.state["h"].item() == 0
    assert algorithm.aggregate(server, torch.ones(1), {}).item() == 1


def test_fedproxs_anchor_is_not_the_live_weights():
    assert on_the_fixture(fl.FedProx, 1, mu=1) == pytest.approx(1.236759, abs=1e-6)


def test_fedlcs_loss_is_never_negative():
    terms = fl.FedLC().begin(Client(0, torch.tensor([5.0, 5.0]), 1, 1, 1, {}), None)
    loss = fl.FedLC().loss(nn.Identity(), torch.tensor([[50.0, 0]]), torch.tensor([0]), terms)
    assert 0 <= loss < 1e-6


def test_parallel_batch_norm_matches_the_sequential_path(device):
    federation, recipe = blobs(sizes=(20, 13)), small_recipe()
    run = fl.train(federation, "fedavg", recipe, lanes=2, device=device)
    assert_same_model(run.model, plain_loop(federation, recipe))
