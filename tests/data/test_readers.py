"""Files as people really save them give the same data as their clean twins."""

import io
import json
import shutil
import struct
import types
import unicodedata
import warnings

import imagecodecs
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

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
        {"save": on_its_side, "name": "{}.tif"},
        {"save": deep, "name": "{}.pgm"},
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


def parquet(path, image="image", label="label", labels=Y, wrap=True, names=NAMES, **more):
    cells = []
    for pixels in GREY:
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        cells.append({"bytes": file.getvalue(), "path": None} if wrap else file.getvalue())
    about = {"huggingface": json.dumps({"info": {"features": {label: {"names": names}}}})}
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


def tree(root, *folders):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for row in range(5):
            Image.fromarray(GREY[row] // 2 + number).save(root / folder / f"{row}.png")
    return root


def cross(outer, inner):
    return [f"{a}/{b}" for a in outer.split() for b in inner.split()]


@pytest.mark.parametrize(
    ("folders", "classes", "clients", "sizes"),
    [
        (cross("training_set test_set", "cat dog"), "cat dog", "", (10, 10)),
        (cross("seg_train seg_test", "cat dog") + ["seg_pred"], "cat dog", "", (10, 10)),
        (cross("pets_train pets_val", "cat dog"), "cat dog", "", (10, 10)),
        (cross("TrainSet Testing", "cat dog"), "cat dog", "", (10, 10)),
        (cross("zip/train zip/test", "cat dog"), "cat dog", "", (10, 10)),
        (cross("train test", "bus train"), "bus train", "", (10, 10)),
        (["bus", "train"], "bus train", "", (8, 2)),
        (cross("north south", "bus train"), "bus train", "north south", (16, 4)),
        (cross("cat dog", "train test"), "cat dog", "", (10, 10)),
        (cross("train val", "cat dog") + ["test"], "cat dog", "", (10, 10)),
        (cross("train/cat train/dog val test", "images"), "cat dog", "", (8, 2)),
        (cross("a/train a/test b/train b/test", "cat dog"), "cat dog", "a b", (20, 20)),
    ],
)
def test_layouts(folders, classes, clients, sizes, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        data = fl.load(tree(tmp_path, *folders))
    assert data.class_names == tuple(classes.split())
    assert sorted({*(data.clients if clients else data.clients or ())}) == clients.split()
    assert (len(data.y_train), len(data.y_test)) == sizes


@pytest.mark.parametrize(
    ("folders", "layout", "classes"),
    [
        (["cat/tom", "cat/kit", "dog/rex"], "classes", "cat dog"),
        (["cat/tom", "cat/kit", "dog/rex"], "clients", "kit rex tom"),
        (["exam", "test", "quiz"], "classes", "exam quiz test"),
        (cross("north external_test", "cat dog"), "clients", "cat dog"),
    ],
)
def test_a_tree_with_two_readings_is_refused_undecoded_until_one_is_chosen(
    folders, layout, classes, tmp_path, monkeypatch
):
    tree(tmp_path, *folders)
    with (
        monkeypatch.context() as patch,
        pytest.raises(fl.InputError, match=f"could be.*layout='{layout}'"),
    ):
        patch.delattr(Image, "open")
        fl.load(tmp_path)
    assert fl.load(tmp_path, layout=layout).class_names == tuple(classes.split())


def test_a_validation_split_is_for_choosing_and_the_test_split_for_testing(tmp_path):
    data = fl.load(tree(tmp_path, *cross("train val test", "cat dog")))
    chosen_on = fl.Federation(data, fl.partition.IID(), 2, validation=True).dataset
    assert [(x[0] - GREY[0, ..., None] // 2).max() for x in (chosen_on.x_test, data.x_test)] == [
        2,
        4,
    ]
    assert len(chosen_on.y_train) == 10


@pytest.mark.parametrize("kind", ["float.tif", "integer.tif", "grey.png", "colour.png"])
def test_deep_images_keep_their_levels_on_one_scale(kind, tmp_path):
    levels = (
        np.random.default_rng(0).integers(4096, size=(12, 6, 8, 3))
        // np.arange(1, 13)[:, None, None, None]
    )
    for row, pixels in enumerate(levels):
        (
            path := tmp_path / ("train", "test")[row > 9] / "ab"[row // 5 % 2] / f"{row}-{kind}"
        ).parent.mkdir(parents=True, exist_ok=True)
        if kind == "colour.png":
            path.write_bytes(imagecodecs.png_encode(pixels.astype(np.uint16)))
        else:
            Image.fromarray(pixels[..., 0].astype({"f": "f4", "i": "i4", "g": "u2"}[kind[0]])).save(
                path
            )
    data = fl.load(tmp_path)
    expected = levels[:10].transpose(0, 3, 1, 2)[:, : data.shape[0]]
    np.testing.assert_allclose(
        data.x_train * (65535 if kind.endswith("png") else 1), expected, atol=1e-2
    )
    run = fl.train(
        fl.Federation(data, fl.partition.IID(), 2), recipe=fl.Recipe(rounds=1, augment=True)
    )
    np.testing.assert_allclose(
        run.predict_proba(path), run.predict_proba(data.x_test[-1:]), atol=1e-6
    )


LEVELS = np.random.default_rng(0).integers(65536, size=(6, 8, 4), dtype=np.uint16)
RGB, ALPHA = LEVELS[..., :3] / 65535, LEVELS[..., 3:] / 65535
ON_WHITE = RGB * ALPHA + 1 - ALPHA
PREMULTIPLIED = (np.dstack([RGB * ALPHA, ALPHA]) * 65535).round().astype(np.uint16)


def tiff(levels, photometric="rgb", **options):
    levels = np.ascontiguousarray(levels)
    return imagecodecs.tiff_encode(levels, photometric=photometric, **options)


def planar(levels, **options):
    return tiff(levels.transpose(2, 0, 1), planarconfig="separate", **options)


def tiff_on_its_side(levels):
    """The encoder writes no orientation, so that tag takes the place of one with its default."""
    contiguous, turned = (struct.pack("<HHIH", tag, 3, 1, n) for tag, n in [(284, 1), (274, 6)])
    return tiff(np.rot90(levels), byteorder="<").replace(contiguous, turned)


def png(levels):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(levels)))


def load_copies(content, suffix, root):
    for folder in cross("train test", "a b"):
        (root / folder).mkdir(parents=True)
        (root / folder / f"0.{suffix}").write_bytes(content)
    return fl.load(root)


DEEP_COLOUR = {
    "plain.tif": (tiff(LEVELS[..., :3]), RGB),
    "big-endian.tif": (tiff(LEVELS[..., :3], byteorder=">"), RGB),
    "planar.tif": (planar(LEVELS[..., :3]), RGB),
    "planar-compressed.tif": (planar(LEVELS[..., :3], compression="deflate"), RGB),
    "planar-alpha.tif": (planar(LEVELS, extrasample="unassalpha"), ON_WHITE),
    "premultiplied.tif": (tiff(PREMULTIPLIED, extrasample="assocalpha"), ON_WHITE),
    "spare-channel.tif": (tiff(LEVELS, extrasample="unspecified"), RGB),
    "on-its-side.tif": (tiff_on_its_side(LEVELS[..., :3]), RGB),
    "alpha.png": (png(LEVELS), ON_WHITE),
    "grey-alpha.png": (png(LEVELS[..., [0, 3]]), ON_WHITE[..., :1]),
}


@pytest.mark.parametrize("name", DEEP_COLOUR)
def test_16_bit_channels_are_read_however_they_are_stored(name, tmp_path):
    content, expected = DEEP_COLOUR[name]
    data = load_copies(content, name, tmp_path)
    np.testing.assert_allclose(data.x_train[0], expected.transpose(2, 0, 1), atol=2e-5)
    opened = Image.open(io.BytesIO(content))
    np.testing.assert_array_equal(data.preparation(opened)[0], data.x_train[0])


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (tiff(LEVELS, "separated"), "tif"),
        (planar(LEVELS[..., :3])[:-40], "tif"),
        (png(LEVELS)[:-90], "png"),
    ],
    ids=["CMYK", "cut TIFF", "cut PNG"],
)
def test_16_bit_images_that_cannot_be_read_are_named(content, suffix, tmp_path):
    with pytest.raises(fl.InputError, match=f"0.{suffix} is not a readable image"):
        load_copies(content, suffix, tmp_path)


