"""Small federations and models, and a plain PyTorch loop to hold the engine against."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

import fedlib as fl
from fedlib.engine.networks import initial_model
from fedlib.engine.randomness import Draw, random_stream
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation, feed_of

OPTIMISERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def blobs(sizes=(23, 9, 40, 5), classes=3, shape=(2, 6, 6), seed=0):
    """Learnable float images on unequal clients, the second of which lacks a class."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    y = np.arange(len(owners) + 60) % classes
    y[: len(owners)][owners == 1] %= classes - 1
    x = rng.normal(size=(classes, *shape))[y] + rng.normal(size=(len(y), *shape)) + 1
    train = len(owners)
    data = fl.Dataset(x[:train], y[:train], x[train:], y[train:])
    return fl.Federation(data, fl.partition.ById(owners))


def patients(count=240, seed=0):
    """A made-up table with an id, numbers in their own units, gaps, a category and a date."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 90, count), rng.uniform(900, 3000, count).round(2)
    smokes = rng.choice(["never", "former", "daily"], count)
    ill = (age - 55) / 20 + (dose - 1950) / 600 + 1.5 * (smokes == "daily") > 0.5
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(900, size=count), "D")
    return pd.DataFrame(
        {
            "id": [f"P{number:05}" for number in range(count)],
            "hospital": np.sort(rng.choice(["east", "north", "south"], count)),
            "age": age,
            "dose": np.where(np.arange(count) % 17 == 3, np.nan, dose),
            "smokes": smokes,
            "admitted": days.strftime("%Y-%m-%d"),
            "diagnosis": np.where(ill, "ill", "well"),
        }
    )


def normed(classes):
    """Smooth, so that rounding cannot flip a ReLU and grow."""
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, classes)),
    )


def smooth(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.Tanh(), nn.Linear(8, classes))


def dropping(classes):
    return nn.Sequential(*normed(classes)[:4], nn.Dropout(0.3), *normed(classes)[4:])


def small_recipe(**changes):
    settings = {"model": normed, "rounds": 3, "local_epochs": 2, "batch_size": 8}
    return fl.Recipe(**settings | {"precision": "float32", "standardise": False} | changes)


def feed_for(federation, recipe, device="cpu"):
    return feed_of(federation, recipe, nn.Identity(), torch.device(device))


def batches_of(feed, seed, round_, client):
    rng = random_stream(seed, Draw.BATCHES, round_, client)
    table, sizes = feed.draw(rng, client, feed.steps(client))
    return feed.to_device(table).split(sizes)


def assert_same_model(a, b, tolerance=2e-5):
    a, b = (model[-1] if isinstance(model, fl.Model) else model for model in (a, b))
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=tolerance, rtol=10 * tolerance)


def cross_entropy_gradient(local, x, y, **_):
    F.cross_entropy(local(x), y).backward()


def plain_loop(federation, recipe, seed=0, gradient=cross_entropy_gradient, after=None, own=None):
    """One client at a time with torch.optim. Only the random draws are the library's.

    The state dict's entries that `own` picks stay on the clients, whose models are then returned.
    """
    data, feed = federation.dataset, feed_for(federation, replace(recipe, model="mlp"))
    clients = len(federation.sizes)
    x, y = torch.tensor(data.x_train), torch.tensor(data.y_train)
    server = initial_model(recipe, data, seed)
    kept = {}

    def model_of(client):
        local = copy.deepcopy(server)
        local.load_state_dict(kept.get(client, {}), strict=False)
        return local

    for round_ in range(1, recipe.rounds + 1):
        rng = random_stream(seed, Draw.COHORT, round_)
        cohort, locals_ = np.sort(rng.choice(clients, recipe.cohort_size(clients), False)), {}
        for client in cohort:
            local = locals_[client] = model_of(client).train()
            optimiser = OPTIMISERS[recipe.optimiser](
                local.parameters(),
                recipe.rate(round_),
                **({"momentum": recipe.momentum} if recipe.momentum else {}),
                weight_decay=recipe.weight_decay,
            )
            for batch in batches_of(feed, seed, round_, client):
                optimiser.zero_grad()
                rows = batch[:, 0]
                gradient(local, x[rows], y[rows], client=client, server=server, round_=round_)
                if recipe.clip_norm:
                    nn.utils.clip_grad_norm_(local.parameters(), recipe.clip_norm)
                optimiser.step()
            kept[client] = {k: v for k, v in local.state_dict().items() if own and own(k)}
        if after:
            after(locals_)
        shares = federation.sizes[cohort] / federation.sizes[cohort].sum()
        merged = {}
        for name, value in server.state_dict().items():
            values = [local.state_dict()[name] for local in locals_.values()]
            mean = sum(share * v for share, v in zip(shares, values, strict=True))
            merged[name] = mean if value.is_floating_point() else max(values)
        server.load_state_dict(
            {k: v for k, v in merged.items() if not (own and own(k))}, strict=False
        )
    return [model_of(c).eval() for c in range(len(federation.sizes))] if own else server.eval()


class Scalar(nn.Module):
    """One weight u. A sample is (k, b), and the first output is the loss k(u − b)²/2."""

    def __init__(self, classes=2):
        super().__init__()
        self.u = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (x[:, :1] * (self.u - x[:, 1:]).square() / 2).expand(-1, 2)


def on_the_fixture(kind, rounds, momentum=0.0, device="cpu", **settings):
    """The server's w on three scalar quadratics whose joint optimum is 2.56."""

    @dataclass(frozen=True)
    class Quadratic(kind):
        replayable = True

        def loss(self, model, x, y, terms):
            return model(x)[:, 0].mean()

    owners = np.repeat([0, 1, 2], [1, 2, 5])
    x, y = np.array([[1.0, 0], [2, 1], [4, 3]])[owners], np.arange(8) % 2
    federation = fl.Federation(fl.Dataset(x, y, x, y), fl.partition.ById(owners))
    recipe = fl.Recipe(
        Scalar, rounds, 5, 8, 0.05, momentum, weight_decay=0, clip_norm=None, standardise=False
    )
    with Simulation(federation, Quadratic(**settings), recipe, 0, Resources(device)) as simulation:
        for _ in range(rounds):
            train_round(simulation)
        return simulation.server.weights.item()
