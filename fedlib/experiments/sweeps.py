"""Run the jobs that have no record yet, here or on an executor."""

import dataclasses
import os
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from fedlib.data import sources
from fedlib.display import bar
from fedlib.engine import hardware
from fedlib.engine.rounds import Resources
from fedlib.errors import InputError, check_number
from fedlib.experiments import records, tables
from fedlib.experiments.jobs import AnyJob, FingerprintJob, Job, Record, checkpoint_path, perform
from fedlib.files import cache_folder, results_folder
from fedlib.identity import digest

SKIPPED: Record = {"status": "skipped", "error": "the time budget ran out"}
Outcomes = Generator[tuple[str, Record], None, None]


@dataclass
class Task:
    job: AnyJob
    specification: dict[str, Any]
    data_digest: str | None

    @property
    def key(self) -> str:
        return digest(self.specification)


def sweep(
    jobs: Iterable[AnyJob | tuple],
    results: str | os.PathLike | None = None,
    *,
    fresh: bool = False,
    budget: float | None = None,
    executor: Executor | str | None = None,
    any_copy: bool = False,
    device: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """One row a job, from its record in `results`, which is written first if there is none.

    `fresh` trains again. After `budget` seconds no new job starts. `executor` is a
    `concurrent.futures` executor or a Dask scheduler's address. `any_copy` accepts records made
    on another copy of a built-in data set than the one in the data folder.
    """
    if budget is not None:
        check_number("budget", budget, "[0, inf]")
    folder = results_folder() if results is None else Path(results)
    deadline = time.time() + (float("inf") if budget is None else budget)
    listed = [job if isinstance(job, Job | FingerprintJob) else Job(*job) for job in jobs]
    outcomes: dict[str, Record] = {}
    keys, todo, seen = [], {}, dict[Any, Any]()
    for index, job in enumerate(listed):
        try:
            task = _task(job, any_copy, seen)
        except Exception as error:
            keys.append(str(index))
            outcomes[keys[-1]] = _failure(job, error)
            continue
        keys.append(task.key)
        if not fresh and (record := records.find(folder, task.key, task.data_digest)):
            outcomes[task.key] = record
        else:
            todo[task.key] = task
    if todo:
        (folder / ".partial").mkdir(parents=True, exist_ok=True)
        tasks = list(todo.values())
        if executor is None:
            finished = _run_here(tasks, folder, fresh, deadline, device, progress)
        else:
            finished = _run_elsewhere(tasks, folder, deadline, device, executor)
        with closing(finished):
            outcomes.update(bar(finished, "Jobs", progress, total=len(tasks), unit="job"))
    return tables.table(listed, [outcomes[key] for key in keys])


def _reread(job: AnyJob) -> AnyJob:
    """A copy that holds no data yet: it sees changed files, and frees them when it is dropped."""
    return dataclasses.replace(job, federation=dataclasses.replace(job.federation))


def _task(job: AnyJob, any_copy: bool, seen: dict[Any, Any]) -> Task:
    data, seed = job.federation.data, job.federation.seed
    if sources.is_built_in(data):
        if sources.is_at_hand(data) and not any_copy and (data, seed) not in seen:
            seen[data, seed] = sources.load(data, seed=seed).digest
        return Task(job, _reread(job).specification(), seen.get((data, seed)))
    # A user's data is read now and travels with the job, so it cannot change under its key.
    if id(data) not in seen:
        seen[id(data)] = sources.load(data)
    federation = dataclasses.replace(job.federation, data=seen[id(data)])
    job = dataclasses.replace(job, federation=federation)
    return Task(job, job.specification(), federation.dataset.digest)


def _failure(job: AnyJob, error: BaseException) -> Record:
    reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    warnings.warn(f"{job.algorithm.name} on {job.federation} failed: {reason}", stacklevel=2)
    return {"status": "failed", "error": reason}


def _run_here(
    tasks: list[Task],
    folder: Path,
    fresh: bool,
    deadline: float,
    device: str | None,
    progress: bool,
) -> Outcomes:
    # Runs with few clients a round would leave lanes idle, so several of them run at once.
    lanes = hardware.most_lanes(hardware.pick_device(device))
    cohort = max(t.job.recipe.cohort_size(t.job.federation.clients or 10 * lanes) for t in tasks)
    at_once = max(1, min(len(tasks), lanes // cohort))
    using, partial = Resources(device, lanes // at_once), folder / ".partial"

    def attempt(task: Task, wait: bool) -> Record | None:
        """None if another sweep has the job. Its lock dies with it, however it ends."""
        if time.time() >= deadline:
            return SKIPPED
        lock = partial / f"{task.key}.lock"
        try:
            with FileLock(lock, timeout=1 if wait else 0):
                record = None if fresh else records.find(folder, task.key, task.data_digest)
                if record is None:
                    shown = progress and at_once == 1
                    result = perform(_reread(task.job), task.key, partial, using, shown)
                    record = records.write(folder, task.specification, result)
                    checkpoint_path(partial, task.key, result["data_digest"]).unlink(True)
            with suppress(OSError):  # whoever comes next finds the record
                lock.unlink()
            return record
        except Timeout:
            return None
        except Exception as error:
            return _failure(task.job, error)

    with ThreadPoolExecutor(at_once) as threads:
        each: Any = map if at_once == 1 else threads.map
        try:
            wait = False
            while tasks:
                busy, attempts = [], each(attempt, tasks, [wait] * len(tasks))
                for task, outcome in zip(tasks, attempts, strict=True):
                    if outcome is None:
                        busy.append(task)
                    else:
                        yield task.key, outcome
                tasks, wait = busy, True
        finally:
            using.cancel.set()
            threads.shutdown(cancel_futures=True)


def _perform_remotely(job: AnyJob, key: str, deadline: float, device: str | None) -> Record:
    if time.time() >= deadline:
        return SKIPPED
    folder = cache_folder() / "checkpoints"
    with hardware.engine_settings():  # a forked worker would hang in torch's own thread pool
        result = perform(_reread(job), key, folder, Resources(device), progress=False)
    checkpoint_path(folder, key, result["data_digest"]).unlink(missing_ok=True)
    return result


def _run_elsewhere(
    tasks: list[Task], folder: Path, deadline: float, device: str | None, executor: Executor | str
) -> Outcomes:
    with ExitStack() as stack:
        workers = stack.enter_context(_dask(executor)) if isinstance(executor, str) else executor
        futures: dict[Future, Task] = {}
        for task in tasks:
            future = workers.submit(
                _perform_remotely, _reread(task.job), task.key, deadline, device
            )
            stack.callback(future.cancel)
            futures[future] = task
        for future in as_completed(futures):
            task = futures[future]
            try:
                outcome = future.result()
                if outcome["status"] != "skipped":
                    outcome = records.write(folder, task.specification, outcome)
            except Exception as error:
                outcome = _failure(task.job, error)
            yield task.key, outcome


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: install fedlib's `dask` extra") from error
    with Client(address, set_as_default=False, timeout=10) as client:
        yield client.get_executor(pure=False)
