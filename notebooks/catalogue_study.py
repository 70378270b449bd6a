"""Which federations the shipped catalogue holds. `fedlib catalogue build` reads `jobs`."""

import functools
import itertools

import numpy as np
from sklearn import datasets

import fedlib as fl
from fedlib.data.holdout import hold_out
from fedlib.selection import cataloguing

import real_study
import selection_study as paper

SPLITS = (
    "iid",
    *("dirichlet:0.1,2", "dirichlet:0.3,2", "dirichlet:1,2", "client-dirichlet:0.5"),
    *("labels:2", "labels:3", "labels:5"),
    *("quantity:0.5,1", "quantity:2,1"),
    *("noise:0.1", "noise:0.5"),
)
CLIENTS = (5, 10, 20, 50)
MOMENTUM = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 1e-5}
# A model and its image size, then samples and rounds at full and at partial participation.
SIZES = {
    "small": [
        ("cnn:width=16", 16, (1500, 30), (3000, 50)),
        ("mlp:width=64", 8, (2500, 60), (5000, 60)),
    ],
    "full": [("cnn", None, (5000, 60), (5000, 60)), ("small-cnn", None, (5000, 60), (5000, 60))],
}
# The full-size cases that have been trained. So has case 23, on a split that its seed no longer
# draws: its entry stays in the catalogue, and no job makes it again.
TRAINED = (1, 9, 11, 14, 34, 35, 48, 51, 54, 57, 62, 65, 68, 69, 92, 95)


