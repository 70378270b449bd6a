import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedlib as fl
from fedlib import cli

QUICK = "--split labels:2 --clients 5 --model mlp:16 --rounds 3 --local-epochs 1"


@pytest.fixture
def fedlib(tmp_path, monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", ["fedlib", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return call


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedlib", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--participation" in done.stdout
    assert "torch" not in done.stderr


def test_the_options_defaults_are_the_recipes():
    assert cli.describe_work("digits", "iid")[1] == fl.Recipe()


def test_recommend_prints_one_json_object(fedlib):
    code, out, _ = fedlib(f"recommend digits {QUICK} --json --verify")
    assert code == 0
    assert json.loads(out)["algorithm"] in fl.algorithms.BY_NAME
    assert json.loads(out)["verified"]


@pytest.mark.parametrize("algorithm", ["feddyn:alpha=0.1", "harmofl"])
def test_train_saves_the_run_that_the_library_trains(algorithm, fedlib, tmp_path):
    assert fedlib(f"train digits {QUICK} --algorithm {algorithm} --seed 2")[0] == 0
    [folder] = (tmp_path / "runs").iterdir()
    assert {path.name for path in folder.iterdir()} == {
        "model.pt",
        "history.csv",
        "history.png",
        "run.json",
    }
    federation = fl.Federation("digits", fl.partition.Labels(2), 5, seed=2)
    run = fl.train(federation, algorithm, fl.Recipe("mlp:16", 3, 1), seed=2)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "history.csv"), run.history)
    x = torch.rand(3, 1, 8, 8)
    torch.testing.assert_close(fl.load_model(folder)(x), run.model(x))


def test_train_never_overwrites_another_run(fedlib, tmp_path):
    for _ in range(2):
        assert fedlib(f"train digits {QUICK} --out here")[0] == 0
    before = (tmp_path / "here/model.pt").read_bytes()
    code, _, error = fedlib(f"train digits {QUICK} --out here --seed 1")
    assert (code, (tmp_path / "here/model.pt").read_bytes()) == (1, before)
    assert "another run" in error


@pytest.mark.filterwarnings("default")
def test_it_says_what_it_assumed(fedlib):
    np.savez("mine.npz", x=np.random.default_rng(0).normal(size=(50, 3)), y=np.arange(50) % 2)
    code, _, notes = fedlib("train mine.npz --model mlp --rounds 1")
    assert code == 0
    assert [line.split()[0] for line in notes.splitlines()] == ["note:", "note:"]
    assert "held out" in notes
    assert "IID" in notes


def test_catalogue_add_feeds_recommend(fedlib):
    assert "1 entries" in fedlib(f"catalogue add digits {QUICK} --to mine.json")[1]
    answer = json.loads(fedlib(f"recommend digits {QUICK} --catalogue mine.json --json")[1])
    assert answer["nearest"][0]["data"] == "digits"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train digts", "digits"),
        ("train nan.npz --split iid", "NaN"),
        (f"train digits {QUICK} --algorithm fedavgg", "fedavg"),
        (f"train digits {QUICK} --learning-rate 1e12 --clip-norm 0", "round 1"),
        ("train digits --split dirichlet:0.01 --clients 100", "beta"),
        ("recommend digits --split lables:2", "labels"),
        ("recommend digits --split iid --participation 20", "participation"),
        ("recommend digits --split iid --clients 1", "clients"),
        ("recommend digits --split iid --catalogue none.json", "none.json"),
        ("catalogue build out.json --scale huge", "scale"),
        ("notebooks", "notebooks"),
    ],
)
def test_bad_input_gets_one_line(line, named, fedlib):
    np.savez("nan.npz", x=np.full((9, 2), np.nan), y=np.arange(9) % 2)
    code, out, error = fedlib(line)
    assert (code, out, len(error.splitlines())) == (1, "", 1)
    assert named in error
