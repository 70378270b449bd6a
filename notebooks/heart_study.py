"""Four hospitals' heart patients: the runs of notebook 09, and the tables made from them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from torch import nn

import fedlib as fl
from fedlib.data.builtin import heart_rows
from fedlib.store.files import data_folder

from common import points
from kernel_study import interval
from search_study import SearchJob

SEEDS = range(20)
RECIPE = fl.Recipe()
WAYS = {
    "alone": (fl.Alone(), {}),
    "FedAvg": (fl.FedAvg(), {}),
    "FedPer": (fl.FedPer(), {}),
    "FedAvg with BatchNorm": (fl.FedAvg(), {"model": "mlp:norm=batch"}),
    "FedBN": (fl.FedBN(), {"model": "mlp:norm=batch"}),
    "pooled": (fl.FedAvg(), {}),
}


def hospitals(seed, **options):
    return fl.Federation("heart", seed=seed, **options)


@dataclass(frozen=True)
class Summary(fl.Job):
    """Records what `method` finds in the published rows, so that the notebook needs no download."""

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


def fingerprint_jobs(recipe=RECIPE):
    return [fl.FingerprintJob(hospitals(s, validation=True), recipe, 10, 20, s) for s in SEEDS]


def training_jobs(ways=WAYS, recipe=RECIPE):
    return [
        fl.Job(
            hospitals(s, pooled=way == "pooled"),
            algorithm,
            replace(recipe, **changes),
            s,
            {"way": way},
            by_client=True,
        )
        for way, (algorithm, changes) in ways.items()
        for s in SEEDS
    ]


def search_jobs(recipe=RECIPE):
    return [SearchJob(hospitals(s), recipe=recipe, seed=s) for s in SEEDS[:10]]


def choices(searches, runs):
    """What the search chose for each draw of the test patients, and what that gained on them."""
    fedavg = runs.query("way == 'FedAvg'").set_index("seed")["score"]
    table = pd.DataFrame(
        [r["chosen"] for r in searches["record"]], searches["seed"], ["algorithm", "learning rate"]
    )
    return table.assign(
        **{"gain over FedAvg": 100 * (searches.set_index("seed")["score"] - fedavg)}
    )


def accuracies(runs):
    """In points: a row for each hospital and seed, a column for each way of training."""
    scores = fl.client_scores(runs).assign(right=lambda t: t["accuracy"] * t["test_samples"])
    totals = scores.groupby(["seed", "way"], as_index=False)[["right", "test_samples"]].sum()
    everyone = totals.assign(client="all four", accuracy=totals["right"] / totals["test_samples"])
    table = pd.concat([scores, everyone]).pivot(
        index=["client", "seed"], columns="way", values="accuracy"
    )
    return 100 * table[runs["way"].unique()].rename_axis(["hospital", "seed"])


def gains(scores, way, over):
    each = (scores[way] - scores[over]).groupby("hospital")
    table = pd.DataFrame({hospital: interval(own) for hospital, own in each}).T
    return table.rename_axis(index="hospital", columns=f"{way} over {over}")
