"""The second paper's experiments, at its own size and at a CPU's, and the tables made from them.

`python kernel_study.py MINUTES` trains the full-size runs that have no record, most wanted first.
"""

import itertools
import time
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
import typer
from scipy import stats
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fedlib as fl
from fedlib.engine import networks
from fedlib.partition import IID, Dirichlet, Noise, Quantity
from fedlib.runs.training import trained_model

from common import RECORDS, points

SKEWS = {"label": Dirichlet(0.5), "noise": Noise(0.1), "quantity": Quantity(0.5), "iid": IID()}
ALGORITHMS = ["fedavg", "fedprox", "moon", "harmofl"]
CELLS = list(itertools.product(["label", "noise", "quantity"], ALGORITHMS))
PAIR, WIDENED, DENSE = ["3×3", "sparse 7×7"], "3×3, widened", "dense 7×7"
PUBLISHED = pd.DataFrame(
    [(64.37, 65.36), (65.13, 66.37), (66.91, 67.68), (64.64, 65.89)]
    + [(65.17, 67.13), (64.83, 66.39), (65.16, 67.63), (67.31, 69.17)]
    + [(69.21, 69.93), (69.33, 69.69), (64.19, 65.57), (70.37, 70.91)],
    pd.MultiIndex.from_tuples(CELLS, names=["skew", "algorithm"]),
    PAIR,
)


@dataclass(frozen=True)
class Experiment:
    data: fl.Subset
    recipe: fl.Recipe
    rates: tuple[float, ...]
    widened: int  # the width at which the 3×3 network is nearest in size to the sparse one

    def tuning(self):
        federation = fl.Federation(replace(self.data, validation=True), SKEWS["label"])
        recipes = (replace(self.recipe, learning_rate=rate) for rate in self.rates)
        return [fl.Job(federation, recipe=recipe) for recipe in recipes]

    def at_best_rate(self, tuning):
        rate = self.rates[tuning["score"].fillna(0).idxmax()]
        return replace(self, recipe=replace(self.recipe, learning_rate=rate))

    def job(self, skew, algorithm, kernels, seed):
        changes = {PAIR[0]: {}, PAIR[1]: {"kernel": 7}, DENSE: {"kernel": 7, "dense": True}}
        network = replace(self.recipe.model, **changes.get(kernels, {"width": self.widened}))
        federation, tags = (
            fl.Federation(self.data, SKEWS[skew], 10, seed),
            {"skew": skew, "kernels": kernels},
        )
        return fl.Job(federation, algorithm, replace(self.recipe, model=network), seed, tags)

    def pairs(self, cells=CELLS, seeds=(0,)):
        return [
            self.job(*cell, kernels, seed) for seed in seeds for cell in cells for kernels in PAIR
        ]

    def controls(self):
        compared = [("label", k) for k in (*PAIR, DENSE, WIDENED)] + [("iid", k) for k in PAIR]
        return [self.job(skew, "fedavg", k, seed) for skew, k in compared for seed in range(3)]

    def longer(self, times=4):
        long = replace(self, recipe=replace(self.recipe, rounds=times * self.recipe.rounds))
        return long.pairs([("label", "fedavg")], range(3)) + long.pairs([("label", "harmofl")])

    def most_wanted_first(self):
        cells = sorted(CELLS, key=lambda cell: (cell[1] != "fedavg", cell[0] != "label"))
        return [
            *self.pairs(cells),
            self.job("label", "fedavg", WIDENED, 0),
            *self.pairs(cells, (1, 2)),
        ]


def experiment(size):
    shared = {
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "augment": size != "demo",
        "schedule": "cosine",
    }
    if size == "full":
        recipe = fl.Recipe(fl.Network("resnet34", 64, head=True), 50, 2, 64, **shared)
        return Experiment(fl.Subset("mini-imagenet", 20), recipe, (0.01, 0.03, 0.1), 151)
    if size == "demo":
        recipe = fl.Recipe(fl.Network("resnet18", 8, head=True), 4, 1, 32, **shared)
        return Experiment(fl.Subset("digits", size=600, image_size=16), recipe, (0.03, 0.1), 18)
    recipe = fl.Recipe(fl.Network("resnet18", 8, head=True), 25, 1, 32, **shared)
    return Experiment(
        fl.Subset("mini-imagenet", 10, image_size=42), recipe, (0.01, 0.03, 0.1, 0.3), 18
    )


def full_size(study):
    """Each pair of the paper's table with its scores, or the word that it has no record."""
    plan, find = experiment("full"), study.sweep if study.scale == "paper" else study.recorded
    table = pd.DataFrame({"the paper's gain": points(with_gain(PUBLISHED)["gain"]), "seeds": 0})
    if ((tuning := find(plan.tuning()))["status"] != "skipped").all():
        runs = find(plan.at_best_rate(tuning).most_wanted_first()).query("status != 'skipped'")
        scores = by_seed(runs, ["skew", "algorithm"])
        paired = with_gain(scores.reindex(columns=PAIR).dropna()).groupby(["skew", "algorithm"])
        table = table.assign(seeds=paired.size()).join(points(paired.mean()).add_prefix("our "))
        if WIDENED in scores:
            table[f"our {WIDENED}"] = points(scores[WIDENED].groupby(["skew", "algorithm"]).mean())
    table["seeds"] = table["seeds"].fillna(0).astype(int).astype(object).replace(0, "no record")
    return table.astype(object).fillna("")


