"""Where a sweep's jobs run: in threads, in further processes, or on the caller's executor."""

import dataclasses
import os
import signal
import time
import warnings
from collections import Counter
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import loky
import psutil

from fedlib import memory
from fedlib.data import sources
from fedlib.data.dataset import Dataset
from fedlib.engine import hardware
from fedlib.engine.plan import Resources
from fedlib.errors import InputError
from fedlib.store.files import cache_folder
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record, perform
from fedlib.sweeps.tasks import SKIPPED, Task

SPREAD_AFTER_SECONDS = 1.5  # a shorter sweep would end before its processes had imported torch
IGNORE_CTRL_C = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # the sweep ends them


class Pool:
    is_local = True  # it takes a job only when it can start it, so the job is worth locking
    hands_back = False  # a job that fails here is left to another pool

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.running: dict[Future, Task] = {}

    def has_room(self) -> bool:
        return True

    def submit(self, task: Task) -> Future:
        """It gives the job's result, and the checkpoint to delete once that is recorded."""
        raise NotImplementedError

    def close(self) -> None:
        for future in self.running:
            future.cancel()


class Processes(Pool):
    """One for each spare core, for runs that are bound by the interpreter."""

    hands_back = True  # it may not pickle, or its process may have been killed

    def __init__(self, jobs: int, resources: Resources) -> None:
        super().__init__(resources)
        self.most = min(jobs, hardware.most_lanes(hardware.CPU)) - 1
        self.opens_at = time.monotonic() + SPREAD_AFTER_SECONDS
        self.started: list[Future] | None = None

    def has_room(self) -> bool:
        if self.started is None:
            if time.monotonic() < self.opens_at or not self.resources.is_small.is_set():
                return False
            self.started = self._start()
        return len(self.running) < sum(future.done() for future in self.started)

    def _start(self) -> list[Future]:
        """A future for each process, which is done when that has imported torch."""
        each = psutil.Process().memory_info().rss  # this process is running such a job now
        count = min(self.most, memory.available() // each - 1)
        if count < 1:
            return []
        try:
            # They outlive the sweep for a while, since a search is several sweeps in a row.
            self.executor = loky.get_reusable_executor(count, timeout=20, initializer=IGNORE_CTRL_C)
            return [self.executor.submit(_import_torch) for _ in range(count)]
        except (OSError, RuntimeError, AssertionError):  # as in a daemon, which may start none
            return []

    def submit(self, task: Task) -> Future:
        job = task.fresh_job()
        job.federation.source  # noqa: B018 (read here, so that the process sees the same data)
        options = _plain(self.resources) | {"lanes": 1}
        return self.executor.submit(_perform_if_unchanged, job, task.key, task.partial, options)

    def close(self) -> None:
        if self.running:
            self.executor.shutdown(kill_workers=True)


class Threads(Pool):
    """This process. Runs with too few clients a round to fill the lanes go several at once."""

    def __init__(
        self,
        tasks: list[Task],
        resources: Resources,
        progress: bool,
        beside: Processes | None = None,
    ) -> None:
        super().__init__(resources)
        self.progress = progress
        self.beside = beside
        self.lanes = hardware.most_lanes(hardware.pick_device(resources.device))
        cohort = max(
            task.job.recipe.cohort_size(task.job.federation.clients or 10 * self.lanes)
            for task in tasks
        )
        self.most = max(1, min(len(tasks), self.lanes // cohort))
        self.alike = Counter(map(_compiled_as, tasks))
        self.executor = ThreadPoolExecutor(self.most)

    def has_room(self) -> bool:
        # A second thread waits to see whether these jobs would only queue for the interpreter.
        if self.beside and (
            time.monotonic() < self.beside.opens_at or self.resources.is_small.is_set()
        ):
            return not self.running
        return len(self.running) < self.most

    def submit(self, task: Task) -> Future:
        lanes = self.lanes // self.most if self.most > 1 else None
        if self.beside and self.beside.running:
            lanes = 1
        alike = self.alike[_compiled_as(task)]
        resources = dataclasses.replace(self.resources, lanes=lanes, runs_alike=alike)
        progress = self.progress and self.most == 1
        return self.executor.submit(
            perform, task.fresh_job(), task.key, task.partial, resources, progress
        )

    def close(self) -> None:
        self.resources.cancel.set()
        self.executor.shutdown()


class Remote(Pool):
    """The caller's executor, whose size is unknown: it gets every job at once."""

    is_local = False

    def __init__(self, executor: Executor, resources: Resources, deadline: float) -> None:
        super().__init__(resources)
        self.executor = executor
        self.deadline = deadline

    def send(self, data: Dataset) -> Dataset:
        """What to submit, for a worker to receive this data."""
        return data

    def submit(self, task: Task) -> Future:
        federation = task.job.federation
        data = None
        if not sources.is_built_in(federation.data):
            data = self.send(federation.source)
            federation = dataclasses.replace(federation, data=f"{federation.source.name}/")
        job = task.job.on(federation.reread())
        options = _plain(self.resources)
        return self.executor.submit(_perform_on_worker, job, data, task.key, self.deadline, options)


class Cluster(Remote):
    """A Dask cluster, to which each data set is sent once."""

    def __init__(self, address: str, resources: Resources, deadline: float) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise InputError("a scheduler needs Dask: install fedlib's `dask` extra") from error
        self.client = Client(address, set_as_default=False, timeout=10)
        super().__init__(self.client.get_executor(pure=False), resources, deadline)
        self.sent: dict[int, Any] = {}
        if not self.has_room():
            warnings.warn(f"{address} has no workers; waiting for one", stacklevel=2)

    def has_room(self) -> bool:
        return bool(self.running or self.client.nthreads())

    def send(self, data: Dataset) -> Dataset:
        if id(data) not in self.sent:  # as a task's result, it outlives any one worker
            self.sent[id(data)] = self.client.submit(_itself, data, pure=False)
        return self.sent[id(data)]

    def close(self) -> None:
        super().close()
        self.client.close()


def choose(
    executor: Executor | str | None,
    tasks: list[Task],
    resources: Resources,
    deadline: float,
    progress: bool,
) -> list[Pool]:
    if isinstance(executor, str):
        return [Cluster(executor, resources, deadline)]
    if executor is not None:
        return [Remote(executor, resources, deadline)]
    device = hardware.pick_device(resources.device)
    resources = dataclasses.replace(resources, device=device)  # a new thread's own GPU is the first
    if device.type == "cuda":
        return [Threads(tasks, resources, progress)]
    processes = Processes(len(tasks), resources)
    return [Threads(tasks, resources, progress, processes), processes]


def _compiled_as(task: Task) -> str:
    recipe = task.specification["recipe"]
    return digest([recipe["model"], recipe["batch_size"], task.specification["algorithm"]])


def _plain(resources: Resources) -> dict:
    """Its fields that mean something to another process."""
    names = ("device", "replay", "keep_checkpoint", "fresh")
    return {name: getattr(resources, name) for name in names}


def _import_torch() -> None:
    """A process imports this file, and so torch, to find this function."""


def _itself(data: Dataset) -> Dataset:
    return data


def _perform_if_unchanged(
    job: AnyJob, key: str, folder: Path, options: dict
) -> tuple[Record, Path | None]:
    with hardware.engine_settings():  # or each process would start a thread for every core
        if digest(job.whole_specification()) != key:
            raise RuntimeError("the job's files were edited after the sweep imported them")
        return perform(job, key, folder, Resources(**options), False)


def _perform_on_worker(
    job: AnyJob, data: Dataset | None, key: str, deadline: float, options: dict
) -> tuple[Record, None]:
    if time.time() >= deadline:
        return SKIPPED, None
    job = job.on(job.federation.reread(data))
    resources = Resources(**options)
    # Dask's workers set MKL_NUM_THREADS=1, which torch heeds first.
    cores = os.environ.get("OMP_NUM_THREADS", "")
    if cores.isdecimal() and hardware.pick_device(resources.device).type == "cpu":
        resources = dataclasses.replace(resources, lanes=int(cores))
    with hardware.engine_settings():  # a forked worker would hang in torch's own thread pool
        result, checkpoint = perform(job, key, cache_folder() / "checkpoints", resources, False)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return result, None