def on_cifar(size):
    """2 data sets × 12 splits × 2 momenta × 2 participations, with the rest varied across them."""
    cases = []
    crossing = itertools.product(("cifar10", "cifar100"), SPLITS, ({}, MOMENTUM), (1.0, 0.2))
    for seed, (source, split, optimiser, participation) in enumerate(crossing):
        rng = np.random.default_rng(seed)
        # Shifted from split to split, so that every count of clients meets every recipe.
        clients = CLIENTS[(seed + seed // 4 + seed // 48) % 4]
        model, side, *work = SIZES[size][rng.integers(2)]
        samples, rounds = work[participation < 1]
        classes = 10
        if rng.random() < 0.25 and clients > 5:
            classes = 6 if source == "cifar10" else 20
        epochs = int(rng.choice([5, 2, 8], p=[0.7, 0.2, 0.1]))
        rate = optimiser.get("learning_rate", 0.05) * rng.choice([1, 0.4, 2], p=[0.6, 0.15, 0.25])
        settings = optimiser | {"learning_rate": round(float(rate), 4)}
        data = fl.Subset(source, classes, samples, test_size=1000, image_size=side, seed=seed)
        recipe = fl.Recipe(model, rounds, epochs, participation=participation, **settings)
        cases.append((fl.Federation(data, fl.partition.parse(split), clients, seed), recipe))
    return cases


def named(name, x, y, held, clients=None):
    owners = {} if clients is None else {"clients": clients[~held], "test_clients": clients[held]}
    data = fl.Dataset(x[~held], y[~held], x[held], y[held], **owners)
    data.name = name
    return data


@functools.cache
def embedded(name):
    """One of scikit-learn's tables, with two fifths of it to test on."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    held = hold_out(y)
    held[np.flatnonzero(~held)[hold_out(y[~held])]] = True
    return named(name.replace("_", " "), x, y, held)


def generated(rng, clients, uneven, shift):
    """Each class is a few clusters. With a `shift`, clients have their own scales and mixes."""
    classes, columns = int(rng.choice([2, 3, 5, 10])), int(rng.choice([10, 20, 40]))
    train, clusters = max(int(rng.choice([1000, 2000, 4000])), 25 * clients), 4
    shares = (1 / uneven) ** np.linspace(0, 1, classes)
    sizes = rng.dirichlet(np.full(clients, 4.0))
    owners = np.concatenate(
        [np.arange(clients), rng.choice(clients, train + 1500 - clients, p=sizes)]
    )
    mixes = rng.dirichlet(np.full(classes, rng.choice([0.3, 1, 20])), clients) if shift else 1
    edges = np.broadcast_to(mixes * shares, (clients, classes)).cumsum(1)[owners]
    y = (rng.random((len(owners), 1)) * edges[:, -1:] > edges).sum(1)
    y[clients : clients + classes] = np.arange(classes)
    apart = rng.choice([2.5, 3.5, 5]) / np.sqrt(columns)
    centres = apart * rng.normal(size=(classes, clusters, columns))
    x = centres[y, rng.integers(clusters, size=len(y))] + rng.normal(size=(len(y), columns))
    offsets, scales = shift * rng.normal(size=(2, clients, columns))[:, owners]
    x = (x * (1 + np.abs(scales) / 2) + offsets).round(2)
    held = np.arange(len(y)) >= train
    return named(
        "shifted tables" if shift else "generated tables", x, y, held, owners if shift else None
    )


def some_recipe(rng, clients, models=("mlp:width=32", "mlp:width=64", "mlp:width=64", "mlp")):
    settings = dict(MOMENTUM if rng.random() < 0.35 else {"learning_rate": 0.05})
    settings["learning_rate"] = round(
        settings["learning_rate"] * float(rng.choice([0.2, 1, 1, 1, 3])), 4
    )
    shares = [0.1, 0.2, 1.0] if clients >= 100 else [0.2, 0.5, 1.0, 1.0] if clients >= 10 else [1.0]
    model, rounds = str(rng.choice(models)), int(rng.choice([30, 40, 60]))
    epochs, batch = int(rng.choice([1, 2, 5, 5])), int(rng.choice([16, 32, 50, 50]))
    return fl.Recipe(
        model, rounds, epochs, batch, participation=float(rng.choice(shares)), **settings
    )


def some_split(rng, classes, clients):
    splits = ["iid", "client-dirichlet:0.1", "client-dirichlet:0.5"]
    splits += ["quantity:2,1", "dirichlet:1,2"] if clients <= 20 else []
    splits += (
        ["labels:2", "labels:3", "dirichlet:0.3,1"] if classes > 3 and 6 <= clients <= 20 else []
    )
    return fl.partition.parse(str(rng.choice(splits)))


def like_users_data(count=180):
    """Tables, shifted features, uneven classes, many clients, and models that learn nearly all."""
    cases = []
    for seed in range(count):
        rng, kind = np.random.default_rng([1, seed]), seed % 9
        clients, uneven = int(rng.choice([4, 6, 10, 20, 50, 100, 200])), rng.choice([1, 1, 5, 15])
        if kind < 3:
            data = generated(rng, clients, uneven, rng.choice([0.3, 0.6, 1.0]))
            cases.append((fl.Federation(data), some_recipe(rng, clients)))
            continue
        if kind < 6:
            data = generated(rng, clients, uneven, 0)
        elif kind == 6:
            data = embedded(["wine", "breast_cancer", "iris", "breast_cancer"][seed // 9 % 4])
            clients = int(rng.choice([3, 5, 10]))
        else:
            data, clients = "digits", min(clients, 100)
        split = some_split(rng, 10 if data == "digits" else data.classes, clients)
        models = {"models": ["cnn:width=16"]} if kind == 8 else {}
        cases.append((fl.Federation(data, split, clients), some_recipe(rng, clients, **models)))
    return cases


def jobs(scale="study"):
    """The shipped entries' jobs, but for the real federations', which are `scale="real"`.

    Those cannot be listed without their data. "paper" is every full-size case, trained or not.
    """
    if scale == "real":
        return cataloguing.jobs((f, real_study.RECIPE) for f in real_study.federations().values())
    if scale == "paper":
        return cataloguing.jobs(on_cifar("full"))
    listed = cataloguing.jobs(on_cifar("small") + [on_cifar("full")[i] for i in TRAINED])
    for federation, recipe, seed, tags in paper.cases("study"):
        if tags["federation"] in paper.QUERIES:
            listed += cataloguing.jobs([(federation, recipe)], seed=seed)
    return listed + cataloguing.jobs(like_users_data())