def by_seed(runs, by):
    scores = runs.set_index([*by, "seed", "kernels"])["score"].astype(float)
    return 100 * scores.fillna(0).unstack()


def with_gain(table):
    return table[PAIR].assign(gain=table[PAIR[1]] - table[PAIR[0]])


def beside_the_paper(runs):
    ours = with_gain(by_seed(runs, ["skew", "algorithm"])).groupby(["skew", "algorithm"]).mean()
    ours = ours.loc[PUBLISHED.index].add_prefix("our ").rename_axis(columns=None)
    return ours.join(with_gain(PUBLISHED).add_prefix("the paper's "))


def interval(gains):
    half = stats.t.ppf(0.975, len(gains) - 1) * gains.sem()
    return {"gain": gains.mean(), "low": gains.mean() - half, "high": gains.mean() + half}


def effects(runs, controls, longer):
    scores, long = by_seed(controls, ["skew"]), by_seed(longer, ["algorithm"]).loc["fedavg"]
    label, iid = scores.loc["label"], scores.loc["iid"]
    gains = {
        "over 3×3: mean of the twelve pairs": beside_the_paper(runs)["our gain"],
        "over 3×3: label skew": with_gain(label)["gain"],
        "over 3×3: label skew, trained longer": with_gain(long)["gain"],
        "over 3×3: no skew": with_gain(iid)["gain"],
        "over dense 7×7: label skew": label[PAIR[1]] - label[DENSE],
        "over widened 3×3: label skew": label[PAIR[1]] - label[WIDENED],
    }
    return pd.DataFrame(list(map(interval, gains.values())), pd.Index(gains, name="sparse 7×7"))


def short_and_long(runs, controls, longer):
    both = pd.concat([runs, controls, longer]).query("skew == 'label' and kernels in @PAIR")
    both = both.assign(rounds=[r["specification"]["recipe"]["rounds"] for r in both["record"]])
    both = both[both["algorithm"].isin(longer["algorithm"])].drop_duplicates(
        ["algorithm", "rounds", "seed", "kernels"]
    )
    return with_gain(by_seed(both, ["algorithm", "rounds"]))


def costs(controls):
    runs = controls.query("skew == 'label'").set_index("kernels")
    parameters = runs["record"].map(lambda record: record["parameters"]) / 1e6
    columns = {"score (%)": 100 * runs["score"], "parameters (millions)": parameters}
    return pd.DataFrame(columns | {"megabytes sent a round": parameters * 4 * 2 * 10})


@dataclass(frozen=True)
class KernelJob(fl.Job):
    """Also records the size of each tap of the first stage's folded kernels."""

    pinned = True

    def specification(self):
        return super().specification() | {"taps": "first stage"}

    def work(self, simulation, path, result, progress):
        super().work(simulation, path, result, progress)
        start = networks.initial_model(self.recipe, self.federation.dataset, self.seed)
        for name, model in {
            "untrained": start,
            "trained": trained_model(simulation)[-1],
        }.items():
            layers = fl.kernels.fold(model[4]).modules()
            kernels = torch.cat([layer.weight for layer in layers if isinstance(layer, nn.Conv2d)])
            result[name] = kernels.square().mean((0, 1)).sqrt().tolist()


def taps(study, plan):
    [record] = study.sweep([KernelJob(**vars(plan.job("label", "fedavg", PAIR[1], 0)))])["record"]
    return {name: np.array(record[name]) for name in ("untrained", "trained")}


def centre_over_arms(sizes):
    centre = np.pad(np.ones((3, 3), bool), 2)
    return sizes[centre].mean() / sizes[~centre & (sizes > 0)].mean()


def arithmetic(networks):
    """For one 84×84 image."""

    def cost(model):
        with FlopCounterMode(display=False) as counter:
            model.eval()(torch.empty(1, 3, 84, 84, device="meta"))
        return sum(p.numel() for p in model.parameters()) / 1e6, counter.get_total_flops() / 2e9

    columns = ["parameters (millions)", "multiply-adds (billions)"]
    return pd.DataFrame(list(map(cost, networks.values())), list(networks), columns).round(2)


def receptive_field(resnet):
    """Each pixel's share of the gradient of one central unit of the first stage."""
    x = torch.randn(32, 3, 84, 84, generator=torch.Generator().manual_seed(0), requires_grad=True)
    nn.Sequential(*list(resnet)[:5]).eval()(x)[:, :, 10, 10].sum().backward()
    field = x.grad.abs().mean((0, 1))
    return (field / field.sum()).numpy()


def radius(field, share=0.9):
    distance = np.hypot(*(np.indices(field.shape) - 40)).ravel()
    return np.quantile(distance, share, weights=field.ravel(), method="inverted_cdf")


def train_missing(minutes: float, size: str = "full", results: str = str(RECORDS)):
    """No run starts after this many minutes. One that is stopped goes on the next time."""
    deadline, plan = time.time() + 60 * minutes, experiment(size)

    def sweep(jobs):
        table = fl.sweep(jobs, results, budget=max(0, deadline - time.time()), any_copy=True)
        print(table["status"].value_counts().to_string(header=False))
        return table

    if (tuning := sweep(plan.tuning()))["status"].isin(["done", "diverged"]).all():
        sweep(plan.at_best_rate(tuning).most_wanted_first())


if __name__ == "__main__":
    typer.run(train_missing)
