"""Records as tidy tables, in which different work never looks the same."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedlib import algorithms
from fedlib.data import sources
from fedlib.runs.training import Run
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record

ABOUT = ("data", "partition", "clients", "model", "algorithm", "seed")
RECORDED = ("seconds", "hardware", "error")
FOUND = ("status", "metric", "score", "best", *RECORDED, "fingerprint", "record")


class Stored(dict):
    """A record in a table's cell, where it should not fill the screen."""

    def __repr__(self) -> str:
        return "<record>"


def about_each(jobs: Sequence[AnyJob | Run], specifications: Sequence[dict | None]) -> pd.DataFrame:
    """A row for each job or run: what it is, with a column for each setting that varies."""
    rows = [
        {
            "data": sources.name_of(job.federation.data),
            "partition": str(job.federation.partition),
            "clients": job.federation.clients,
            "model": job.recipe.model_name,
            "algorithm": algorithms.label(job.algorithm),
            "seed": job.seed,
        }
        for job in jobs
    ]
    met: dict[tuple[str, object], list[str]] = {}  # the different things that share a name
    for row, job, whole in zip(rows, jobs, specifications, strict=True):
        for column, identity in _identities(job, whole).items():
            namesakes = met.setdefault((column, row[column]), [])
            if identity not in namesakes:
                namesakes.append(identity)
            if identity != namesakes[0]:
                row[column] = f"{row[column]} ({namesakes.index(identity) + 1})"
    others = pd.DataFrame([_settings(job) for job in jobs], dtype=object)
    varied = others.loc[:, others.map(repr).nunique() > 1].infer_objects()
    return pd.concat([pd.DataFrame(rows, columns=ABOUT), varied], axis=1)


def _identities(job: AnyJob | Run, whole: dict | None) -> dict[str, str]:
    """What lies behind the names in a row, whatever the seed."""
    if whole is None:
        return {}
    data = whole["federation"]["data"]
    model = whole["recipe"]["model"]
    return {
        "data": digest(data | {"seed": None} if isinstance(data, dict) else data),
        "partition": digest(whole["federation"]["partition"]),
        "model": digest(id(job.recipe.model) if "digest" in model else model),
        "algorithm": digest(whole["algorithm"]),
    }


def _settings(job: AnyJob | Run) -> dict[str, Any]:
    federation = job.federation
    settings = job.recipe.settings()
    settings |= {"split_seed": federation.seed, "data_seed": getattr(federation.data, "seed", 0)}
    settings |= {"validation": federation.validation, "pooled": federation.pooled}
    settings["attack"] = str(federation.attack or "none")
    own = job.settings() | {"job": type(job).__name__} if isinstance(job, AnyJob) else {}
    settings |= {f"job_{name}" if name in settings else name: value for name, value in own.items()}
    return {name: value for name, value in settings.items() if name not in ("model", "metric")}


def table(jobs: Sequence[AnyJob], outcomes: Sequence[Record]) -> pd.DataFrame:
    work = about_each(jobs, [outcome.get("specification") for outcome in outcomes])
    work["clients"] = [
        len(o.get("label_counts", ())) or j.federation.clients
        for j, o in zip(jobs, outcomes, strict=True)
    ]
    found = [
        {name: outcome.get(name) for name in ("status", *RECORDED)}
        | {"record": Stored(outcome), "fingerprint": None}
        | (job.columns(outcome) if outcome["status"] == "done" else {})
        for job, outcome in zip(jobs, outcomes, strict=True)
    ]
    whole = pd.concat([work, pd.DataFrame(found, columns=FOUND)], axis=1)
    for name, column in list(pd.DataFrame([dict(job.tags) for job in jobs]).items())[::-1]:
        if name in whole:  # a tag takes the column's place, where a job has it
            column = column.where(column.notna(), whole.pop(name))
        whole.insert(0, name, column)
    return whole


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """A sweep's table with a row for each round of each run."""
    return _expanded(runs, "history").dropna(subset="round").reset_index(drop=True)


def client_scores(runs: pd.DataFrame) -> pd.DataFrame:
    """A sweep's table with a row for each client of each run that recorded its clients' scores."""
    return _expanded(runs, "clients").reset_index(drop=True)


def _expanded(runs: pd.DataFrame, part: str) -> pd.DataFrame:
    rows = pd.concat({i: pd.DataFrame(record.get(part)) for i, record in runs["record"].items()})
    if part == "history":  # a record holds NaN as None, and infinity as text
        rows = rows.apply(pd.to_numeric)
    about = runs.drop(columns=["seconds", "fingerprint", "record", "error"])
    return joined(about, rows.droplevel(1))


def joined(about: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows, beside what it is. A logged name that is taken gets a suffix."""
    renamed = rows.rename(columns={name: f"{name}_logged" for name in about})
    return about.join(renamed, how="inner")
