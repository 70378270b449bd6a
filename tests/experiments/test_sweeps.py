import dataclasses
import json
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fedlib as fl
from fedlib.experiments import sweeps
from fedlib.files import data_folder, results_folder

from support import blobs, normed, small_recipe

DIGITS = fl.Federation("digits", fl.partition.Labels(2))
QUICK = fl.Recipe("mlp:8", rounds=6, local_epochs=1)


@pytest.fixture
def performed(monkeypatch):
    jobs, perform = [], sweeps.perform
    monkeypatch.setattr(sweeps, "perform", lambda *a, **k: jobs.append(a[0]) or perform(*a, **k))
    return jobs


def test_a_sweep_equals_training_and_is_served_again(performed):
    jobs = [
        fl.Job(DIGITS, "feddyn", QUICK, 1, {"note": "x"}),
        fl.FingerprintJob(DIGITS, QUICK, 3, 4),
    ]
    table = fl.sweep(jobs + jobs)
    run = fl.train(DIGITS, "feddyn", QUICK, 1)
    assert table.loc[0, ["note", "algorithm", "seed", "status"]].tolist() == [
        "x",
        "feddyn",
        1,
        "done",
    ]
    assert table["score"][0] == pytest.approx(run.history["accuracy"][1:].mean(), abs=1e-5)
    assert fl.curves(table[:2])["loss"].tolist() == pytest.approx(
        run.history["loss"].tolist(), 1e-4
    )
    found = fl.fingerprint(DIGITS, QUICK, 3, 4)
    assert table["fingerprint"][1].variances == pytest.approx(found.variances, 1e-5)
    assert table["record"][0]["label_counts"] == DIGITS.label_counts.to_numpy().tolist()
    assert fl.sweep(jobs)["record"].tolist() == table["record"].tolist()[:2]
    assert len(performed) == 2
    fl.sweep(jobs[:1], fresh=True)
    assert len(performed) == 3


def test_overlapped_runs_equal_runs_alone(tmp_path, monkeypatch):
    jobs = [(blobs(), "moon", small_recipe(participation=0.25), seed) for seed in range(4)]
    alone = [fl.curves(fl.sweep([job], tmp_path))["loss"].tolist() for job in jobs]
    monkeypatch.setattr(sweeps.hardware, "most_lanes", lambda _: 4)
    assert fl.curves(fl.sweep(jobs))["loss"].tolist() == sum(alone, [])


def test_a_process_pool_gives_the_local_results(tmp_path):
    resized = fl.Federation(fl.Subset("digits", image_size=12), fl.partition.Labels(2))
    jobs = [(federation, "scaffold", QUICK) for federation in (resized, blobs())]
    local = fl.sweep(jobs, tmp_path, device="cpu")
    with ProcessPoolExecutor(2) as processes:
        assert fl.sweep(jobs, executor=processes, device="cpu")["score"].equals(local["score"])


def test_no_job_starts_after_the_budget(monkeypatch):
    perform, now = sweeps.perform, time.time

    def slow(*arguments):
        monkeypatch.setattr(sweeps.time, "time", lambda: now() + 1000)
        return perform(*arguments)

    monkeypatch.setattr(sweeps, "perform", slow)
    monkeypatch.setattr(sweeps.hardware, "most_lanes", lambda _: 1)
    table = fl.sweep([(DIGITS, "fedavg", QUICK, seed) for seed in range(3)], budget=999)
    assert table["status"].tolist() == ["done", "skipped", "skipped"]


def test_a_failure_ends_nothing_else_and_is_not_recorded():
    class Broken(fl.FedAvg):
        def aggregate(self, server, mean, sums):
            raise KeyError("oops")

    wild = dataclasses.replace(QUICK, learning_rate=1e9, clip_norm=None)
    missing = fl.Federation("nowhere", fl.partition.IID())
    jobs = [
        (DIGITS, Broken(), QUICK),
        (missing,),
        (DIGITS, "fedavg", wild),
        (DIGITS, "fedavg", QUICK),
    ]
    with pytest.warns(UserWarning, match="oops|nowhere"):
        table = fl.sweep(jobs)
    assert table["status"].tolist() == ["failed", "failed", "diverged", "done"]
    assert table["score"].isna().tolist() == [True, True, True, False]
    stored = [json.loads(path.read_text())["status"] for path in results_folder().glob("*.json")]
    assert sorted(stored) == ["diverged", "done"]


