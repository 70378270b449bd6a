"""`sweep`: serve the jobs that have a record, and deal the others out to be run."""

import errno
import math
import os
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing
from pathlib import Path

import pandas as pd

from fedlib.display import bar
from fedlib.engine.plan import Resources
from fedlib.errors import InputError, check_number
from fedlib.store.files import check_writable, results_folder
from fedlib.sweeps import pools, tables
from fedlib.sweeps.jobs import AnyJob, Job, Record
from fedlib.sweeps.pools import Pool
from fedlib.sweeps.tasks import SKIPPED, Task

LOOK_AGAIN_SECONDS = 0.1  # at the clock, at the pools' room and at other sweeps' locks
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def sweep(
    jobs: Iterable[AnyJob | tuple],
    results: str | os.PathLike | None = None,
    *,
    fresh: bool = False,
    budget: float | None = None,
    executor: Executor | str | None = None,
    any_copy: bool = False,
    keep_checkpoints: bool = False,
    strict: bool = False,
    device: str | None = None,
    replay: bool | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row a job, from its record in `results`, which is written first if there is none.

    `fresh` trains again. After `budget` seconds no new job starts. `executor` is a
    `concurrent.futures` executor or a Dask scheduler's address. `any_copy` accepts records made
    on another copy of a built-in data set than the one in the data folder. With
    `keep_checkpoints`, a later job of more rounds goes on from where its shorter one ended.
    With `strict`, a job's error ends the sweep. `device` and `replay` are as for `train`.
    """
    if budget is not None:
        check_number("budget", budget, "[0, inf]")
    deadline = math.inf if budget is None else time.time() + budget
    folder = results_folder() if results is None else Path(results)
    listed = [job if isinstance(job, AnyJob) else Job(*job) for job in jobs]
    rows: list[tuple[AnyJob, str]] = []
    outcomes: dict[str, Record] = {}
    todo: dict[str, Task] = {}
    read: dict = {}
    for job in listed:
        try:
            task = Task(job, folder, fresh, any_copy, read)
        except Exception as error:
            key = str(len(rows))
            rows.append((job, key))
            outcomes[key] = _failure(job, error, strict)
            continue
        rows.append((task.job, task.key))
        outcomes[task.key] = task.recorded(replay) or task.unrecorded(SKIPPED)
        if outcomes[task.key]["status"] == "skipped":
            todo[task.key] = task
    read.clear()
    if todo and budget != 0:
        check_writable(folder / ".partial")
        resources = Resources(device, replay=replay, keep_checkpoint=keep_checkpoints, fresh=fresh)
        tasks = list(todo.values())
        chosen = pools.choose(executor, tasks, resources, deadline, progress)
        with closing(_dispatch(tasks, chosen, deadline, strict)) as finished:
            outcomes.update(bar(finished, "Jobs", progress, total=len(tasks), unit="job"))
    return tables.table([job for job, _ in rows], [outcomes[key] for _, key in rows])


def _dispatch(
    tasks: list[Task], chosen: list[Pool], deadline: float, strict: bool
) -> Generator[tuple[str, Record], None, None]:
    """Give each task to a pool with room for it, and yield the outcomes as they come."""
    waiting = list(tasks)
    try:
        while waiting or any(pool.running for pool in chosen):
            if time.time() >= deadline:
                waiting.clear()
            for pool in chosen:
                yield from _fill(pool, waiting)
            running = {future: pool for pool in chosen for future in pool.running}
            if not running:
                time.sleep(LOOK_AGAIN_SECONDS if waiting else 0)
            for future in wait(running, LOOK_AGAIN_SECONDS, FIRST_COMPLETED).done:
                yield from _finish(running[future], future, waiting, strict)
    finally:
        for pool in chosen:
            pool.close()
        for task in tasks:
            task.unlock()


def _fill(pool: Pool, waiting: list[Task]) -> Iterator[tuple[str, Record]]:
    """Start what the pool has room for. Yield what another sweep has recorded meanwhile."""
    for task in list(waiting):
        if not pool.has_room():
            return
        if (pool.hands_back and task.handed_back) or (pool.is_local and not task.lock()):
            continue
        waiting.remove(task)
        if pool.is_local and (record := task.recorded(pool.resources.replay)):
            task.unlock()
            yield task.key, record
            continue
        try:
            future = pool.submit(task)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        pool.running[future] = task


def _finish(
    pool: Pool, future: Future, waiting: list[Task], strict: bool
) -> Iterator[tuple[str, Record]]:
    task = pool.running.pop(future)
    try:
        record = task.write(*future.result())
    except Exception as error:
        if pool.hands_back:
            task.handed_back = True
            waiting.append(task)
        else:
            full = pool.is_local and getattr(error, "errno", None) in DISK_FULL
            yield task.key, task.unrecorded(_failure(task.job, error, strict or full))
    else:
        yield task.key, record
    task.unlock()


def _failure(job: AnyJob, error: Exception, fatal: bool) -> Record:
    if fatal:
        raise error
    reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    warnings.warn(f"{job.algorithm.name} on {job.federation} failed: {reason}", stacklevel=2)
    return {"status": "failed", "error": reason}
