import functools
import hashlib
import http.server
import io
import threading
import types

import huggingface_hub
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torchvision
from PIL import Image

import fedlib as fl
from fedlib.data import builtin, cache, readers
from fedlib.store.files import cache_folder, data_folder

X = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
Y = np.arange(200) % 20


def test_subsets_follow_their_seed_and_keep_the_classes_shares():
    first, again, other = (fl.load("digits", classes=4, size=100, seed=s) for s in (0, 0, 1))
    assert first.digest == again.digest
    assert first.class_names != other.class_names
    assert np.abs(np.bincount(first.y_train) - 25).max() <= 1
    whole = fl.load("digits")
    zero = whole.x_train[whole.y_train == int(first.class_names[0])]
    assert (zero == first.x_train[first.y_train == 0][0]).all((1, 2, 3)).any()
    with pytest.raises(fl.InputError, match="size=9999"):
        fl.load("digits", size=9999)


def test_a_validation_subset_never_sees_the_test_set():
    data = fl.Dataset(np.arange(200.0)[:, None], Y, -np.ones((200, 1)), Y)
    part = fl.load(fl.Subset(data, validation=True))
    assert sorted([*part.x_train[:, 0], *part.x_test[:, 0]]) == list(range(200))


def test_a_federation_reads_nothing_until_it_is_needed():
    federation = fl.Federation("nowhere", fl.partition.IID())
    with pytest.raises(fl.InputError, match="nowhere"):
        federation.label_counts.sum()


def test_files_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    reads, read, path = [], readers.read, tmp_path / "mine.npz"
    monkeypatch.setattr(cache, "CACHE_FROM_BYTES", 0)
    monkeypatch.setattr(readers, "read", lambda *a: reads.append(a) or read(*a))

    def load():
        with pytest.warns(UserWarning, match="40 of 200"):
            data = fl.load(path)
        return data.x_train.tobytes(), data.digest, data.class_names, data.clients.tolist()

    np.savez(path, x=X, y=Y + 1, client=Y.astype(str))
    assert load() == load()
    assert len(reads) == 1
    [cached] = cache_folder().iterdir()
    cached.write_bytes(cached.read_bytes()[:999])
    first = load()
    np.savez(path, x=X[::-1], y=Y + 1, client=Y.astype(str))
    assert load() != first
    assert len(reads) == 3


def test_cifar_is_downloaded_once(monkeypatch):
    fetched = types.SimpleNamespace(data=X, targets=list(Y), classes=[f"c{c}" for c in range(20)])
    monkeypatch.setattr(torchvision.datasets, "CIFAR100", lambda *_, **__: fetched)
    assert fl.load("cifar100").class_names[11] == "c11"
    monkeypatch.delattr(torchvision.datasets, "CIFAR100")
    names = [
        fl.Federation("cifar100s", fl.partition.IID(), seed=s).dataset.class_names for s in (0, 1)
    ]
    assert len(names[0]) == 10
    assert names[0] != names[1]


def test_mini_imagenet_comes_from_the_hub_at_84_pixels(tmp_path, monkeypatch):
    (tmp_path / "hub/data").mkdir(parents=True)
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        cells = []
        for side in (30, 100):
            Image.fromarray(X[0]).resize((side, 50)).save(file := io.BytesIO(), "jpeg")
            cells.append({"bytes": file.getvalue(), "path": None})
        pq.write_table(
            pa.table({"image": cells, "label": [0, 1]}), tmp_path / f"hub/data/{name}.parquet"
        )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "hub")
    data = fl.load("mini-imagenet")
    assert (data.x_train.shape, len(data.y_test)) == ((4, 84, 84, 3), 2)


def test_a_failed_download_says_where_to_put_the_files(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", offline)
    with pytest.raises(fl.InputError, match="train.parquet") as error:
        fl.load("cifar10")
    assert str(data_folder() / "cifar10") in str(error.value)


def test_a_small_subset_has_a_small_test_set_unless_all_is_asked_for():
    y = np.arange(3000) % 2
    data = fl.Dataset(np.arange(3000.0)[:, None], y, np.arange(3000.0)[:, None], y)
    sizes = [len(fl.load(data, size=100, test_size=size).y_test) for size in (None, 50, "all")]
    assert sizes == [1000, 50, 3000]
    subsets = [fl.Subset("cifar10", size=500, test_size=size) for size in (None, 1000, "all")]
    keys = [fl.Federation(subset, fl.partition.IID()).specification() for subset in subsets]
    assert keys[0] == keys[1] != keys[2]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands in for the heart data's source."""
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(builtin, "HEART_SOURCE", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield tmp_path / "served"
        server.shutdown()


def test_the_hospitals_are_downloaded_aloud_and_checked_by_digest(served, monkeypatch):
    rng = np.random.default_rng(0)
    made_up = "".join(
        ",".join(map(str, [*rng.integers(1, 4, 12), "?", row % 2])) + "\n" for row in range(20)
    )
    for name, _ in builtin.HOSPITALS.values():
        (served / name).write_bytes(made_up.encode())
    with pytest.warns(UserWarning, match="40 kB"), pytest.raises(fl.InputError, match="MD5"):
        fl.load("heart")
    assert not list(data_folder().rglob("*.data"))
    digest = hashlib.md5(made_up.encode()).hexdigest()
    monkeypatch.setattr(
        builtin, "HOSPITALS", {k: (f, digest) for k, (f, _) in builtin.HOSPITALS.items()}
    )
    with pytest.warns(UserWarning, match="downloading"):
        counts = fl.Federation("heart").label_counts
    assert (set(counts.index), list(counts.columns)) == (
        set(builtin.HOSPITALS),
        ["healthy", "disease"],
    )
    assert fl.load("heart", seed=1).digest != fl.load("heart").digest
    (data_folder() / "heart" / name).write_text("edited")
    with pytest.raises(fl.InputError, match=f"{name} is not the published file"):
        fl.load("heart")


@pytest.mark.filterwarnings("ignore:no test set")
def test_a_subset_reads_as_load_does(tmp_path):
    path = tmp_path / "rows.csv"
    columns = {"kind": Y % 2, "site": Y % 5, "ward": Y % 3, "leak": Y, "dose": X[:, 0, 0, 0]}
    pd.DataFrame(columns).to_csv(path, index=False)
    options = {"label_column": "kind", "client_column": "site", "categories": ["ward"]}
    data = fl.load(path, ignore="leak", size=100, **options)
    assert (data.x_train.shape, len(set(data.clients))) == ((100, 4), 5)
    lazy = fl.Subset(path, ignore="leak", size=100, **options)
    assert fl.Federation(lazy).dataset.digest == data.digest
    assert fl.load(fl.Subset(path, size=100, **options), ignore="leak").digest == data.digest


def test_built_in_data_with_other_labels_does_not_share_the_records_of_its_name():
    (data_folder() / "cifar100").mkdir(parents=True)
    arrays = {"x_train": X, "x_test": X, "y_train": Y, "y_test": Y}
    np.savez(data_folder() / "cifar100/d.npz", coarse_train=Y % 4, coarse_test=Y % 4, **arrays)
    fine, coarse = (
        fl.Federation(fl.Subset("cifar100", label_column=column), fl.partition.IID())
        for column in (None, "coarse")
    )
    assert (fine.dataset.classes, coarse.dataset.classes) == (20, 4)
    assert "label_column" not in fine.specification()["data"]
    assert coarse.specification()["data"] == coarse.dataset.digest
