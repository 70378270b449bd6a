"""Files as people really save them give the same data as their clean twins."""

import io
import json
import shutil
import types
import unicodedata

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fedlib as fl

pytestmark = pytest.mark.filterwarnings("ignore:no test set")
NAMES = ["ant", "bee", "crème brûlée"]
GREY = np.random.default_rng(0).integers(256, size=(24, 6, 8), dtype=np.uint8)
Y = np.arange(24) // 8
CLEAN = fl.Dataset(GREY, Y, GREY, Y)


def write(root, splits=("train", "test"), name="{}.png", save=Image.Image.save, names=NAMES):
    for split in splits:
        for row, (pixels, label) in enumerate(zip(GREY, Y, strict=True)):
            path = root / split / names[label] / name.format(f"{row:02}")
            path.parent.mkdir(parents=True, exist_ok=True)
            save(Image.fromarray(pixels), path)
    return root


def on_its_side(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif)


def deep(image, path):
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path)


@pytest.mark.parametrize(
    "habit",
    [
        {},
        {"name": "{}.PNG"},
        {"name": "my phöto {}.Tiff"},
        {"name": "batch 1/{}.bmp", "splits": ["train"]},
        {"splits": ["Train", "val"]},
        {"names": [unicodedata.normalize("NFD", name) for name in NAMES]},
        {"save": lambda image, path: image.convert("RGB").save(path)},
        {"save": lambda image, path: image.convert("RGBA").save(path)},
        {"save": lambda image, path: image.convert("LA").save(path)},
        {"save": lambda image, path: image.convert("P").save(path)},
        {"save": deep},
        {"save": on_its_side},
    ],
)
def test_image_folders(habit, tmp_path):
    write(tmp_path, **habit)
    if habit.get("splits") == ["train"]:
        write(tmp_path, ["test"])
    data = fl.load(tmp_path)
    assert (data.digest, list(data.class_names)) == (CLEAN.digest, NAMES)


def test_litter_is_passed_over(tmp_path):
    write(tmp_path)
    for folder in [tmp_path, tmp_path / "train", tmp_path / "train/ant"]:
        for name in (".DS_Store", "Thumbs.db", "._00.png", "notes.txt"):
            (folder / name).write_bytes(b"litter")
        shutil.copytree(tmp_path / "test/bee", folder / ".ipynb_checkpoints")
    shutil.copytree(tmp_path / "test", tmp_path / "__MACOSX")
    assert fl.load(tmp_path).digest == CLEAN.digest


def test_mixed_sizes_take_the_commonest(tmp_path):
    write(tmp_path)
    Image.new("RGB", (40, 17), (9, 99, 199)).save(tmp_path / "train/ant/00.png")
    data = fl.load(tmp_path)
    assert data.shape == (3, 6, 8)
    assert (data.x_train[0] == (9, 99, 199)).all()
    assert (data.x_train[1:] == GREY[1:, ..., None]).all()
    assert fl.load(tmp_path, image_size=5).shape == (3, 5, 5)


def test_photographs_are_scaled_down_aloud(tmp_path):
    write(tmp_path, save=lambda image, path: image.resize((400, 300), Image.NEAREST).save(path))
    with pytest.warns(UserWarning, match="400×300 are read at 256×192"):
        assert fl.load(tmp_path).shape == (1, 192, 256)


@pytest.mark.parametrize("layout", ["{client}", "{client}/train", "train/{client}"])
@pytest.mark.parametrize("test", ["test", None])
def test_a_folder_per_client(layout, test, tmp_path):
    folders = [layout.format(client=client) for client in ("Lima", "São Paulo")]
    write(tmp_path, [*folders, test] if test else folders)
    shutil.rmtree(tmp_path / folders[0] / "ant")
    if layout.startswith("train") and not test:
        with pytest.raises(fl.InputError, match="cannot tell the class"):
            fl.load(tmp_path)
        return
    counts = fl.Federation(tmp_path).label_counts
    assert (list(counts.index), list(counts.columns)) == (["Lima", "São Paulo"], NAMES)
    assert (counts > 0).to_numpy().tolist() == [[0, 1, 1], [1, 1, 1]]
    assert counts.to_numpy().sum() == (40 if test else 32)


