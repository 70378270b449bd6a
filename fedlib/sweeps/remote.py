"""Running a sweep's jobs on an executor, or on a Dask cluster."""

import dataclasses
import os
import time
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedlib.data import sources
from fedlib.data.dataset import Dataset
from fedlib.engine import hardware
from fedlib.engine.simulation import Resources
from fedlib.errors import InputError
from fedlib.store.files import cache_folder
from fedlib.sweeps.jobs import AnyJob, Record, perform
from fedlib.sweeps.tasks import SKIPPED, Task, failure


def run(
    tasks: list[Task], folder: Path, deadline: float, using: Resources, executor: Executor | str
) -> Generator[tuple[str, Record], None, None]:
    with ExitStack() as stack:
        workers = stack.enter_context(_dask(executor)) if isinstance(executor, str) else executor
        cluster = getattr(workers, "_client", None)
        if cluster and not _has_workers(cluster, deadline):
            yield from ((task.key, SKIPPED) for task in tasks)
            return
        futures: dict[Future, Task] = {}
        sent: dict[int, Any] = {}
        for task in tasks:
            job, data = task.job.on(task.job.federation.reread()), None
            if not sources.is_built_in(job.federation.data):
                data = task.job.federation.source
                job = job.on(dataclasses.replace(job.federation, data=data.name + "/"))
                if cluster and id(data) not in sent:  # as a task, it outlives any one worker
                    sent[id(data)] = cluster.submit(_itself, data, pure=False)
                data = sent.get(id(data), data)
            options = {
                "device": using.device,
                "keep_checkpoint": using.keep_checkpoint,
                "fresh": using.fresh,
            }
            future = workers.submit(_perform, job, data, task.key, deadline, options)
            stack.callback(future.cancel)
            futures[future] = task
        for future in as_completed(futures):
            task = futures[future]
            try:
                outcome = future.result()
            except Exception as error:
                yield task.key, failure(task.job, error)
            else:
                yield (
                    task.key,
                    outcome if outcome["status"] == "skipped" else task.write(folder, outcome),
                )


def _itself(data: Dataset) -> Dataset:
    return data


def _perform(job: AnyJob, data: Dataset | None, key: str, deadline: float, options: dict) -> Record:
    if time.time() >= deadline:
        return SKIPPED
    job = job.on(job.federation.reread(data))
    # Dask's workers set MKL_NUM_THREADS=1, which torch heeds first.
    cores = (
        os.environ.get("OMP_NUM_THREADS", "")
        if hardware.pick_device(options["device"]).type == "cpu"
        else ""
    )
    using = Resources(lanes=int(cores) if cores.isdecimal() else None, **options)
    with hardware.engine_settings():  # a forked worker would hang in torch's own thread pool
        result, checkpoint = perform(job, key, cache_folder() / "checkpoints", using, False)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return result


def _has_workers(cluster: Any, deadline: float) -> bool:
    if not cluster.nthreads():
        warnings.warn(f"{cluster.scheduler.address} has no workers; waiting for one", stacklevel=2)
    while not cluster.nthreads():
        if time.time() >= deadline:
            return False
        time.sleep(0.2)
    return True


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: install fedlib's `dask` extra") from error
    with Client(address, set_as_default=False, timeout=10) as client:
        yield client.get_executor(pure=False)
