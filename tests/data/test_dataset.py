import pickle
import types

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import fedlib as fl
from fedlib import memory

X = np.random.default_rng(0).integers(256, size=(60, 6, 7, 3), dtype=np.uint8)
Y = np.arange(60) % 12


@pytest.mark.parametrize(
    "labels",
    [Y + 1, Y[:, None], Y.astype(float), Y.astype(str), Y.astype("S"), torch.tensor(Y), list(Y)]
    + [np.array([f"class {chr(97 + label)}" for label in Y], object)],
    ids=["from 1", "N×1", "floats", "numerals", "bytes", "tensor", "list", "names"],
)
def test_labels_in_any_spelling_give_the_clean_data(labels):
    assert fl.Dataset(X, labels, X, labels).digest == fl.Dataset(X, Y, X, Y).digest


def test_image_layouts_give_the_clean_data():
    first = torch.tensor(X).permute(0, 3, 1, 2)
    assert fl.Dataset(first, Y, first, Y).digest == fl.Dataset(X, Y, X, Y).digest
    assert fl.Dataset(X[..., 0], Y, X[..., 0], Y).shape == (1, 6, 7)


def test_later_changes_to_the_arrays_cannot_reach_it():
    x = X.copy()
    data = fl.Dataset(x, Y, x, Y)
    x[:] = 0
    for twin in (data, pickle.loads(pickle.dumps(data))):
        assert (twin.x_train == X).all()
        with pytest.raises(ValueError, match="read-only"):
            twin.x_train[0] = 0


def test_a_test_set_is_held_out_aloud_and_ids_follow():
    x, owners = np.arange(60.0)[:, None], np.arange(60) // 20
    with pytest.warns(UserWarning, match="12 of 60 samples are held out"):
        data = fl.Dataset(x, Y)
    assert sorted(data.y_test) == list(range(12))
    assert sorted([*data.x_train[:, 0], *data.x_test[:, 0]]) == list(range(60))
    for client, rows in enumerate(fl.Federation(data, fl.partition.ById(owners)).indices):
        assert (data.x_train[rows] // 20 == client).all()


def test_holding_out_empties_no_client():
    with pytest.warns(UserWarning, match="held out"):
        data = fl.Dataset(X, Y % 2, clients=np.maximum(np.arange(60), 30))
    assert len(fl.Federation(data).indices) == 30


def test_torch_datasets():
    floats = torch.utils.data.TensorDataset(torch.rand(60, 3, 4, 4), torch.tensor(Y))
    assert fl.load(floats, floats).shape == (3, 4, 4)

    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, row):
            return Image.fromarray(X[row]), int(Y[row])

    assert fl.load(Pictures(), Pictures()).digest == fl.Dataset(X, Y, X, Y).digest
    with pytest.warns(UserWarning, match="held out"):
        assert fl.Federation(floats, fl.partition.IID(), 4).sizes.tolist() == [12] * 4


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((X, Y[1:]), "x_train has 60 rows, but y_train has 59"),
        ((X, Y, X[1:], Y), "x_test has 59"),
        ((np.where(Y == 7, np.nan, 1)[:, None], Y), "x_train has a NaN.* row 7"),
        ((X, np.where(Y == 7, np.nan, Y)), "y_train.* row 7"),
        ((X, Y / 7), "fractions"),
        ((X, np.eye(12)[Y]), "one value a sample"),
        ((np.zeros((60, 9, 9, 9), np.uint8), Y), "volumes"),
        ((X, np.where(Y < 6, -1, 1)), "−1 means unlabelled"),
        ((X, Y, X[:, :5], Y), "shape"),
        ((X, Y, X, Y + 1), "class '12'"),
        ((X, Y, X), "y_test"),
        ((X, 0 * Y), "one class"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_named(arguments, named):
    with pytest.raises(fl.InputError, match=named):
        fl.Dataset(*arguments)


def test_arrays_too_large_for_memory_are_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2**30))
    with pytest.raises(fl.InputError, match="needs 2.00 GiB"):
        fl.Dataset(np.broadcast_to(np.uint8(0), (2**11, 2**10, 2**10)), np.arange(2**11) % 2)


@pytest.mark.filterwarnings("ignore:no test set")
def test_copies_stay_on_one_side_and_every_client_gives_its_share():
    rng = np.random.default_rng(0)
    x, y, owners = (
        rng.normal(size=(100, 9)),
        rng.integers(3, size=100),
        np.repeat([0, 1, 2], [70, 20, 10]),
    )
    data = fl.Dataset(np.tile(x, (3, 1)), np.tile(y, 3), clients=np.tile(owners, 3))
    assert not set(data.x_train[:, 0]) & set(data.x_test[:, 0])
    assert np.bincount(data.test_clients).tolist() == [42, 12, 6]
    chosen_on = fl.Federation(data, validation=True).dataset
    assert not set(chosen_on.x_train[:, 0]) & set(chosen_on.x_test[:, 0])


@pytest.mark.filterwarnings("ignore:no test set")
def test_rows_that_repeat_by_chance_are_not_taken_for_copies():
    x = np.random.default_rng(0).integers(2, size=(400, 3))
    assert len(np.unique(fl.Dataset(x, x[:, 0]).x_test, axis=0)) == 8


def test_a_containers_limit_counts_as_the_free_memory(tmp_path, monkeypatch):
    if not memory.MEMBERSHIP.exists():
        pytest.skip("needs Linux")
    (job := tmp_path / "job").mkdir()
    files = {"max": 2**30, "current": 2**29, "stat": f"anon 5\ninactive_file {2**28}"}
    for name, content in files.items():
        (job / f"memory.{name}").write_text(str(content))
    (tmp_path / "membership").write_text("0::/job/step")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    assert memory.available() == 3 * 2**28
