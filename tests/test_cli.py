import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedlib as fl
from fedlib import cli

from support import patients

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


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ("", {}),
        ("--rounds 60 --optimiser adam", {"rounds": 60, "optimiser": "adam"}),
        ("--clip-norm 0 --no-standardise", {"clip_norm": None, "standardise": False}),
        ("--local-steps 3 --momentum 0", {"local_steps": 3, "momentum": 0}),
    ],
)
def test_a_recipe_is_given_only_what_was_typed(options, given, fedlib, monkeypatch):
    recipes = []
    monkeypatch.setattr(
        fl, "add_to_catalogue", lambda _, __, recipe, **rest: recipes.append(recipe)
    )
    assert fedlib(f"catalogue add digits --split iid {options}")[0] == 0
    assert [recipe.given for recipe in recipes] == [given]


def test_recommend_prints_one_json_object(fedlib):
    code, out, _ = fedlib(f"recommend digits {QUICK} --json --verify")
    assert code == 0
    assert json.loads(out)["algorithm"] in fl.algorithms.BY_NAME
    assert json.loads(out)["verified"]


@pytest.mark.parametrize("algorithm", ["feddyn:alpha=0.1", "harmofl"])
def test_train_saves_the_run_that_the_library_trains(algorithm, fedlib, tmp_path):
    assert fedlib(f"train digits {QUICK} --algorithm {algorithm} --seed 2")[0] == 0
    [folder] = (tmp_path / "runs").iterdir()
    assert {path.name for path in folder.iterdir() if path.suffix != ".checkpoint"} == {
        "clients.csv",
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


def test_a_finished_run_is_not_trained_again_and_a_longer_one_goes_on(fedlib, trained_rounds):
    for out in ("", "--out here"):
        trained_rounds.clear()
        for rounds in (3, 3, 5, 5):
            assert fedlib(f"train digits {QUICK} --rounds {rounds} {out}")[0] == 0
        assert trained_rounds == [1, 2, 3, 4, 5]
    assert len(pd.read_csv("here/history.csv")) == 5
    assert "another run" in fedlib(f"train digits {QUICK} --out here")[2]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--image-size 5000", "GiB"),
        ("--model mlp:width=200000", "GiB"),
        ("--clients 100000000000000", "too few"),
        ("--out empty", "run.json"),
    ],
)
def test_the_impossible_is_refused_in_one_line(options, named, fedlib, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/run.json").touch()
    code, _, error = fedlib(f"train digits --split iid {options}")
    assert (code, len(error.splitlines())) == (1, 1)
    assert named in error


def test_a_table_goes_from_a_file_to_predictions(fedlib):
    rows = patients().replace({"diagnosis": {"ill": "=ill()"}})
    rows.to_csv("patients.csv", index=False)
    roles = "--label-column diagnosis --client-column hospital"
    code, out, _ = fedlib(f"train patients.csv {roles} --rounds 8 --baselines --out run")
    assert code == 0
    assert "gain from joining" in out
    assert "verdict" in Path("run/report.html").read_text("utf-8")
    assert pd.read_csv("run/baselines.csv")["client"].tolist() == [
        "east",
        "north",
        "south",
        "all clients",
    ]
    rows.iloc[:, ::-1].drop(columns="diagnosis").assign(note="new").to_csv(
        "new.csv", index=False, sep=";"
    )
    assert fedlib("predict run new.csv --out answers.csv")[0] == 0
    answers = pd.read_csv("answers.csv")
    assert answers["id"].tolist() == rows["id"].tolist()
    assert set(answers["prediction"]) == {"'=ill()", "well"}
    assert (answers["prediction"].str.lstrip("'") == rows["diagnosis"]).mean() > 0.85
    assert "overwrite" in fedlib("predict run new.csv --out new.csv")[2]


def test_search_prints_what_train_takes(fedlib, tmp_path):
    code, out, _ = fedlib(f"search digits {QUICK} --rounds 9 --budget 3 --plot trials.png")
    assert code == 0
    assert (tmp_path / "trials.png").exists()
    assert fedlib(f"train digits {QUICK} {out.partition('same options and ')[2]}")[0] == 0


def test_a_redirected_log_gets_no_bars(fedlib, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    assert fedlib(f"train digits {QUICK}")[2] == ""
