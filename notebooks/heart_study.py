"""Four hospitals' heart patients: the runs of notebook 09, and the tables made from them."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import nn

import fedlib as fl
from fedlib.data.builtin import heart_rows
from fedlib.runs.baselines import Verdicts
from fedlib.store.files import data_folder

from common import points

SEEDS = range(20)
RECIPE = fl.Recipe("mlp")
WAYS = {"alone": fl.Alone(), "FedAvg": fl.FedAvg(), "FedPer": fl.FedPer()}


def hospitals(seed, **options):
    return fl.Federation("heart", seed=seed, **options)


@dataclass(frozen=True)
class Summary(fl.Job):
    """Records what `method` finds in the published rows, so that the notebook needs no download."""

    recipe: fl.Recipe = RECIPE
    method: str = ""
    pinned = True

    def specification(self):
        return super().specification() | {"method": [self.method, 2]}

    def work(self, simulation, path, result, progress):
        rows = heart_rows(data_folder() / "heart")
        result["found"] = profile(rows) if self.method == "profile" else as_flamby(rows, self.seed)


def profile(rows):
    gaps = (
        rows.assign(chol=rows["chol"].replace(0, np.nan)).drop(columns=["num", "hospital"]).isna()
    )
    columns = {
        "ill (%)": rows["num"] > 0,
        "men (%)": rows["sex"],
        "values missing (%)": gaps.mean(axis=1),
    }
    table = (
        (100 * pd.DataFrame(columns)).assign(**{"mean age": rows["age"]}).groupby(rows["hospital"])
    )
    return (
        pd.concat([table.size().rename("patients"), table.mean().round()], axis=1)
        .astype(int)
        .to_dict()
    )


class Logistic(nn.Linear):
    """One weight a column, as FLamby has. Two free logits would double the step."""

    def forward(self, x):
        logit = super().forward(x)
        return torch.cat([torch.zeros_like(logit), logit], 1)


def as_flamby(rows, seed):
    """Pooled training and FedAvg, on FLamby's rows, split, scaling and model."""
    rows = rows.drop(columns=["slope", "ca", "thal"]).dropna()
    y, owners = (rows.pop("num") > 0).to_numpy(int), rows.pop("hospital").to_numpy(str)
    x = pd.get_dummies(rows, columns=["cp", "restecg"], drop_first=True).to_numpy(float)
    held, own_scale = np.ones(len(y), bool), x.copy()
    for hospital in np.unique(owners):
        own = np.flatnonzero(owners == hospital)
        strata = y[own] if np.bincount(y[own], minlength=2).min() > 2 else None
        train = train_test_split(own, train_size=0.66, random_state=43, stratify=strata)[0]
        held[train] = False
        own_scale[own] = (x[own] - x[train].mean(0)) / (x[train].std(0, ddof=1) + 1e-9)
    one_scale = (x - x[~held].mean(0)) / x[~held].std(0, ddof=1)

    def accuracy(x, pooled, **settings):
        # FLamby's pooled test set is on the pooled scale, whatever scale the model was trained on.
        data = fl.Dataset(x[~held], y[~held], one_scale[held], y[held], clients=owners[~held])
        plain = {
            "batch_size": 4,
            "learning_rate": 0.001,
            "weight_decay": 0,
            "clip_norm": None,
            "standardise": False,
        }
        recipe = fl.Recipe(lambda _: Logistic(x.shape[1], 1), **plain, **settings)
        run = fl.train(fl.Federation(data, pooled=pooled), "fedavg", recipe, seed, progress=False)
        return 100 * run.history["accuracy"].iloc[-1]

    return {
        "pooled": accuracy(one_scale, True, rounds=1, local_epochs=50, optimiser="adam"),
        "FedAvg": accuracy(own_scale, False, rounds=15, local_steps=100),
    }


def differences(study):
    [record] = study.sweep([Summary(hospitals(0), method="profile")])["record"]
    return pd.DataFrame(record["found"]).rename_axis("hospital")


def against_flamby(study):
    runs = study.sweep([Summary(hospitals(0), seed=seed, method="flamby") for seed in range(5)])
    ours = pd.DataFrame([record["found"] for record in runs["record"]]).mean()
    return points(pd.DataFrame({"ours": ours, "FLamby": [79.5, 74.8]})).rename_axis(
        columns="accuracy (%)"
    )


@dataclass(frozen=True)
class Joining(fl.Job):
    """Records the table of `fl.baselines`."""

    pinned = True

    def specification(self):
        return super().specification() | {"method": ["baselines", 2]}

    def work(self, simulation, path, result, progress):
        run = fl.train(self.federation, self.algorithm, self.recipe, self.seed, progress=False)
        table = fl.baselines(run, progress=False)
        result["found"] = json.loads(table.to_json(orient="split", double_precision=5))


def joining(study, seeds=range(3)):
    """For each seed, which deals the folds anew, the verdicts on the default model."""
    runs = study.sweep([Joining(hospitals(seed), seed=seed) for seed in seeds])
    return [Verdicts(**record["found"]) for record in runs["record"]]


def across_seeds(tables):
    """The gains' least and greatest values, and how often the verdict was "gains" or "loses"."""
    every = pd.concat(tables).assign(auc_gain=lambda t: 100 * t["auc_gain"])
    each = every.groupby(level=0, sort=False)
    ranges = each[["auc_gain", "loss_gain"]].agg(["min", "max"])
    for word in ("gains", "loses"):
        ranges["verdicts", word] = (every["verdict"] == word).groupby(level=0).sum()
    return ranges.round(3).round({("auc_gain", "min"): 1, ("auc_gain", "max"): 1})


def training_jobs():
    return [
        fl.Job(hospitals(seed), algorithm, RECIPE, seed, {"way": way}, by_client=True)
        for way, algorithm in WAYS.items()
        for seed in SEEDS
    ]


def two_measures(runs):
    """In points, as a mean over the seeds: a row for each hospital."""
    measures = ["accuracy", "balanced_accuracy"]
    table = fl.client_scores(runs).pivot_table(measures, "client", "way")
    return 100 * table.reindex(columns=list(WAYS), level="way").rename_axis("hospital")
