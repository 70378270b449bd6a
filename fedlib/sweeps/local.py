"""Running a sweep's jobs on this machine, with every core or stream at work.

A run with few clients a round would leave lanes idle, so several such runs go at once, in threads.
Small steps are bound by the interpreter, so their runs go to further processes as well.
"""

import dataclasses
import errno
import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedlib.engine import hardware
from fedlib.engine.simulation import Resources
from fedlib.memory import available
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record, perform
from fedlib.sweeps.tasks import SKIPPED, Task, failure

PROCESSES_AFTER_SECONDS = 1.5  # a shorter sweep would end before they had imported torch
PROCESS_BYTES = 2**30


def run(
    tasks: list[Task], folder: Path, deadline: float, using: Resources, progress: bool
) -> Generator[tuple[str, Record], None, None]:
    runner = Runner(tasks, folder, deadline, using, progress)
    threads = [threading.Thread(target=runner.work_here, args=[i]) for i in range(runner.at_once)]
    threads += [threading.Thread(target=runner.work_apart) for _ in range(runner.processes)]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            if isinstance(outcome := runner.outcomes.get(), BaseException):
                raise outcome
            yield outcome
    finally:
        using.cancel.set()
        for thread in threads:
            thread.join()


class Runner:
    def __init__(
        self, tasks: list[Task], folder: Path, deadline: float, using: Resources, progress: bool
    ) -> None:
        device = hardware.pick_device(using.device)
        self.lanes = hardware.most_lanes(device)
        cohort = max(
            t.job.recipe.cohort_size(t.job.federation.clients or 10 * self.lanes) for t in tasks
        )
        self.at_once = max(1, min(len(tasks), self.lanes // cohort))
        spare = min(self.lanes - 1, len(tasks) - 1, available() // PROCESS_BYTES - 1)
        self.processes, self.helped = max(0, spare) if device.type == "cpu" else 0, False
        self.folder, self.partial, self.deadline = folder, folder / ".partial", deadline
        self.using, self.progress = using, progress and self.at_once == 1
        self.waiting, self.outcomes = deque(tasks), queue.SimpleQueue[Any]()
        self.alike = Counter(map(_compiled_as, tasks))

    def work_here(self, index: int) -> None:
        def do(task: Task) -> tuple[Record, Path | None]:
            lanes = 1 if self.helped else self.lanes // self.at_once if self.at_once > 1 else None
            using = dataclasses.replace(
                self.using, lanes=lanes, runs_alike=self.alike[_compiled_as(task)]
            )
            return perform(task.fresh_job(), task.key, self.partial, using, self.progress)

        while not self.using.cancel.is_set() and not (index and self.helped):
            if not self._attempt(do):
                self.using.cancel.wait(0.05)  # another sweep, or a process, may yet give one back

    def work_apart(self) -> None:
        cancel = self.using.cancel
        cancel.wait(PROCESSES_AFTER_SECONDS)
        while not self.using.is_small.is_set() and not cancel.wait(0.2):
            pass
        if cancel.is_set() or not self.waiting:
            return
        import loky

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            future = pool.submit(function, *arguments)
            while not cancel.is_set():
                with suppress(TimeoutError):
                    return future.result(0.1)
            if arguments:
                pool.shutdown(kill_workers=True)
            raise Unfit

        def do(task: Task) -> tuple[Record, Path | None]:
            job = task.fresh_job()
            job.federation.source  # noqa: B018 (read here, so that the process sees the same data)
            try:
                return call(
                    _perform_apart,
                    job,
                    task.key,
                    self.partial.absolute(),
                    self.using.keep_checkpoint,
                    self.using.fresh,
                )
            except Exception as error:
                raise Unfit from error

        with suppress(Exception):  # without processes, all jobs are still done here
            pool = loky.get_reusable_executor(self.lanes - 1, timeout=20)
            call(_ready)
            self.helped = True
            while not cancel.is_set() and self._attempt(do):
                pass

    def _attempt(self, do: Callable[[Task], tuple[Record, Path | None]]) -> bool:
        """Do the next job that no other sweep has. A lock dies with the sweep that holds it."""
        try:
            task = self.waiting.popleft()
        except IndexError:
            return False
        lock, outcome = self.partial / f"{task.key}.lock", SKIPPED
        try:
            if time.time() < self.deadline:
                with FileLock(lock, timeout=0.02):
                    found = None if self.using.fresh else task.recorded(self.folder)
                    outcome = found or task.write(self.folder, *do(task))
                with suppress(OSError):  # whoever comes next finds the record
                    lock.unlink()
        except (Timeout, Unfit) as error:
            self.waiting.append(task)
            return isinstance(error, Timeout)
        except BaseException as error:
            full = isinstance(error, OSError) and error.errno in (
                errno.ENOSPC,
                errno.EDQUOT,
                errno.EROFS,
            )
            try:
                if full or not isinstance(error, Exception):
                    raise
                outcome = failure(task.job, error)
            except BaseException as fatal:  # a warning may be set to raise, too
                self.outcomes.put(fatal)
                self.using.cancel.set()
                return False
        self.outcomes.put((task.key, outcome))
        return True


class Unfit(Exception):
    """Another process could not do this job, so this one will."""


def _compiled_as(task: Task) -> str:
    recipe = task.specification["recipe"]
    return digest([recipe["model"], recipe["batch_size"], task.specification["algorithm"]])


def _ready() -> int:
    return os.getpid()


def _perform_apart(
    job: AnyJob, key: str, folder: Path, keep: bool, fresh: bool
) -> tuple[Record, Path | None]:
    if digest(job.whole_specification()) != key:  # its files were edited since they were imported
        raise Unfit
    return perform(job, key, folder, Resources("cpu", 1, keep_checkpoint=keep, fresh=fresh), False)
