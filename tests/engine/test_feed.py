import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine.simulation import Resources, Simulation

from support import batches_of, blobs, feed_for, small_recipe


def random_images(partition, clients, count=40):
    x = np.random.default_rng(0).integers(256, size=(count, 16, 24, 3), dtype=np.uint8)
    y = np.arange(count) % 2
    return fl.Federation(fl.Dataset(x, y, x, y), partition, clients)


def test_each_epoch_reads_each_sample_once_in_a_new_order():
    federation = blobs()
    feed = feed_for(federation, small_recipe(model="mlp"))
    batches = batches_of(feed, 0, 1, 0)
    assert [len(batch) for batch in batches] == [8, 8, 7] * 2
    first, second = torch.cat(batches)[:, 0].view(2, -1).tolist()
    assert sorted(first) == sorted(second) == federation.indices[0].tolist()
    assert first != second
    assert not batches[0].equal(batches_of(feed, 0, 2, 0)[0])


def test_augmentation_is_a_reflected_crop_and_a_flip(device):
    federation = random_images(fl.partition.IID(), 1)
    feed = feed_for(federation, fl.Recipe(augment=True), device)
    batch, seen = batches_of(feed, 0, 1, 0)[0], set()
    for row, image in zip(batch[:, 0].tolist(), feed.read(batch)[0].cpu(), strict=True):
        source = torch.tensor(federation.dataset.x_train[row]).permute(2, 0, 1) / 255
        padded = F.pad(source, (3, 3, 2, 2), "reflect")
        [match] = [
            (top, left, flip)
            for top in range(5)
            for left in range(7)
            for flip in ((), (2,))
            if padded[:, top : top + 16, left : left + 24].flip(flip).allclose(image)
        ]
        seen.add(match)
    assert [len(set(choices)) for choices in zip(*seen, strict=True)] == [5, 7, 2]


def test_noise_has_each_clients_level_and_is_fresh_on_every_read():
    seen = {}

    class Spy(fl.FedAvg):
        def begin(self, client, server):
            return {"client": client.index}

        def transform(self, x, terms):
            seen.setdefault(int(terms["client"]), []).append(x.clone())
            return x

    x, y = np.full((60, 12, 12), 51, np.uint8), np.arange(60) % 2
    split = fl.partition.Noise(0.2, fl.partition.Labels(1))
    federation = fl.Federation(fl.Dataset(x, y, x, y), split, 3)
    fl.train(federation, Spy(), fl.Recipe(rounds=1, local_epochs=2), device="cpu")
    for client, level in enumerate([0, 0.1, 0.2]):
        first, second = seen[client][-2:]
        assert first.mean() == pytest.approx(0.2, abs=0.02)
        assert first.std() == pytest.approx(level, abs=0.01)
        assert (first - second).std() == pytest.approx(level * 2**0.5, abs=0.015)
    with Simulation(federation, fl.FedAvg(), None, 0, Resources("cpu")) as simulation:
        test = simulation.x_test
    assert [test[i::3].std().item() for i in range(3)] == pytest.approx([0, 0.1, 0.2], abs=0.01)


def test_images_are_standardised_by_channel():
    feed = feed_for(random_images(fl.partition.IID(), 1), fl.Recipe())
    x = feed.standardise(feed.read(batches_of(feed, 0, 1, 0)[0])[0])
    torch.testing.assert_close(x.mean((0, 2, 3)), torch.zeros(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(x.std((0, 2, 3)), torch.ones(3), atol=1e-3, rtol=0)
