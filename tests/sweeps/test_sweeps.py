import dataclasses
import importlib
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fedlib as fl
from fedlib.data import readers
from fedlib.store import identity, records
from fedlib.store.files import data_folder, results_folder
from fedlib.sweeps import pools

from support import blobs, normed, small_recipe

DIGITS = fl.Federation("digits", fl.partition.Labels(2))
QUICK = fl.Recipe("mlp:8", rounds=6, local_epochs=1)


@pytest.fixture
def performed(monkeypatch):
    """The jobs that are trained from now on, in whichever process."""
    written, write = [], records.write
    monkeypatch.setattr(records, "write", lambda *a: written.append(a[1]) or write(*a))
    return written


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


def test_a_process_pool_gives_the_local_results(tmp_path):
    resized = fl.Federation(fl.Subset("digits", image_size=12), fl.partition.Labels(2))
    jobs = [(federation, "scaffold", QUICK) for federation in (resized, blobs())]
    local = fl.sweep(jobs, tmp_path, device="cpu")
    with ProcessPoolExecutor(2) as processes:
        assert fl.sweep(jobs, executor=processes, device="cpu")["score"].equals(local["score"])


def test_no_job_starts_after_the_budget(monkeypatch):
    perform, now = pools.perform, time.time

    def slow(*arguments):
        monkeypatch.setattr(time, "time", lambda: now() + 1000)
        return perform(*arguments)

    monkeypatch.setattr(pools, "perform", slow)
    monkeypatch.setattr(pools.hardware, "most_lanes", lambda _: 1)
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
    with pytest.raises(KeyError, match="oops"):
        fl.sweep(jobs[:1], strict=True)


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


HELPERS = {
    "imported": ("import helper", "f = helper.helper"),
    "imported inside": ("", "from helper import helper as f"),
    "aliased inside": ("", "import helper as h; f = h.helper"),
    "by getattr": ("import helper", "f = getattr(helper, 'helper')"),
    "passed on": ("import helper\ndef pick(module): return module.helper", "f = pick(helper)"),
    "an object with slots": ("from helper import slotted", "f = lambda x: x * slotted.factor"),
    "a named tuple": ("from helper import pair", "f = pair.apply"),
    "a table": ("from helper import table", "f = lambda x: x * table.iloc[50, 0]"),
}
HELPER = """
import typing, pandas
def helper(x): return FACTOR * x
class Slotted: __slots__ = ["factor"]
slotted = Slotted(); slotted.factor = FACTOR
class Pair(typing.NamedTuple):
    a: int
    def apply(self, x): return FACTOR * x
pair, table = Pair(1), pandas.DataFrame([0.0] * 50 + [FACTOR] + [0.0] * 50)
"""


@pytest.mark.parametrize("way", HELPERS)
def test_an_edited_helper_misses_its_records_however_it_is_reached(way, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    top, inside = HELPERS[way]
    body = f"class Mine(fl.FedAvg):\n def aggregate(s, _, mean, __):\n  {inside}; return f(mean)"
    found = []
    for factor in ("1.0", "1.0", "0.5"):
        (tmp_path / "helper.py").write_text(HELPER.replace("FACTOR", factor))
        importlib.invalidate_caches()
        exec(f"{top}\n{body}", cell := {"fl": fl})
        found.append(fl.Job(DIGITS, cell["Mine"](), QUICK).specification())
        del sys.modules["helper"]
    assert found[0] == found[1] != found[2]


def test_models_with_hooks_and_recurrent_layers_keep_their_key():
    def model(classes):
        layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(72, classes))
        layers[0].idle = torch.nn.LSTM(1, 2)
        layers.register_forward_hook(lambda *_: None)
        return layers

    first, again = (fl.Job(blobs(), recipe=fl.Recipe(model)).specification() for _ in range(2))
    assert first == again


def test_a_job_subclasss_work_is_part_of_its_key():
    source = "class Own(fl.Job):\n def work(s, a, b, r, c): super().work(a, b, r, c); r['x'] = {}"
    fl.sweep([fl.Job(DIGITS, "fedavg", QUICK)])
    for value in (1, 2):
        exec(source.format(value), cell := {"fl": fl})
        assert fl.sweep([cell["Own"](DIGITS, "fedavg", QUICK)])["record"][0]["x"] == value


def test_whatever_varies_is_a_column_and_different_work_has_different_names():
    jobs = [(blobs(), fl.FedProx(mu), QUICK) for mu in (0.01, 1)]
    jobs += [(blobs(seed=1), "fedavg", dataclasses.replace(QUICK, momentum=0.5))]
    table = fl.sweep(jobs)
    assert table["algorithm"].tolist() == ["fedprox", "fedprox:mu=1", "fedavg"]
    assert table["data"].tolist() == ["arrays", "arrays", "arrays (2)"]
    assert table["momentum"].tolist() == [0, 0, 0.5]
    assert "batch_size" not in table


def test_jobs_that_name_one_file_read_it_once(tmp_path, monkeypatch):
    save_data(tmp_path / "mine.npz", 0)
    reads, read = [], readers.read
    monkeypatch.setattr(readers, "read", lambda *a: reads.append(a) or read(*a))
    sources = [f"{tmp_path}/mine.npz" for _ in range(2)] + [
        fl.Subset(f"{tmp_path}/mine.npz", size=40)
    ]
    table = fl.sweep(
        [
            (fl.Federation(s, fl.partition.IID(), 2, i), "fedavg", QUICK)
            for i, s in enumerate(sources)
        ]
    )
    assert (len(reads), set(table["status"])) == (1, {"done"})


def test_a_folder_that_cannot_be_written_stops_the_sweep_before_training(tmp_path, trained_rounds):
    (tmp_path / "file").touch()
    with pytest.raises(fl.InputError, match="cannot write"):
        fl.sweep([(DIGITS, "fedavg", QUICK)], tmp_path / "file" / "results")
    assert not trained_rounds


def test_an_installed_package_is_known_by_its_files(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "zoo").mkdir(parents=True)
    (package / "__init__.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(package.parent)
    make, found = importlib.import_module("zoo").make, []
    for text in ("a = 1", "a = 1", "a = 2"):
        (package / "other.py").write_text(text)
        identity._sources.cache_clear()
        found.append(identity.describe(make))
    assert found[0] == found[1] != found[2]