@pytest.mark.parametrize(
    "damage",
    [lambda t: t[:99], lambda t: "[]", lambda t: t.replace('"accuracy":[0.', '"accuracy":[1.')],
)
def test_a_damaged_record_is_named_and_trained_again(damage):
    first = fl.sweep([(DIGITS, "fedavg", QUICK)])
    [path] = results_folder().glob("*.json")
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=path.name):
        assert fl.sweep([(DIGITS, "fedavg", QUICK)])["score"].equals(first["score"])
    assert json.loads(path.read_text())["status"] == "done"


def test_two_sweeps_share_a_folder_and_its_work(performed):
    jobs = [(DIGITS, "fedavg", QUICK, seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(fl.sweep, [jobs, jobs])
    assert first["record"].tolist() == second["record"].tolist()
    assert set(first["status"]) == {"done"}
    assert len(performed) == 4


def save_data(path, seed):
    data = blobs(seed=seed).dataset
    path.parent.mkdir(exist_ok=True, parents=True)
    np.savez(
        path, x_train=data.x_train, y_train=data.y_train, x_test=data.x_test, y_test=data.y_test
    )


def test_changed_files_and_arrays_miss_their_records(tmp_path, performed):
    federation = fl.Federation(tmp_path / "mine.npz", fl.partition.IID(), 2)
    for seed in (0, 1, 0):
        save_data(tmp_path / "mine.npz", seed)
        assert len(federation.indices) == 2
        fl.sweep([(federation, "fedavg", QUICK), (blobs(seed=seed), "fedavg", QUICK)])
    assert len(performed) == 4
    assert not any(str(tmp_path) in path.read_text() for path in results_folder().glob("*.json"))


def test_built_in_data_is_matched_by_its_bytes_where_they_are_at_hand(performed):
    job, path = (
        (fl.Federation("cifar10", fl.partition.IID(), 2), "fedavg", QUICK),
        data_folder() / "cifar10/a.npz",
    )
    save_data(path, 0)
    recorded = fl.sweep([job])["record"][0]
    path.unlink()
    assert fl.sweep([job])["record"][0] == recorded
    save_data(path, 1)
    assert fl.sweep([job], any_copy=True)["record"][0] == recorded
    assert fl.sweep([job])["record"][0]["data_digest"] != recorded["data_digest"]
    assert len(performed) == 2


CELL = """
import fedlib as fl
from torch import nn
SCALE = 1.0
def helper(x): return x * SCALE
class Mine(fl.FedAvg):
    rate = 1.0
    def aggregate(self, server, mean, sums): return helper(mean) * self.rate + 0
class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layer = nn.Linear(72, classes)
    def forward(self, x): return self.layer(x.flatten(1).relu())
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("SCALE = 1.0", "SCALE = 0.9"),
        ("x * SCALE", "x / SCALE"),
        ("rate = 1.0", "rate = 0.5"),
        ("+ 0", "+ 1"),
    ]
    + [("relu", "tanh"), ("72, classes", "72, classes, bias=False")],
    ids=str,
)
def test_edited_code_misses_its_records(edit, performed):
    for source in (CELL, "\n\n" + CELL, CELL.replace(*edit)):
        exec(source, cell := {})
        fl.sweep([(blobs(), cell["Mine"](), small_recipe(model=cell["Net"], rounds=1))])
    assert len(performed) == 2


def test_changed_starting_weights_miss_their_records(performed):
    model = normed(3)
    for change in (0, 0, 1):
        with torch.no_grad():
            model[0].bias += change
        fl.sweep([(blobs(), "fedavg", small_recipe(model=lambda _: model, rounds=1))])
    assert len(performed) == 2
