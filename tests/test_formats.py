"""What users have stored must keep opening. The samples in formats/ are never regenerated."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

import fedlib as fl
from fedlib.runs import keys
from fedlib.store.identity import digest

SAMPLES = Path(__file__).parent / "formats"
FEDERATION = fl.Federation("digits", fl.partition.Labels(4), clients=3)
RECIPE = fl.Recipe("mlp:4", rounds=4, local_epochs=1, precision="float32")
WORK = (FEDERATION, fl.Scaffold(), RECIPE)


def copied(name, tmp_path):
    return Path(shutil.copytree(SAMPLES / name, tmp_path / name))


def test_format_1_records_are_served(tmp_path):
    jobs = [fl.Job(*WORK), fl.FingerprintJob(FEDERATION, RECIPE, rounds=2)]
    table = fl.sweep(jobs, copied("records-1", tmp_path), budget=0)
    assert table["status"].tolist() == ["done", "done"]
    assert fl.curves(table)["round"].tolist() == [1, 2, 3, 4]
    assert len(table["fingerprint"][1].variances) == 3


def test_a_format_1_checkpoint_resumes(tmp_path):
    folder = copied("checkpoint-1", tmp_path)
    with zipfile.ZipFile(next(folder.iterdir())) as archive:
        stored = [row["seconds"] for row in json.loads(archive.read("header.json"))["history"]]
    resumed = fl.train(*WORK, checkpoint=folder)
    assert resumed.seconds[:2].tolist() == stored
    assert resumed.history["loss"].tolist() == pytest.approx(
        fl.train(*WORK).history["loss"].tolist(), 1e-4
    )


EXPECTED = json.loads((SAMPLES / "expected-1.json").read_text())  # as the first release found them


def convolutions(classes):
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, classes))


@pytest.mark.parametrize("name", ["scaffold", "moon", "feddyn"])
@pytest.mark.parametrize("rounds", [4, 5])
def test_format_1_channels_last_weights_resume_to_the_same_history(
    name, rounds, tmp_path, trained_rounds
):
    folder, recipe = (
        copied("checkpoint-1-convolutions", tmp_path),
        replace(RECIPE, model=convolutions),
    )

    # An own model's key holds torch's private attributes, so the samples are found by algorithm.
    def held(path):
        names = " ".join(zipfile.ZipFile(path).namelist())
        return "moon" if "0/buffers" in names else "scaffold" if "0/c" in names else "feddyn"

    [path] = [path for path in folder.iterdir() if held(path) == name]
    path.rename(
        path.with_stem(next(keys.run_keys(FEDERATION, fl.algorithms.resolve(name), recipe, 0)))
    )
    run = fl.train(
        FEDERATION, name, replace(recipe, rounds=rounds), checkpoint=folder, device="cpu"
    )
    assert trained_rounds[0] == 3
    assert run.history["loss"][:4].tolist() == pytest.approx(EXPECTED[name], abs=1e-4)


EXPECTED_2 = json.loads((SAMPLES / "expected-2.json").read_text())


@pytest.mark.parametrize("name", ["scaffold", "moon", "feddyn", "fedbn", "harmofl"])
def test_format_2_checkpoints_are_found_under_their_own_keys(name, tmp_path, trained_rounds):
    recipe = replace(RECIPE, model="cnn:2,norm=batch")
    run = fl.train(
        FEDERATION, name, recipe, checkpoint=copied("checkpoint-2", tmp_path), device="cpu"
    )
    assert trained_rounds == [3, 4]
    assert run.history["loss"].tolist() == pytest.approx(EXPECTED_2[name], abs=1e-3)


@pytest.mark.parametrize("name", ["run-2-fedbn", "run-2-harmofl"])
def test_format_2_saved_runs_load_and_predict(name):
    [found] = fl.load_model(SAMPLES / name).predict_proba(torch.full((1, 1, 8, 8), 0.5).tril(), 1)
    assert found.tolist() == pytest.approx(EXPECTED_2[name], abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "layers", "marks"),
    [
        (fl.FedPer(2), [nn.Linear(64, 10), nn.Linear(10, 10)], {"test clients"}),
        (fl.FedPer(2), [nn.BatchNorm1d(64), nn.Linear(64, 10)], {"test clients", "personal"}),
        (fl.FedAvg(), [Normalize(0, 1), nn.Linear(64, 10)], {"layers"}),
        (type("Own", (fl.FedAvg,), {"begin": lambda *_: {}})(), [nn.Linear(64, 10)], {"hooks"}),
    ],
)
def test_only_the_runs_whose_results_changed_get_new_keys(algorithm, layers, marks):
    layers.insert(isinstance(layers[0], Normalize), nn.Flatten())
    whole = keys.specification(FEDERATION, algorithm, fl.Recipe(nn.Sequential(*layers)), 0)
    assert whole.keys() - {"revision", "federation", "algorithm", "recipe", "seed"} == marks


@pytest.mark.parametrize(
    ("kind", "x"), [("images", torch.full((1, 1, 8, 8), 0.5).tril()), ("numbers", torch.ones(1, 3))]
)
def test_format_1_saved_runs_load_and_predict(kind, x):
    model = fl.load_model(SAMPLES / f"run-1-{kind}")
    assert model(x)[0].tolist() == pytest.approx(EXPECTED[kind], abs=1e-5)
    assert model.predict(x) == [str(np.argmax(EXPECTED[kind]))]


def test_a_record_of_unscaled_numbers_is_served_only_for_unscaled_numbers(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(60, 3)) * [1, 50, 900], np.arange(60) % 2
    federation = fl.Federation(fl.Dataset(x, y, x, y), fl.partition.IID(), 2)
    recipes = [fl.Recipe("mlp:4", 2, 1, learning_rate=1e-4, standardise=s) for s in (False, True)]
    table = fl.sweep(
        [(federation, "fedavg", r) for r in recipes],
        copied("records-1-numbers", tmp_path),
        budget=0,
    )
    assert table["status"].tolist() == ["done", "skipped"]


def test_a_format_1_catalogue_opens():
    catalogue = fl.Catalogue.load(SAMPLES / "catalogue-1.json")
    [entry] = catalogue.entries
    assert len(entry.curves["scaffold"]) == 4
    assert (
        fl.recommend(entry.fingerprint, RECIPE, catalogue=catalogue).algorithm.name == entry.winner
    )


def test_newer_formats_are_refused_and_left_alone(tmp_path):
    records, checkpoints = copied("records-1", tmp_path), copied("checkpoint-1", tmp_path)
    for path in [*records.iterdir(), tmp_path / "catalogue.json"]:
        path.write_text('{"format": 99}')
    with zipfile.ZipFile(next(checkpoints.iterdir()), "w") as archive:
        archive.writestr("header.json", '{"format": 99}')
    for opening in (
        lambda: fl.sweep([WORK], records),
        lambda: fl.train(*WORK, checkpoint=checkpoints),
        lambda: fl.Catalogue.load(tmp_path / "catalogue.json"),
    ):
        with pytest.raises(fl.InputError, match="newer fedlib"):
            opening()
    assert {path.read_text() for path in records.iterdir()} == {'{"format": 99}'}


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = copied("checkpoint-1", tmp_path)
    with (
        zipfile.ZipFile(next(folder.iterdir()), "a") as archive,
        archive.open("x.npy", "w") as file,
    ):
        np.save(file, np.array([Payload()]))
    with pytest.warns(UserWarning, match="damaged"):
        fl.train(*WORK, checkpoint=folder)
    assert not (tmp_path / "ran").exists()


PINNED = json.loads((SAMPLES / "revisions.json").read_text())


def test_every_algorithm_is_pinned():
    assert PINNED.keys() == fl.algorithms.BY_NAME.keys()


@pytest.mark.parametrize("name", PINNED)
def test_a_records_key_changes_when_and_only_when_the_result_does(name):
    """If the loss has moved, raise the algorithm's or the engine's revision, and pin both anew."""
    federation = fl.Federation(fl.Subset("digits", size=300), fl.partition.Dirichlet(0.5), 4)
    recipe = fl.Recipe(
        "mlp:16", 3, 2, 20, 0.2, momentum=0.5, participation=0.75, augment=True, precision="float32"
    )
    key, loss = PINNED[name]
    assert digest(fl.Job(federation, name, recipe).specification()) == key
    assert fl.train(federation, name, recipe, device="cpu").history["loss"].iloc[
        -1
    ] == pytest.approx(loss, abs=1e-4)