def parquet(path, image="image", label="label", labels=Y, wrap=True, **more):
    cells = []
    for pixels in GREY:
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        cells.append({"bytes": file.getvalue(), "path": None} if wrap else file.getvalue())
    about = {"huggingface": json.dumps({"info": {"features": {label: {"names": NAMES}}}})}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({image: cells, label: labels, **more}, metadata=about), path)


@pytest.mark.parametrize(
    ("files", "habit"),
    [
        (("train.parquet", "test.parquet"), {}),
        (("train.parquet", "val.PARQUET"), {"image": "img", "wrap": False}),
        (
            ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
            {"labels": Y + 1},
        ),
        (("train/0.parquet", "test/0.parquet"), {"label": "fine_label", "coarse_label": 0 * Y}),
        (("train.parquet", "test.parquet"), {"labels": [NAMES[label] for label in Y]}),
    ],
)
def test_parquet(files, habit, tmp_path):
    for name in files:
        parquet(tmp_path / name, **habit)
    data = fl.load(tmp_path)
    assert (data.digest, list(data.class_names)) == (CLEAN.digest, NAMES)


def test_client_columns(tmp_path):
    owners = ["a", "b"] * 12
    parquet(tmp_path / "one.parquet", client=owners, site=Y)
    np.savez(tmp_path / "one.npz", x=GREY, y=Y, client=owners)
    from_table, from_archive = (fl.Federation(tmp_path / n) for n in ("one.parquet", "one.npz"))
    assert list(from_table.label_counts.index) == ["a", "b"]
    assert from_table.dataset.digest == from_archive.dataset.digest
    assert len(fl.Federation(fl.load(tmp_path / "one.parquet", client_column="site")).indices) == 3
    with pytest.raises(fl.InputError, match="'sight'.*site"):
        fl.load(tmp_path / "one.parquet", client_column="sight")


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
    ],
)
def test_npz(keys, tmp_path):
    arrays = [GREY, Y[:, None] + 1, GREY, Y[:, None] + 1]
    np.savez_compressed(tmp_path / "data.npz", **dict(zip(keys.split(), arrays, strict=True)))
    assert fl.load(tmp_path / "data.npz").digest == CLEAN.digest


def test_broken_files_are_named(tmp_path):
    def refused(path, named):
        with pytest.raises(fl.InputError, match=named):
            fl.load(path)

    cut = write(tmp_path / "cut") / "train/bee/09.png"
    cut.write_bytes(cut.read_bytes()[:70])
    refused(tmp_path / "cut", "09.png is not a readable image")
    (write(tmp_path / "clients", ["a", "b"]) / "c/ant").mkdir(parents=True)
    refused(tmp_path / "clients", "client .*c has no images")
    Image.new("L", (8, 6)).save(write(tmp_path / "stray", ["a", "b"]) / "a/logo.png")
    refused(tmp_path / "stray", "logo.png")
    refused(write(tmp_path / "only", ["test"]), "nothing to train on")
    for name in ("bad.npz", "bad.parquet", "bad.csv"):
        (tmp_path / name).write_bytes(b"half a download")
        refused(tmp_path / name, name)
    np.savez(tmp_path / "pickled.npz", x=GREY, y=np.array([{}] * 24))
    refused(tmp_path / "pickled.npz", "pickled.npz")
    parquet(tmp_path / "odd.parquet", label="kind")
    refused(tmp_path / "odd.parquet", "no 'label'.*kind")
    refused("cifar-10", "did you mean 'cifar10'")


def test_images_too_large_for_memory_are_refused_before_decoding(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2**30))
    with pytest.raises(fl.InputError, match="48 images of 4096×4096 needs 2.25 GiB"):
        fl.load(tmp_path, image_size=4096)
