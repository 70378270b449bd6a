"""`sweep`: serve the jobs that have a record, and run the others."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.display import bar
from fedlib.engine.simulation import Resources
from fedlib.errors import check_number
from fedlib.store.files import check_writable, results_folder
from fedlib.sweeps import local, remote, tables
from fedlib.sweeps.jobs import AnyJob, Job, Record
from fedlib.sweeps.tasks import SKIPPED, Task, failure


def sweep(
    jobs: Iterable[AnyJob | tuple],
    results: str | os.PathLike | None = None,
    *,
    fresh: bool = False,
    budget: float | None = None,
    executor: Executor | str | None = None,
    any_copy: bool = False,
    keep_checkpoints: bool = False,
    device: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row a job, from its record in `results`, which is written first if there is none.

    `fresh` trains again. After `budget` seconds no new job starts. `executor` is a
    `concurrent.futures` executor or a Dask scheduler's address. `any_copy` accepts records made
    on another copy of a built-in data set than the one in the data folder. With
    `keep_checkpoints`, a later job of more rounds goes on from where its shorter one ended.
    """
    if budget is not None:
        check_number("budget", budget, "[0, inf]")
    folder = results_folder() if results is None else Path(results)
    deadline = time.time() + (float("inf") if budget is None else budget)
    listed = [job if isinstance(job, AnyJob) else Job(*job) for job in jobs]
    outcomes: dict[str, Record] = {}
    keys, todo, read = [], {}, dict[Any, Any]()
    for index, job in enumerate(listed):
        try:
            task = Task.of(job, any_copy, read)
        except Exception as error:
            keys.append(str(index))
            outcomes[keys[-1]] = failure(job, error)
            continue
        keys.append(task.key)
        if record := None if fresh else task.recorded(folder):
            outcomes[task.key] = record
        else:
            outcomes[task.key], todo[task.key] = (
                SKIPPED | {"specification": task.specification},
                task,
            )
    del read
    if todo and budget != 0:
        check_writable(folder / ".partial")
        using, tasks = (
            Resources(device, keep_checkpoint=keep_checkpoints, fresh=fresh),
            list(todo.values()),
        )
        if executor is None:
            finished = local.run(tasks, folder, deadline, using, progress)
        else:
            finished = remote.run(tasks, folder, deadline, using, executor)
        with closing(finished):
            for key, outcome in bar(finished, "Jobs", progress, total=len(tasks), unit="job"):
                outcomes[key] = {"specification": todo[key].specification} | outcome
    return tables.table(listed, [outcomes[key] for key in keys])
