"""Is it worth joining? Each client's score alone, in the federation, and with all data pooled."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from fedlib import metrics
from fedlib.algorithms import Alone, FedAvg
from fedlib.data.labels import rows_of_each
from fedlib.display import NamedTable
from fedlib.runs.training import Run, train

WAYS = ("alone", "federated", "pooled")


def baselines(run: Run, **options: Any) -> pd.DataFrame:
    """Train the run's two baselines, and give a row for each client and a last for all.

    The columns are the metric, on the client's own test samples, for each way of training, and the
    `gain` from joining. Each has `_low` and `_high`: its 95% interval, from how few those samples
    are. The `options` go to `train`.
    """
    federation, recipe = run.federation, run.recipe
    # As many steps as all the clients take between them.
    steps = recipe.local_steps and recipe.local_steps * len(federation.sizes)
    everyone = dataclasses.replace(recipe, participation=1)
    pooled = (
        dataclasses.replace(federation, pooled=True),
        FedAvg(),
        dataclasses.replace(recipe, local_steps=steps),
    )
    runs = (
        train(federation, Alone(), everyone, run.seed, **options),
        run,
        train(*pooled, run.seed, **options),
    )
    labels, names = federation.dataset.y_test[run.tested], federation.assignment[0]
    each = [*rows_of_each(federation.test_owners[run.tested], len(names)), np.arange(len(labels))]
    rows = []
    for own in each:
        row: dict[str, float] = {"test_samples": len(own)}
        if len(own):
            answers = [other.answers[own] for other in runs]
            found = {
                way: metrics.interval(labels[own], a, recipe.metric)
                for way, a in zip(WAYS, answers, strict=True)
            }
            found["gain"] = metrics.paired_interval(
                labels[own], answers[1], answers[0], recipe.metric
            )
            for name, values in found.items():
                row |= zip((name, f"{name}_low", f"{name}_high"), values, strict=True)
        rows.append(row)
    table = NamedTable(rows, pd.Index([*names.tolist(), "all clients"], name="client"))
    table.attrs["metric"] = recipe.metric
    return table


def as_text(table: pd.DataFrame) -> str:
    def cell(row: pd.Series, name: str) -> str:
        form = "+.1f" if name == "gain" else ".1f"
        value, low, high = (
            format(100 * row[name + end] + 0, form) for end in ("", "_low", "_high")
        )
        return "" if np.isnan(row[name]) else f"{value} ({low} to {high})"

    shown = pd.DataFrame({name: table.apply(cell, axis=1, name=name) for name in (*WAYS, "gain")})
    shown.insert(0, "test samples", table["test_samples"])
    title = f"Each client's {metrics.NAMES[table.attrs['metric']]} (%), with 95% intervals"
    shown = shown.rename(columns={"gain": "gain from joining"}).rename_axis(None)
    return f"{title}:\n{shown.to_string()}"
