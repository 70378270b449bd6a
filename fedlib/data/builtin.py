"""The data sets that go by name: what is known of them unread, and how they are fetched."""

import functools
import tempfile
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pooch

from fedlib.data import cache, holdout
from fedlib.data.dataset import Dataset
from fedlib.data.images import parquet
from fedlib.data.names import Reading, files_under, visible
from fedlib.data.rows import as_dataset
from fedlib.data.tables.inference import infer
from fedlib.data.tables.schema import Column, Schema
from fedlib.data.tables.sheets import Sheet
from fedlib.errors import InputError
from fedlib.store.files import atomic_write, data_folder

MINI_IMAGENET_SIDE = 84
HEART_SOURCE = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease"
HOSPITALS = {  # each one's file, and that file's MD5
    "Cleveland": ("processed.cleveland.data", "2d91a8ff69cfd9616aa47b59d6f843db"),
    "Budapest": ("processed.hungarian.data", "22e96bee155b5973568101c93b3705f6"),
    "Switzerland": ("processed.switzerland.data", "9a87f7577310b3917730d06ba9349e20"),
    "Long Beach": ("processed.va.data", "4249d03ca7711e84f4444768c9426170"),
}
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


@functools.cache
def _digits() -> Dataset:
    # scikit-learn's own file: importing the package would take longer than a run on it.
    package = Path(getattr(find_spec("sklearn"), "origin", "")).parent
    rows = np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")
    x = (rows[:, :-1].reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8)
    y = rows[:, -1].astype(int)
    held = holdout.hold_out(y)
    return Dataset(x[~held], y[~held], x[held], y[held])


def heart_rows(folder: Path) -> pd.DataFrame:
    """The four hospitals' 920 patients as published, with a `hospital` column."""
    tables = []
    for hospital, (name, md5) in HOSPITALS.items():
        file = folder / name
        if not file.exists():
            raise InputError(f"{folder} lacks {name}; add it, or empty the folder to download all")
        if pooch.file_hash(str(file), "md5") != md5:
            raise InputError(f"{file} is not the published file: its digest differs")
        rows = pd.read_csv(file, names=HEART_COLUMNS.split(), na_values="?", dtype=float)
        tables.append(rows.assign(hospital=hospital))
    return pd.concat(tables, ignore_index=True)


def _heart(folder: Path, reading: Reading, seed: int) -> Dataset:
    """The seed draws the fifth of each hospital's patients that is tested on."""
    rows = heart_rows(folder)
    y = (rows.pop("num") > 0).to_numpy(int)
    hospitals = rows.pop("hospital").to_numpy(str)
    rows[["chol", "trestbps"]] = rows[["chol", "trestbps"]].replace(0, np.nan)  # not measured
    rows = rows.astype(dict.fromkeys(["cp", "restecg", "slope", "thal"], "category"))
    schema = Schema((*infer([Sheet("heart", rows)]).columns, Column("hospital", "client")))
    held = holdout.hold_out(y, hospitals, holdout.copies(rows), seed)
    data = Dataset(
        rows[~held],
        y[~held],
        rows[held],
        y[held],
        class_names=("healthy", "disease"),
        clients=hospitals[~held],
        test_clients=hospitals[held],
        schema=schema,
    )
    data.fills_are_pinned = True
    return data


def _fetch_heart(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as draft:  # a folder with files in it counts as complete
        for name, md5 in HOSPITALS.values():
            pooch.retrieve(f"{HEART_SOURCE}/{name}", f"md5:{md5}", name, draft)
        for fetched in Path(draft).iterdir():
            with atomic_write(folder / fetched.name) as file:
                file.write(fetched.read_bytes())


def _fetch_cifar(folder: Path) -> None:
    from torchvision import datasets

    with tempfile.TemporaryDirectory() as raw:
        source = getattr(datasets, folder.name.upper())
        train = source(raw, train=True, download=True)
        test = source(raw, train=False, download=True)
    data = Dataset(train.data, train.targets, test.data, test.targets, class_names=train.classes)
    _save(data, folder)


def _fetch_mini_imagenet(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["data/train-*", "data/validation-*"]
    hub = Path(snapshot_download("timm/mini-imagenet", repo_type="dataset", allow_patterns=wanted))
    files = [file for file in files_under(hub) if file.suffix == ".parquet"]
    _save(as_dataset(hub, parquet.read(hub, files, Reading(), MINI_IMAGENET_SIDE)), folder)


def _save(data: Dataset, folder: Path) -> None:
    arrays = {key: getattr(data, key) for key in ("x_train", "y_train", "x_test", "y_test")}
    with atomic_write(folder / f"{folder.name}.npz") as file:
        np.savez(file, class_names=data.class_names, **arrays)


def _cifar(folder: Path, reading: Reading, seed: int) -> Dataset:
    return as_dataset(folder, cache.read(folder, reading))


def _mini_imagenet(folder: Path, reading: Reading, seed: int) -> Dataset:
    return as_dataset(folder, cache.read(folder, reading, MINI_IMAGENET_SIDE))


class BuiltIn(NamedTuple):
    classes: int
    train: int
    test: int
    read: Callable[[Path, Reading, int], Dataset]  # from its folder, with a seed
    download: str = ""  # its size
    fetch: Callable[[Path], None] | None = None  # fills its folder
    files: str = "train.parquet and test.parquet"  # what a user may put there instead
    is_images: bool = True
    clients: int | None = None  # if it names its own
    seeded: bool = False
    part_of: str | None = None  # the data set that its classes are drawn from


BUILT_IN = {
    "digits": BuiltIn(10, 1438, 359, lambda folder, reading, seed: _digits()),
    "cifar10": BuiltIn(10, 50_000, 10_000, _cifar, "170 MB", _fetch_cifar),
    "cifar100": BuiltIn(100, 50_000, 10_000, _cifar, "170 MB", _fetch_cifar),
    "cifar100s": BuiltIn(10, 5000, 1000, _cifar, "170 MB", seeded=True, part_of="cifar100"),
    "mini-imagenet": BuiltIn(100, 50_000, 10_000, _mini_imagenet, "6.8 GB", _fetch_mini_imagenet),
    "heart": BuiltIn(
        2,
        736,
        184,
        _heart,
        "40 kB",
        _fetch_heart,
        "four processed.*.data files",
        is_images=False,
        clients=len(HOSPITALS),
        seeded=True,
    ),
}


def is_at_hand(name: str) -> bool:
    name = BUILT_IN[name].part_of or name
    folder = data_folder() / name
    return BUILT_IN[name].fetch is None or (folder.is_dir() and bool(visible(folder)))


def read(name: str, reading: Reading, seed: int) -> Dataset:
    """From its folder, which a download fills if it is empty."""
    data = BUILT_IN[name]
    folder = data_folder() / name
    if data.fetch and not is_at_hand(name):
        warnings.warn(f"downloading {name}, {data.download}, for {folder}", stacklevel=2)
        try:
            data.fetch(folder)
        except InputError:
            raise
        except Exception as error:  # each downloader has its own family of errors
            raise InputError(
                f"could not download {name} ({type(error).__name__}: {error}); put its "
                f"{data.files} in {folder}, or point FEDLIB_DATA at the folder that holds {name}/"
            ) from error
    return data.read(folder, reading, seed)
