"""Records as tidy tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data import sources
from fedlib.engine.training import score
from fedlib.experiments.jobs import AnyJob, Record
from fedlib.selection.fingerprints import Fingerprint

COLUMNS = (
    *("data", "partition", "clients", "model", "algorithm", "seed", "status"),
    *("score", "best", "seconds", "hardware", "error", "fingerprint", "record"),
)


class Stored(dict):
    """A record in a table's cell, where it should not fill the screen."""

    def __repr__(self) -> str:
        return "<record>"


def table(jobs: Sequence[AnyJob], outcomes: Sequence[Record]) -> pd.DataFrame:
    rows = [_row(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]
    tags = dict.fromkeys(name for job in jobs for name in job.tags if name not in COLUMNS)
    return pd.DataFrame(rows, columns=[*tags, *COLUMNS])


def _row(job: AnyJob, outcome: Record) -> dict[str, Any]:
    done = outcome["status"] == "done"
    accuracies = outcome["history"]["accuracy"] if done and "history" in outcome else [np.nan]
    stored = outcome.get("fingerprint")
    return {
        "data": sources.name_of(job.federation.data),
        "partition": str(job.federation.partition),
        "clients": len(outcome.get("label_counts", ())) or job.federation.clients,
        "model": job.recipe.model_name,
        "algorithm": job.algorithm.name,
        "seed": job.seed,
        "score": score(accuracies),
        "best": max(accuracies),
        **{name: outcome.get(name) for name in ("status", "seconds", "hardware", "error")},
        "fingerprint": stored and Fingerprint.from_json(stored),
        "record": Stored(outcome),
        **job.tags,
    }


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """A sweep's table with a row for each round of each run."""
    histories = {i: pd.DataFrame(record.get("history")) for i, record in runs["record"].items()}
    rounds = pd.concat(histories).droplevel(1)
    about = runs.drop(columns=["seconds", "fingerprint", "record", "error"])
    return about.join(rounds, how="inner").dropna(subset="round").reset_index(drop=True)


def label_counts(record: Record) -> pd.DataFrame:
    """Clients × classes, without the data."""
    counts = pd.DataFrame(record["label_counts"], columns=record["class_names"])
    return counts.rename_axis(index="client", columns="class")
