"""How a sweep spreads over threads and processes, on more cores than this machine may have."""

import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import loky
import psutil
import pytest
import torch

import fedlib as fl
from fedlib.store.files import results_folder
from fedlib.sweeps import pools

from support import blobs, small_recipe

QUICK = fl.Recipe("mlp:8", rounds=3, local_epochs=1)


class Noted(fl.Job):
    """Records where and how it ran."""

    pinned = True

    def work(self, simulation, path, result, progress):
        result |= {"pid": os.getpid(), "replay": simulation.resources.replay}
        simulation.resources.is_small.set()
        self.meanwhile()
        super().work(simulation, path, result, progress)

    def meanwhile(self):
        pass


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers():
    return [child for child in psutil.Process().children() if "LokyProcess" in str(child.cmdline())]


@pytest.fixture
def cores(monkeypatch):
    """Sets how many there seem to be. The sweep spreads at once."""
    monkeypatch.setattr(pools, "SPREAD_AFTER_SECONDS", 0)
    monkeypatch.setattr(pools.memory, "available", lambda: 2**40)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def hold(monkeypatch):
    """Keeps this process from ending a job until a condition holds."""
    perform, here = pools.perform, []

    def set_condition(condition):
        def held(*arguments):
            here.append(arguments[0])
            result = perform(*arguments)
            until(condition)
            return result

        monkeypatch.setattr(pools, "perform", held)
        return here

    return set_condition


def recorded():
    return len(list(results_folder().glob("*.json")))


@pytest.mark.parametrize(("count", "jobs", "expected"), [(6, 3, 2), (4, 8, 3)])
def test_there_is_a_process_for_each_spare_core_and_job(
    count, jobs, expected, cores, hold, tmp_path
):
    listed = [fl.Job(blobs(), "scaffold", QUICK, seed) for seed in range(jobs)]
    alone = [fl.curves(fl.sweep([job], tmp_path, device="cpu"))["loss"].tolist() for job in listed]
    cores(count)
    hold(recorded)
    table = fl.sweep(listed, device="cpu")
    assert len(workers()) == expected
    assert fl.curves(table)["loss"].tolist() == sum(alone, [])


def test_no_process_starts_without_the_memory_for_it(cores, monkeypatch):
    cores(6)
    monkeypatch.setattr(pools.memory, "available", lambda: psutil.Process().memory_info().rss)
    monkeypatch.setattr(loky, "get_reusable_executor", lambda *_, **__: pytest.fail("started"))
    monkeypatch.setattr(Noted, "meanwhile", lambda _: time.sleep(0.2))
    table = fl.sweep([Noted(blobs(), "fedavg", QUICK, seed) for seed in range(3)], device="cpu")
    assert {record["pid"] for record in table["record"]} == {os.getpid()}


def test_a_job_that_cannot_be_pickled_runs_here_and_the_next_ones_still_spread(cores, hold):
    class Job(fl.Job):
        pinned = True

        def work(self, simulation, path, result, progress):
            result |= {"pid": os.getpid(), "replay": simulation.resources.replay}
            super().work(simulation, path, result, progress)

    cores(2)
    hold(lambda: recorded() >= 2)
    tags = [{}, {"lock": threading.Lock()}, {}, {}]
    jobs = [Job(blobs(), "fedavg", QUICK, seed, tag) for seed, tag in enumerate(tags)]
    records = fl.sweep(jobs, device="cpu", replay=True)["record"]
    assert [record["pid"] == os.getpid() for record in records] == [True, True, False, False]
    assert [record["replay"] for record in records] == [True] * 4


def test_the_job_of_a_killed_process_is_done_here(cores, hold, tmp_path):
    parent, died = os.getpid(), tmp_path / "died"

    class Job(fl.Job):
        pinned = True

        def work(self, *arguments):
            if os.getpid() != parent:
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            super().work(*arguments)

    cores(2)
    here = hold(died.exists)
    table = fl.sweep([Job(blobs(), "fedavg", QUICK, seed) for seed in range(3)], device="cpu")
    assert table["status"].tolist() == ["done"] * 3
    assert len(here) == 3


def test_an_interruption_ends_the_processes_and_frees_the_jobs(cores, hold, tmp_path):
    parent, begun = os.getpid(), tmp_path / "begun"

    class Job(fl.Job):
        pinned = True

        def work(self, *arguments):
            if os.getpid() != parent:
                begun.touch()
                time.sleep(100)
            super().work(*arguments)

    def interrupt():
        if begun.exists():
            raise KeyboardInterrupt

    cores(2)
    hold(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fl.sweep([Job(blobs(), "fedavg", QUICK, seed) for seed in range(3)], device="cpu")
    assert workers() == []
    assert list(results_folder().rglob("*.lock")) == []


def test_runs_of_few_clients_overlap_and_equal_runs_alone(cores, hold, tmp_path):
    recipe = small_recipe(model="cnn:4", participation=0.25)
    jobs = [fl.Job(blobs(), "moon", recipe, seed) for seed in range(4)]
    alone = [fl.curves(fl.sweep([job], tmp_path))["loss"].tolist() for job in jobs]
    cores(4)
    here = hold(lambda: len(here) == 4)
    assert fl.curves(fl.sweep(jobs))["loss"].tolist() == sum(alone, [])


def test_replay_reaches_an_executors_workers_and_is_not_in_the_key():
    job = Noted(blobs(), "fedavg", QUICK)
    with ThreadPoolExecutor(1) as threads:
        [record] = fl.sweep([job], executor=threads, replay=False)["record"]
    assert record["replay"] is False
    assert fl.sweep([job], replay=True)["record"][0] == record


def test_a_full_disk_ends_the_sweep(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Noted, "meanwhile", full)
    with pytest.raises(OSError, match="No space"):
        fl.sweep([Noted(blobs(), "fedavg", QUICK)])
