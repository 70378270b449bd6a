"""The data sets that go by name: what is known of them unread, and how they are fetched."""

import functools
import hashlib
import io
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np
import pandas as pd

from fedlib.data import holdout, readers
from fedlib.data.dataset import Dataset
from fedlib.data.names import Reading
from fedlib.errors import InputError
from fedlib.store.files import atomic_write


class Known(NamedTuple):
    classes: int
    train: int
    test: int
    download: str


KNOWN = {
    "digits": Known(10, 1438, 359, ""),
    "cifar10": Known(10, 50_000, 10_000, "170 MB"),
    "cifar100": Known(100, 50_000, 10_000, "170 MB"),
    "cifar100s": Known(10, 5000, 1000, "170 MB"),
    "mini-imagenet": Known(100, 50_000, 10_000, "6.8 GB"),
    "heart": Known(2, 736, 184, "40 kB"),
}
HEART_SOURCE = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease"
HOSPITALS = {  # each one's file, and that file's MD5
    "Cleveland": ("processed.cleveland.data", "2d91a8ff69cfd9616aa47b59d6f843db"),
    "Budapest": ("processed.hungarian.data", "22e96bee155b5973568101c93b3705f6"),
    "Switzerland": ("processed.switzerland.data", "9a87f7577310b3917730d06ba9349e20"),
    "Long Beach": ("processed.va.data", "4249d03ca7711e84f4444768c9426170"),
}
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


@functools.cache
def digits() -> Dataset:
    from importlib.util import find_spec

    # scikit-learn's own file: importing the package would take longer than a run on it.
    package = Path(getattr(find_spec("sklearn"), "origin", "")).parent
    rows = np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")
    x, y = (
        (rows[:, :-1].reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8),
        rows[:, -1].astype(int),
    )
    held = holdout.hold_out(y)
    return Dataset(x[~held], y[~held], x[held], y[held])


def heart_rows(folder: Path) -> pd.DataFrame:
    """The four hospitals' 920 patients as published, with a `hospital` column."""
    tables = []
    for hospital, (name, _) in HOSPITALS.items():
        if not (folder / name).exists():
            raise InputError(f"{folder} lacks {name}; add it, or empty the folder to download all")
        raw = io.BytesIO(_checked(folder / name, (folder / name).read_bytes()))
        rows = pd.read_csv(raw, names=HEART_COLUMNS.split(), na_values="?", dtype=float)
        tables.append(rows.assign(hospital=hospital))
    return pd.concat(tables, ignore_index=True)


def _checked(path: Path, content: bytes) -> bytes:
    if (
        hashlib.md5(content, usedforsecurity=False).hexdigest()
        != dict(HOSPITALS.values())[path.name]
    ):
        raise InputError(f"{path} is not the published file: its digest differs")
    return content


def heart(folder: Path, seed: int) -> Dataset:
    """The seed draws the fifth of each hospital's patients that is tested on."""
    rows = heart_rows(folder)
    y, hospitals = (rows.pop("num") > 0).to_numpy(int), rows.pop("hospital").to_numpy(str)
    rows[["chol", "trestbps"]] = rows[["chol", "trestbps"]].replace(0, np.nan)  # not measured
    rows = rows.astype(dict.fromkeys(["cp", "restecg", "slope", "thal"], "category"))
    rows.attrs["client_column"] = "hospital"
    held = holdout.hold_out(y, hospitals, holdout.copies(rows), seed)
    about = {"class_names": ("healthy", "disease"), "test_clients": hospitals[held]}
    return Dataset(rows[~held], y[~held], rows[held], y[held], clients=hospitals[~held], **about)


def download(name: str, folder: Path) -> None:
    warnings.warn(f"downloading {name}, {KNOWN[name].download}, for {folder}", stacklevel=2)
    try:
        fetched = _fetch(name, folder)
    except InputError:
        raise
    except Exception as error:  # each downloader has its own family of errors
        files = (
            "four processed.*.data files" if name == "heart" else "train.parquet and test.parquet"
        )
        raise InputError(
            f"could not download {name} ({type(error).__name__}); put its {files} in {folder}, or "
            f"point FEDLIB_DATA at the folder that holds {name}/"
        ) from error
    if isinstance(fetched, dict):
        for path, content in fetched.items():
            with atomic_write(path) as file:
                file.write(content)
        return
    data = readers.read(fetched, Reading(84)) if isinstance(fetched, Path) else fetched
    arrays = {key: getattr(data, key) for key in ("x_train", "y_train", "x_test", "y_test")}
    with atomic_write(folder / f"{name}.npz") as file:
        np.savez(file, class_names=data.class_names, **arrays)


def _fetch(name: str, folder: Path) -> Dataset | Path | dict[Path, bytes]:
    if name == "heart":
        files = {}
        for file, _ in HOSPITALS.values():
            with urlopen(f"{HEART_SOURCE}/{file}", timeout=30) as response:
                files[folder / file] = _checked(Path(file), response.read())
        return files
    if name == "mini-imagenet":
        from huggingface_hub import snapshot_download

        wanted = ["data/train-*", "data/validation-*"]
        return Path(
            snapshot_download("timm/mini-imagenet", repo_type="dataset", allow_patterns=wanted)
        )
    from torchvision import datasets

    with tempfile.TemporaryDirectory() as raw:
        source = getattr(datasets, name.upper())
        train, test = (source(raw, train=part, download=True) for part in (True, False))
    return Dataset(train.data, train.targets, test.data, test.targets, class_names=train.classes)