def test_a_bitmap_with_16_bits_to_a_pixel_has_8_bit_channels(tmp_path):
    masks = [0xF800, 0x07E0, 0x001F]
    header = struct.pack("<2sI4xIIiiHHII16x3I", b"BM", 74, 66, 40, 4, 1, 1, 16, 3, 8, *masks)
    data = load_copies(header + struct.pack("<4H", *masks, 0xFFFF), "bmp", tmp_path)
    assert data.x_train.dtype == np.uint8
    assert data.x_train[0, 0].tolist() == [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]]


def test_a_stack_of_images_is_not_cut_to_its_first(tmp_path):
    pages = [Image.fromarray(pixels) for pixels in GREY[:3]]
    pages[0].save(write(tmp_path) / "train/ant/scan.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(fl.InputError, match="scan.tif is a stack"):
        fl.load(tmp_path)


def test_parquet_labels_are_matched_by_name_and_hidden_ones_are_no_class(tmp_path):
    parquet(tmp_path / "train.parquet", label="character")
    parquet(tmp_path / "test.parquet", label="character", labels=0 * Y - 1)
    parquet(tmp_path / "validation.parquet", label="character", labels=2 - Y, names=NAMES[::-1])
    with pytest.warns(UserWarning, match="24 test samples have no label"):
        data = fl.load(tmp_path, label_column="character")
    assert (data.digest, list(data.class_names)) == (CLEAN.digest, NAMES)


def test_parquet_folders_and_columns_that_name_clients_and_splits(tmp_path):
    parquet(tmp_path / "all.parquet", client=["a", "b"] * 12, split=["train"] * 20 + ["test"] * 4)
    pq.write_to_dataset(pq.read_table(tmp_path / "all.parquet"), tmp_path / "hive", ["client"])
    for source in ("all.parquet", "hive"):
        data = fl.load(tmp_path / source)
        assert (sorted(data.clients), len(data.y_test)) == (["a"] * 10 + ["b"] * 10, 4)


def test_several_data_sets_in_one_folder_are_not_merged(tmp_path):
    for name in ("animals", "plants"):
        parquet(tmp_path / name / "train-00000-of-00001.parquet")
    with pytest.raises(fl.InputError, match="animals, plants.*layout='clients'"):
        fl.load(tmp_path)
    assert set(fl.load(tmp_path, layout="clients").clients) == {"animals", "plants"}


def test_images_named_by_a_parquet_file_are_read_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr("fedlib.data.cache.CACHE_FROM_BYTES", 0)
    pq.write_table(
        pa.table({"image": [f"{i}.png" for i in range(24)], "label": Y}), tmp_path / "d.parquet"
    )
    for level in (0, 128):
        for row in range(24):
            Image.new("RGB", (4, 4), (level, row, 9)).save(tmp_path / f"{row}.png")
        assert fl.load(tmp_path / "d.parquet").x_train[..., 0].max() == level


def test_npz_samples_pair_with_their_own_labels_and_text_keeps_its_name(tmp_path):
    x, y = np.arange(8.0)[:, None], ["normal"] * 4 + ["cancer"] * 4
    np.savez(
        tmp_path / "d.npz",
        x_train=x,
        y_train=y,
        x_val=x + 1,
        y_val=y,
        x_test=x + 50,
        class_names=y[3:5],
    )
    data = fl.load(tmp_path / "d.npz")
    assert data.x_test.max() == 8
    assert [data.class_names[label] for label in data.y_train] == y


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x_test": GREY / 255}, "x_train holds uint8.*x_test float32"),
        ({"x_test": GREY[:, :5]}, r"x_test uint8 of shape \(5, 8, 1\)"),
        ({"y_train": Y[1:], "y_test": [*Y, 0]}, "x_train has 24 rows, but y_train has 23"),
        ({"client": Y[1:]}, "x_train has 24 rows, but clients has 23"),
    ],
)
def test_npz_splits_that_do_not_match_are_not_joined(changed, message, tmp_path):
    arrays = {"x_train": GREY, "y_train": Y, "x_test": GREY, "y_test": Y}
    np.savez(tmp_path / "d.npz", **arrays | changed)
    with pytest.raises(fl.InputError, match=message):
        fl.load(tmp_path / "d.npz")


def test_torch_data_sets_are_matched_by_class_name_through_wrappers(tmp_path):
    train = ImageFolder(tree(tmp_path / "a", "ant", "bee", "cat"))
    test = ImageFolder(tree(tmp_path / "b", "bee", "cat"))
    data = fl.load(
        torch.utils.data.ConcatDataset([test, train]), torch.utils.data.Subset(test, [0, 9])
    )
    assert [data.class_names[label] for label in data.y_test] == ["bee", "cat"]
    assert [data.class_names[label] for label in data.y_train[[0, 10]]] == ["bee", "ant"]
