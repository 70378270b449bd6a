import errno
import multiprocessing
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

import fedlib as fl
from fedlib.store import checkpoints, records
from fedlib.sweeps import jobs

from support import assert_same_model, blobs, dropping, small_recipe

STATEFUL = ["feddyn", "scaffold", "moon", "harmofl", "fedavgm", "fedadam", "fedyogi"]
STATEFUL += ["fedbn", "fedper", "alone"]
RECIPE = small_recipe(model=dropping, rounds=24, participation=0.5, momentum=0.5, schedule="cosine")


def stop_mid_run(code, folder, signal_, rng, recipe=RECIPE):
    """Run `code` in a new process, and signal it at a random moment after its next save."""

    def saves():
        return {(path, path.stat().st_mtime_ns) for path in folder.rglob("*.checkpoint")}

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedlib.sweeps.running", "fedlib.selection.fingerprints"])
    before = saves()
    process = context.Process(target=exec, args=(PRELUDE + code, {"folder": folder, "R": recipe}))
    process.start()
    deadline = time.monotonic() + 120
    while saves() == before:
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.06))
    os.kill(process.pid, signal_)
    process.join(60)
    assert process.exitcode not in (0, None)


# Saves every round, so that kills land in writes too, and never gets to finish.
PRELUDE = """
import signal, time, fedlib as fl
from support import blobs
from fedlib.runs import loop
from fedlib.engine import rounds
from fedlib.sweeps import jobs
signal.signal(signal.SIGINT, signal.default_int_handler)
jobs.SAVE_AFTER_SECONDS, loop.SAVING_SHARE = 0, 1e9
cohort = rounds.train_round
def slow(self):
    time.sleep(100 if self.server.round == 22 else 0)
    return cohort(self)
rounds.train_round = slow
"""


@pytest.mark.parametrize("name", [*STATEFUL, "adam", "adamw"])
def test_a_killed_run_resumes_to_the_same_history(name, tmp_path, trained_rounds):
    rng, recipe = np.random.default_rng(list(name.encode())), RECIPE
    if name not in STATEFUL:
        name, recipe = "fedavg", replace(RECIPE, optimiser=name, momentum=0, learning_rate=0.01)
    code = f"fl.train(blobs(), {name!r}, R, checkpoint=folder)"
    stop_mid_run(code, tmp_path, signal.SIGKILL, rng, recipe)
    resumed = fl.train(blobs(), name, recipe, checkpoint=tmp_path)
    assert trained_rounds[0] > 1
    whole = fl.train(blobs(), name, recipe)
    assert resumed.history.equals(whole.history)
    assert_same_model(resumed.model.of(2), whole.model.of(2), tolerance=0)
    assert [path.suffix for path in tmp_path.iterdir()] == [".checkpoint"]


@pytest.mark.parametrize("signal_", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_resumes_its_long_job(signal_, tmp_path, trained_rounds):
    code = "fl.sweep([(blobs(), 'scaffold', R)], folder)"
    stop_mid_run(code, tmp_path, signal_, np.random.default_rng(0))
    assert not list(tmp_path.glob("*.json"))
    resumed = fl.curves(fl.sweep([(blobs(), "scaffold", RECIPE)], tmp_path))
    assert trained_rounds[0] > 1
    whole = fl.curves(fl.sweep([(blobs(), "scaffold", RECIPE)], tmp_path / "other"))
    assert resumed["loss"].equals(whole["loss"])
    assert not list(tmp_path.rglob("*.checkpoint"))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_full_disk_keeps_the_last_checkpoint(name, tmp_path, monkeypatch, trained_rounds):
    save = np.save

    def until_full(*arguments, **options):
        if list(tmp_path.glob("*.checkpoint")):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments, **options)

    recipe = small_recipe(participation=0.5)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints.np, "save", until_full)
        fl.train(blobs(), name, recipe, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    trained_rounds.clear()
    resumed = fl.train(blobs(), name, recipe, checkpoint=tmp_path)
    assert trained_rounds == [2, 3]
    assert resumed.history.equals(fl.train(blobs(), name, recipe).history)


def test_a_record_that_cannot_be_written_loses_no_training(tmp_path, monkeypatch, trained_rounds):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = (blobs(), "feddyn", small_recipe())
    monkeypatch.setattr(jobs, "SAVE_AFTER_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
        patch.setattr(records, "write_json", full)
        assert fl.sweep([job], tmp_path)["score"].notna().all()
    assert fl.sweep([job], tmp_path)["status"].tolist() == ["done"]
    assert trained_rounds.count(1) == 1


def test_other_work_neither_uses_nor_overwrites_a_checkpoint(tmp_path, trained_rounds):
    for federation, seed in [(blobs(), 0), (blobs(), 1), (blobs(seed=1), 0), (blobs(), 0)]:
        fl.train(federation, "feddyn", small_recipe(), seed, checkpoint=tmp_path)
    assert trained_rounds == [1, 2, 3] * 3


@pytest.mark.parametrize(
    "damage", [lambda b: b[:200], lambda b: b"", lambda b: b[:1500] + b"?!" + b[1502:]]
)
def test_a_damaged_checkpoint_is_named_and_trained_again(damage, tmp_path):
    first = fl.train(blobs(), "scaffold", small_recipe(), checkpoint=tmp_path)
    [path] = tmp_path.glob("*.checkpoint")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=path.name):
        again = fl.train(blobs(), "scaffold", small_recipe(), checkpoint=tmp_path)
    assert again.history.equals(first.history)


@pytest.mark.parametrize("name", ["scaffold", "fedper"])
def test_a_longer_run_goes_on_from_a_shorter_one(name, tmp_path, trained_rounds):
    short, long = (small_recipe(model=dropping, rounds=n, score_every=2) for n in (3, 5))
    first = fl.train(blobs(), name, short, checkpoint=tmp_path)
    extended = fl.train(blobs(), name, long, checkpoint=tmp_path)
    assert fl.train(blobs(), name, short, checkpoint=tmp_path).history.equals(first.history)
    assert trained_rounds == [1, 2, 3, 4, 5]
    assert extended.history.equals(fl.train(blobs(), name, long).history)
    assert extended.history.dropna()["round"].tolist() == [2, 4, 5]


def test_a_cosine_run_starts_again_since_its_rates_differ(tmp_path, trained_rounds):
    for rounds in (2, 3):
        fl.train(
            blobs(), "fedavg", small_recipe(rounds=rounds, schedule="cosine"), checkpoint=tmp_path
        )
    assert trained_rounds == [1, 2, 1, 2, 3]


@pytest.mark.parametrize(("keep", "expected"), [(True, [1, 2, 3]), (False, [1, 2, 1, 2, 3])])
def test_a_sweep_goes_on_from_the_checkpoints_that_it_kept(keep, expected, trained_rounds):
    for rounds in (2, 3):
        fl.sweep([(blobs(), "feddyn", small_recipe(rounds=rounds))], keep_checkpoints=keep)
    assert trained_rounds == expected
