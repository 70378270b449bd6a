"""The first paper's experiments, which notebooks 01 to 04 and 07 share."""

import fedlib as fl
from fedlib.partition import Dirichlet, Labels

TARGETS, QUERIES = ["F1", "F2"], ["F3", "F4"]
SEEDS = {"F1": [0], "F2": [0], "F3": [0, 1, 2], "F4": [0, 1, 2]}
ALGORITHMS = [fl.FedAvg(), fl.FedDyn(alpha=0.01), fl.FedRS(alpha=0.5)]


def federation(name, scale, seed=0, dirichlet=Dirichlet):
    """A row of the paper's Table 2. The seed draws the split, and a query's ten classes."""
    source, classes = ("cifar10", None) if name in TARGETS else ("cifar100", 10)
    data = "digits" if scale == "demo" else fl.Subset(source, classes, seed=seed)
    split = dirichlet(0.5) if name in ("F1", "F3") else Labels(2)
    return fl.Federation(data, split, clients=10 if name in TARGETS else 20, seed=seed)


def recipes(scale):
    size = {"model": "mlp", "rounds": 10} if scale == "demo" else {}
    momentum = {"learning_rate": 0.03, "momentum": 0.9, "weight_decay": 1e-5, "participation": 0.2}
    return {"default": fl.Recipe(**size), "momentum": fl.Recipe(**size, **momentum)}


def cases(scale, dirichlet=Dirichlet):
    for label, recipe in recipes(scale).items():
        for name, seeds in SEEDS.items():
            for seed in seeds:
                tags = {"federation": name, "recipe": label}
                yield federation(name, scale, seed, dirichlet), recipe, seed, tags


def training_jobs(scale, algorithms=ALGORITHMS):
    return [fl.Job(f, a, r, seed, tags) for f, r, seed, tags in cases(scale) for a in algorithms]


def fingerprint_jobs(scale, dirichlet=Dirichlet):
    return [fl.FingerprintJob(f, r, seed=s, tags=tags) for f, r, s, tags in cases(scale, dirichlet)]
