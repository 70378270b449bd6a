"""The few numbers by which the selector knows a federation under a recipe."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedlib.algorithms.drift import effective_steps
from fedlib.selection.fingerprints import Fingerprint

Settings = Mapping[str, Any]


def features(fingerprint: Fingerprint, recipe: Settings) -> dict[str, float]:
    """NaN for what a deployment did not report. Ratios carry over between data sets."""
    means = fingerprint.means
    sizes = fingerprint.sizes
    half = max(0, len(means) // 2 - 1)
    full = max(means[-1], 1 / fingerprint.classes)
    bends = np.abs(np.diff(fingerprint.curve, 2))
    agreement = fingerprint.agreement
    losses = np.maximum(fingerprint.losses, 1e-3)
    steps = math.ceil(sizes.mean() / recipe["batch_size"]) * recipe["local_epochs"]
    steps = recipe.get("local_steps") or steps
    reach = recipe["learning_rate"] * effective_steps(steps, recipe["momentum"])
    return {
        "momentum": recipe["momentum"],
        "participation": recipe["participation"],
        "clients a round": math.log(max(1, recipe["participation"] * len(sizes))),
        "local training a round": math.log(reach),
        "training in all": math.log(reach * recipe["rounds"]),
        "size of clients": math.log(sizes.mean()),
        "inequality of sizes": sizes.std() / sizes.mean(),
        "accuracy of single clients": means[0] / full,
        "accuracy of half the clients": means[half] / full,
        "loss of single clients": math.log(losses[0] / losses[-1]),
        "spread among single clients": math.sqrt(fingerprint.variances[0]) / full,
        "spread among halves": math.sqrt(fingerprint.variances[half]) / full,
        "loss after ten rounds": losses[-1] / math.log(fingerprint.classes),
        "swing of FedAvg's curve": bends.mean() / full if len(bends) else math.nan,
        "agreement of updates": math.nan if agreement is None else agreement,
    }


def traits(recipe: Settings) -> dict[str, Any]:
    """What the features do not measure, so that only an equal entry can speak for it."""
    clip_norm = recipe["clip_norm"]
    if clip_norm is not None:
        clip_norm = "under 1" if clip_norm < 1 else "set"
    return {
        "model": recipe["model"].partition(":")[0],
        "optimiser": recipe.get("optimiser", "sgd"),
        "augment": recipe["augment"],
        "schedule": recipe["schedule"],
        "standardise": recipe["standardise"],
        "clip_norm": clip_norm,
        "weight_decay": "over 0.005" if recipe["weight_decay"] > 0.005 else "small",
    }
