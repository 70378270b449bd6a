"""A real Dask scheduler and two worker processes, all on 127.0.0.1."""

import os
import signal
import threading
import time

import pytest

import fedlib as fl
from fedlib.store.files import results_folder

distributed = pytest.importorskip("distributed")


def outcome(record):
    timeless = {k: v for k, v in record.items() if k not in ("seconds", "lanes", "checksum")}
    return timeless | {
        "history": {k: v for k, v in record.get("history", {}).items() if k != "seconds"}
    }


def test_a_cluster_gives_the_local_records_even_if_a_worker_is_killed(tmp_path):
    class Halved(fl.FedAvg):
        def aggregate(self, server, mean, sums):
            return (server.weights + mean) / 2

    digits = fl.load("digits")
    own = fl.Dataset(digits.x_train[:400], digits.y_train[:400], digits.x_test, digits.y_test)
    recipe = fl.Recipe("cnn:8", rounds=6, local_epochs=2)
    federations = [fl.Federation(data, fl.partition.Labels(2)) for data in ("digits", own)]
    jobs = [fl.Job(f, a, recipe) for f in federations for a in ("feddyn", "moon", Halved())]
    jobs.append(fl.FingerprintJob(federations[1], recipe, 2, 3))
    local = fl.sweep(jobs, tmp_path / "local")

    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            deadline = time.monotonic() + 120
            while not killed and time.monotonic() < deadline:
                busy = [worker for worker, tasks in client.processing().items() if tasks]
                if busy and list(results_folder().glob("*.json")):
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    killed.append(busy[0])
                time.sleep(0.02)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        remote = fl.sweep(jobs, executor=cluster.scheduler_address)
        killer.join()
        direct = fl.sweep(jobs[:1], tmp_path / "direct", executor=client.get_executor())
    assert killed
    assert list(map(outcome, remote["record"])) == list(map(outcome, local["record"]))
    assert outcome(direct["record"][0]) == outcome(local["record"][0])
    names = [
        sorted(p.name for p in f.glob("*.json")) for f in (results_folder(), tmp_path / "local")
    ]
    assert names[0] == names[1]


def test_a_cluster_without_workers_says_so_and_keeps_to_the_budget(tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    job = fl.Job(fl.Federation("digits", fl.partition.IID()))
    with (
        distributed.LocalCluster(n_workers=0, **settings) as cluster,
        pytest.warns(UserWarning, match="no workers"),
    ):
        table = fl.sweep([job], executor=cluster.scheduler_address, budget=0.5)
    assert table["status"].tolist() == ["skipped"]
