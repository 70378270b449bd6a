"""A finished run: its metrics, its predictions, and the model that is taken away."""

import errno
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.datasets import load_wine
from torch import nn

import fedlib as fl
from fedlib.metrics import estimate, interval

from support import blobs, patients, small_recipe

pytestmark = pytest.mark.filterwarnings("ignore:no test set")
ROLES = {"label_column": "diagnosis", "client_column": "hospital"}


def paired_interval(labels, found, other, metric):
    return estimate(labels, found, metric).lead_over(estimate(labels, other, metric))


@pytest.mark.parametrize("classes", [2, 3])
def test_metrics_equal_scikit_learns_overall_and_for_each_client(classes):
    federation = blobs((40, 30, 50), classes, (2,))
    run = fl.train(federation, recipe=fl.Recipe(rounds=1, metric="auc"))
    data = federation.dataset
    found = run.predict_proba(data.x_test)
    rows = [run.history.iloc[-1], run.clients.iloc[0], run.clients.iloc[2]]
    for row, own in zip(
        rows, [slice(None), *(federation.test_owners == k for k in (0, 2))], strict=True
    ):
        y, p = data.y_test[own], found[own]
        assert row["accuracy"] == pytest.approx(metrics.accuracy_score(y, p.argmax(1)))
        assert row["balanced_accuracy"] == pytest.approx(
            metrics.balanced_accuracy_score(y, p.argmax(1))
        )
        assert row["auc"] == pytest.approx(
            metrics.roc_auc_score(y, p if classes > 2 else p[:, 1], multi_class="ovr")
        )
    assert run.score == run.history["auc"][0]
    assert (run.confusion == metrics.confusion_matrix(data.y_test, found.argmax(1))).all(axis=None)


def test_always_answering_the_common_class_scores_a_half():
    y = (np.arange(1000) % 25 == 0).astype(int)
    federation = fl.Federation(
        fl.Dataset(np.random.default_rng(0).normal(size=(1000, 4)), y), fl.partition.IID(), 2
    )
    run = fl.train(federation, "fedrs", fl.Recipe("mlp", 6))  # which takes the likeliest class
    assert (run.score, run.history["accuracy"].iloc[-1]) == (0.5, 0.96)
    assert "balanced accuracy 50.0%" in repr(run)
    table = fl.sweep([(federation, "fedrs", fl.Recipe("mlp", 6))])
    assert table.loc[0, ["metric", "score"]].tolist() == ["balanced_accuracy", 0.5]


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc"])
def test_intervals_hold_the_truth_about_as_often_as_they_say(metric):
    rng = np.random.default_rng(0)

    def draw(count):
        y = (rng.random(count) < 0.3).astype(int)
        shared = 2 * y - 1 + rng.normal(size=count)
        return y, *(np.c_[-s, s] for s in (shared, shared + rng.normal(size=count)))

    y, first, second = draw(200_000)
    truths = np.array([interval(y, first, metric)[0], paired_interval(y, first, second, metric)[0]])
    found = np.array(
        [(interval(*d[:2], metric), paired_interval(*d, metric)) for d in map(draw, [60] * 400)]
    )
    held = ((found[..., 1] <= truths) & (truths <= found[..., 2])).mean(0)
    assert ((held > 0.9) & (held < 0.995)).all()


def test_columns_in_their_own_units_are_scaled_and_the_saved_model_carries_that(tmp_path):
    x, y = load_wine(return_X_y=True)
    run = fl.train(
        fl.Federation(fl.Dataset(x, y), fl.partition.IID(), 5), recipe=fl.Recipe(rounds=30)
    )
    assert run.score > 0.9
    fl.save(run, tmp_path)
    assert (fl.load_model(tmp_path).predict(x) == y.astype(str)).mean() > 0.95
    for bad, named in [
        (x[:, 1:], "13 columns.*12"),
        (np.where(x > 1500, np.nan, x), "NaN"),
        (x[:, :, None], "13×1"),
    ]:
        with pytest.raises(fl.InputError, match=named):
            run.predict(bad)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper"])
def test_a_tables_model_answers_the_same_in_a_new_process(algorithm, tmp_path):
    run = fl.train(
        fl.Federation(fl.load(patients(), **ROLES)),
        algorithm,
        fl.Recipe(rounds=np.int64(3)),
        np.int64(1),
    )
    rows = patients(30, seed=1)
    expected = run.predict_proba(rows)
    assert run.predict_proba(rows.iloc[4].to_dict()) == pytest.approx(expected[4:5], abs=1e-6)
    assert run.predict_proba(rows.drop(columns="hospital")[:2], client="east") == pytest.approx(
        expected[:2], abs=1e-6
    )
    assert run.predict(run.federation.dataset.x_test[:2], "east").shape == (2,)
    with pytest.raises(fl.InputError, match="by name"):
        run.predict(np.array(run.federation.dataset.x_test), "east")
    with pytest.raises(fl.InputError, match="lack the column 'age'"):
        run.predict(rows.drop(columns="age"))
    fl.save(run, tmp_path / "run")
    rows.iloc[:, ::-1].assign(extra="x").to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    code = (
        "import fedlib, numpy; numpy.save('p', fedlib.load_model('run').predict_proba('new.csv'))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "p.npy") == pytest.approx(expected, abs=1e-6)


def test_images_and_paths_are_prepared_as_in_training(tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for row in range(6):
            (path := tmp_path / split / "ab"[row // 3] / f"{row}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(rng.integers(256, size=(20 + row, 30, 3), dtype=np.uint8)).save(path)
    data = fl.load(tmp_path, image_size=8)
    run = fl.train(fl.Federation(data, fl.partition.IID(), 2), recipe=fl.Recipe(rounds=1))
    paths = sorted(tmp_path.glob("test/*/*.png"))
    for given in (paths, [Image.open(path) for path in paths], str(tmp_path / "test")):
        assert run.predict_proba(given) == pytest.approx(run.predict_proba(data.x_test))
    assert run.predict(data.x_test[0]) == run.predict(str(paths[0]))
    with pytest.raises(fl.InputError, match="3×8×8.*3×9×9"):
        run.predict(np.zeros((2, 9, 9, 3), np.uint8))


def test_a_saved_run_reloads_as_the_same_function_or_says_what_it_needs(tmp_path):
    def mlp(classes, bend=nn.Tanh):
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(72, 200),
            bend(),
            nn.Linear(200, 200),
            bend(),
            nn.Linear(200, classes),
        )

    run, x = fl.train(blobs(), recipe=small_recipe(model=mlp)), torch.rand(2, 2, 6, 6)
    fl.save(run, tmp_path)
    with pytest.raises(fl.InputError, match="`network`"):
        fl.load_model(tmp_path)
    with pytest.raises(fl.InputError, match="something else"):
        fl.load_model(tmp_path, mlp(3, nn.ReLU))
    torch.testing.assert_close(fl.load_model(tmp_path, mlp(3))(x), run.model(x))


def test_saving_is_all_or_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = fl.train(blobs(), recipe=small_recipe())
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        fl.save(run, tmp_path)
    assert not list(tmp_path.iterdir())
