"""Records as tidy tables, in which different work never looks the same."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedlib import algorithms
from fedlib.data import sources
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record

ABOUT = ("data", "partition", "clients", "model", "algorithm", "seed")
FOUND = (
    "status",
    "metric",
    "score",
    "best",
    "seconds",
    "hardware",
    "error",
    "fingerprint",
    "record",
)


class Stored(dict):
    """A record in a table's cell, where it should not fill the screen."""

    def __repr__(self) -> str:
        return "<record>"


def describe_work(jobs: Sequence[Any], specifications: Sequence[dict | None]) -> pd.DataFrame:
    """A row for each job or run: what it is, with a column for each setting that varies."""
    rows = [
        {
            "data": sources.name_of(job.federation.data),
            "partition": str(job.federation.partition),
            "clients": job.federation.clients,
            "model": _model_name(job, whole),
            "algorithm": algorithms.label(job.algorithm),
            "seed": job.seed,
        }
        for job, whole in zip(jobs, specifications, strict=True)
    ]
    table = pd.DataFrame(rows, columns=ABOUT)
    places = {"data": ("federation", "data"), "partition": ("federation", "partition")}
    for column, path in (
        places | {"model": ("recipe", "model"), "algorithm": ("algorithm",)}
    ).items():
        kinds: dict[str, list[str]] = {}
        for row, (job, whole) in enumerate(zip(jobs, specifications, strict=True)):
            for key in path:
                whole = whole and whole[key]
            if whole is None:
                continue
            if column == "model" and "digest" in whole:  # its starting weights follow the seed
                whole = {"code": id(job.recipe.model)}
            elif column == "data" and isinstance(whole, dict):
                whole = whole | {"seed": None}
            seen = kinds.setdefault(rows[row][column], [])
            seen += [digest(whole)] if digest(whole) not in seen else []
            if number := seen.index(digest(whole)):
                table.loc[row, column] += f" ({number + 1})"
    others = pd.DataFrame([_settings(job) for job in jobs], dtype=object)
    varied = others.loc[:, others.map(repr).nunique() > 1].infer_objects()
    return pd.concat([table, varied], axis=1)


def _model_name(job: Any, whole: dict | None) -> str:
    automatic = whole and isinstance(job.recipe.model, str) and job.recipe.model == "auto"
    return whole["recipe"]["model"]["name"] if whole and automatic else job.recipe.model_name


def _settings(job: Any) -> dict[str, Any]:
    federation, settings = job.federation, job.recipe.settings()
    settings |= {"split_seed": federation.seed, "data_seed": getattr(federation.data, "seed", 0)}
    settings |= {"validation": federation.validation, "pooled": federation.pooled}
    own = job.settings() | {"job": type(job).__name__} if isinstance(job, AnyJob) else {}
    settings |= {f"job_{name}" if name in settings else name: value for name, value in own.items()}
    return {name: value for name, value in settings.items() if name not in ("model", "metric")}


def table(jobs: Sequence[AnyJob], outcomes: Sequence[Record]) -> pd.DataFrame:
    work = describe_work(jobs, [outcome.get("specification") for outcome in outcomes])
    work["clients"] = [
        len(o.get("label_counts", ())) or j.federation.clients
        for j, o in zip(jobs, outcomes, strict=True)
    ]
    found = [
        {name: outcome.get(name) for name in ("status", "seconds", "hardware", "error")}
        | {"record": Stored(outcome), "fingerprint": None}
        | (job.columns(outcome) if outcome["status"] == "done" else {})
        for job, outcome in zip(jobs, outcomes, strict=True)
    ]
    whole = pd.concat([work, pd.DataFrame(found, columns=FOUND)], axis=1)
    for name, column in list(pd.DataFrame([dict(job.tags) for job in jobs]).items())[::-1]:
        whole.insert(
            0, name, column.where(column.notna(), whole.pop(name)) if name in whole else column
        )
    return whole


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """A sweep's table with a row for each round of each run."""
    return _expanded(runs, "history").dropna(subset="round").reset_index(drop=True)


def client_scores(runs: pd.DataFrame) -> pd.DataFrame:
    """A sweep's table with a row for each client of each run that recorded its clients' scores."""
    return _expanded(runs, "clients").reset_index(drop=True)


def _expanded(runs: pd.DataFrame, part: str) -> pd.DataFrame:
    rows = pd.concat({i: pd.DataFrame(record.get(part)) for i, record in runs["record"].items()})
    about = runs.drop(columns=["seconds", "fingerprint", "record", "error"])
    return about.join(rows.droplevel(1), how="inner")


def label_counts(record: Record) -> pd.DataFrame:
    """Clients × classes, without the data."""
    counts = pd.DataFrame(record["label_counts"], columns=record["class_names"])
    return counts.rename_axis(index="client", columns="class")
