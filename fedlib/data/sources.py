"""Find a data set by name or path, downloading and decoding it once."""

import contextlib
import dataclasses
import functools
import os
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlib.data import readers
from fedlib.data.dataset import Dataset, hold_out, stratified
from fedlib.errors import InputError, check_choice, check_count
from fedlib.files import atomic_write, cache_folder, data_folder
from fedlib.identity import digest

NAMES = ("digits", "cifar10", "cifar100", "cifar100s", "mini-imagenet")
CACHE_REVISION = 1
CACHE_FROM_BYTES = 2**22  # less is decoded again in a moment


@dataclass(frozen=True)
class Subset:
    """Part of a data set, drawn by `seed` and read only when needed.

    `size` and `test_size` keep the classes' shares. `validation=True` scores on a fifth of the
    training samples, so that settings can be chosen without the test set.
    """

    data: Any
    classes: int | None = None
    size: int | None = None
    test_size: int | None = None
    image_size: int | None = None
    validation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        for name in ("classes", "size", "test_size", "image_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def __str__(self) -> str:
        parts = {"{} classes": self.classes, "{:,} images": self.size, "{} px": self.image_size}
        details = [text.format(value) for text, value in parts.items() if value]
        return ", ".join([name_of(self.data), *details])


def load(
    data: Any,
    test: Any = None,
    *,
    classes: int | None = None,
    size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    client_column: str | None = None,
    seed: int = 0,
) -> Dataset:
    """A built-in name, a path, a `Subset`, or a torch `Dataset` with its `test` set."""
    subset = Subset(data, classes, size, test_size, image_size, seed=seed)
    if isinstance(data, torch.utils.data.Dataset):
        return _take(readers.from_torch(data, test, image_size), subset)
    if test is not None:
        raise InputError("`test` goes with a torch Dataset; for arrays use fl.Dataset(x, y, …)")
    return _load(subset, client_column)


def _load(subset: Subset, client_column: str | None = None) -> Dataset:
    data = subset.data
    if isinstance(data, Subset):
        whole = _load(data, client_column)
    elif isinstance(data, Dataset):
        whole = data
    elif isinstance(data, torch.utils.data.Dataset):
        whole = readers.from_torch(data, None, subset.image_size)
    elif not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be a name, a path or a Dataset, not {type(data).__name__}")
    elif data == "digits":
        whole = _digits()
    elif data == "cifar100s":
        whole = _load(Subset("cifar100", classes=10, seed=subset.seed))
    elif data in NAMES:
        if not is_at_hand(data):
            _download(str(data), data_folder() / data)
        whole = _read(data_folder() / data, 84 if data == "mini-imagenet" else None, client_column)
    else:
        places = [path for path in (Path(data).expanduser(), data_folder() / data) if path.exists()]
        if not places:
            check_choice("path or data set", str(data), NAMES)
        whole = _read(places[0], subset.image_size, client_column)
    part = _take(whole, subset)
    part.name = str(subset)
    return part


def origin(data: Any) -> Any:
    return origin(data.data) if isinstance(data, Subset) else data


def is_built_in(data: Any) -> bool:
    return isinstance(origin(data), str) and origin(data) in NAMES


def is_at_hand(data: Any) -> bool:
    """Whether it can be read without a download."""
    if not is_built_in(data) or origin(data) == "digits":
        return True
    folder = data_folder() / origin(data).replace("cifar100s", "cifar100")
    return folder.is_dir() and bool(readers.visible(folder))


def name_of(data: Any) -> str:
    if isinstance(data, str | os.PathLike):
        return Path(data).resolve().name
    return str(data) if isinstance(data, Subset) else getattr(data, "name", "arrays")


@functools.cache
def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = (digits.images * 255 / 16).round().astype(np.uint8), digits.target
    held = hold_out(y)
    return Dataset(x[~held], y[~held], x[held], y[held])


def _download(name: str, folder: Path) -> None:
    try:
        if name == "mini-imagenet":
            from huggingface_hub import snapshot_download

            wanted = ["data/train-*", "data/validation-*"]
            raw = snapshot_download(
                "timm/mini-imagenet", repo_type="dataset", allow_patterns=wanted
            )
            data = readers.read(Path(raw), 84, None)
        else:
            from torchvision import datasets

            with tempfile.TemporaryDirectory() as raw:
                source = getattr(datasets, name.upper())
                train, test = (source(raw, train=part, download=True) for part in (True, False))
            data = Dataset(
                train.data, train.targets, test.data, test.targets, class_names=train.classes
            )
    except Exception as error:  # each downloader has its own family of errors
        raise InputError(
            f"could not download {name} ({type(error).__name__}); put its train.parquet and "
            f"test.parquet in {folder}, or point FEDLIB_DATA at the folder that holds {name}/"
        ) from error
    arrays = {key: getattr(data, key) for key in ("x_train", "y_train", "x_test", "y_test")}
    with atomic_write(folder / f"{name}.npz") as file:
        np.savez(file, class_names=data.class_names, **arrays)


def _read(path: Path, image_size: int | None, client_column: str | None) -> Dataset:
    stats = [(file, file.stat()) for file in readers.files_under(path.resolve())]
    stamp = digest([(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats])
    slot = digest([CACHE_REVISION, str(path.resolve()), image_size, client_column])
    cache = cache_folder() / f"{slot}.decoded"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored = torch.load(cache, mmap=True, weights_only=True)
        if stored["stamp"] == stamp:
            arrays, names, clients = stored["arrays"], stored["names"], stored["clients"]
            data = Dataset(*arrays, class_names=names, clients=clients, copy=False)
            data.digest = stored["digest"]
            data.kept_rows = stored["kept"] and np.array(stored["kept"])
            data.tell_of_hold_out()
            return data
    data = readers.read(path, image_size, client_column)
    if data.x_train.nbytes >= CACHE_FROM_BYTES:
        stored = {"stamp": stamp, "arrays": data.tensors, "names": data.class_names}
        stored["digest"] = data.digest
        for key, column in (("clients", data.clients), ("kept", data.kept_rows)):
            stored[key] = None if column is None else column.tolist()
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError, RuntimeError), atomic_write(cache) as file:
            torch.save(stored, file)
    return data


def _take(whole: Dataset, subset: Subset) -> Dataset:
    if dataclasses.replace(subset, data=None, seed=0) == Subset(None):
        return whole
    rng = np.random.default_rng(subset.seed)
    if (subset.classes or 0) > whole.classes:
        raise InputError(f"classes={subset.classes}, but the data has {whole.classes}")
    chosen = rng.permutation(whole.classes)[: subset.classes]

    def draw(labels: np.ndarray, name: str) -> np.ndarray:
        rows, count = np.flatnonzero(np.isin(labels, chosen)), getattr(subset, name)
        if (count or 0) > len(rows):
            raise InputError(f"{name}={count}, but those classes have {len(rows):,} samples")
        return rows[stratified(labels[rows], count, rng)] if count else rows

    train, test = draw(whole.y_train, "size"), draw(whole.y_test, "test_size")
    x_test, y_test = whole.x_test, whole.y_test
    if subset.validation:
        held = hold_out(whole.y_train[train])
        train, test, x_test, y_test = train[~held], train[held], whole.x_train, whole.y_train
    part = Dataset(
        _resize(whole.x_train[train], subset.image_size),
        whole.y_train[train],
        _resize(x_test[test], subset.image_size),
        y_test[test],
        class_names=whole.class_names,
        clients=None if whole.clients is None else whole.clients[train],
        copy=False,
    )
    if whole.kept_rows is not None:
        part.kept_rows = np.ones(len(train), bool)
    return part


def _resize(images: np.ndarray, size: int | None) -> np.ndarray:
    if size is None or images.shape[1:3] == (size, size):
        return images
    if images.dtype != np.uint8:
        raise InputError("image_size applies to uint8 images, not to float arrays")
    # Sums of whole numbers are exact, so every machine gets the same pixels and digest.
    chunks = (chunk.permute(0, 3, 1, 2).float() for chunk in torch.from_numpy(images).split(1000))
    pooled = (torch.nn.functional.adaptive_avg_pool2d(chunk, size) for chunk in chunks)
    return torch.cat([(chunk + 0.501).byte() for chunk in pooled]).permute(0, 2, 3, 1).numpy()
