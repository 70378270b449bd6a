"""Folders of images. The rules are settled on names, before any image is decoded.

1. A folder with a split's name is a split if it has class folders in it, or only splits beside it.
2. Of the other folders, one level is the class. Two are client and class, unless the test split's
   folders or a single inner name (`images`) show that they are class and whatever lies within.
3. A tree that these rules leave open is refused, and `layout` chooses.
"""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedlib.data.dataset import Dataset
from fedlib.data.images.decoding import decode
from fedlib.data.labels import as_name
from fedlib.data.names import Reading, assemble, split_in, splits_among, visible
from fedlib.data.preparation import Images
from fedlib.errors import InputError

# The last three cannot be decoded. They are listed so as to be refused, not passed over.
SUFFIXES: tuple[str, ...] = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
)
SUFFIXES += (".pbm", ".pgm", ".ppm", ".heic", ".heif", ".dcm")
NO_CLASS = ("images", "imgs", "img", "data", "unknown")
Names = tuple[str, ...]
Tree = dict[str, dict[Path, Names]]  # for each split, each file's other folders


def read(root: Path, images: list[Path], reading: Reading) -> Dataset:
    paths = {file: tuple(map(as_name, file.relative_to(root).parts[:-1])) for file in images}
    [only, *others] = {folders[0] for folders in paths.values()}
    wraps = not others and not splits_among([only]) and reading.layout != "clients"
    if wraps and min(map(len, paths.values())) > 1:
        return read(root / images[0].relative_to(root).parts[0], images, reading)  # as unzipped
    tree, under_train = _splits(root, paths, reading.layout)
    if "train" not in tree:
        raise InputError(f"{root} has a test split but nothing to train on")
    for file, folders in tree["train"].items():
        if not folders:
            raise InputError(f"{file} is not inside a class folder")
    known = {name for folders in tree["train"].values() for name in folders[:2]}
    known -= set(NO_CLASS)
    for split in {"validation", "test"} & tree.keys():
        names = {name for folders in tree[split].values() for name in folders}
        if all(n not in known and (n.lower() in NO_CLASS or splits_among([n])) for n in names):
            warnings.warn(
                f"the {split} images have no class folders, and are not used", stacklevel=2
            )
            del tree[split]
    by_client = _is_by_client(root, tree, under_train, reading.layout)
    _check_none_is_empty(root, tree, by_client)

    files = [file for split in tree.values() for file in split]
    named = {split: _classes_and_clients(tree[split], by_client) for split in tree}
    for split, (labels, _) in named.items():
        if strangers := set(labels) - set(named["train"][0]):
            raise InputError(f"the {split} set has a class {min(strangers)!r} that training lacks")
    pixels = decode([(str(file), file) for file in files], reading.image_size)
    pieces = np.split(pixels, np.cumsum([len(split) for split in tree.values()])[:-1])
    return as_images(assemble(root, {s: (x, *named[s]) for s, x in zip(tree, pieces, strict=True)}))


def as_images(data: Dataset) -> Dataset:
    """Deep images are floats, and would pass for any numbers."""
    data.preparation = Images(data.shape, (data.shape[1], data.shape[2]), data.x_train.itemsize > 1)
    return data


def _splits(root: Path, paths: dict[Path, Names], layout: str | None) -> tuple[Tree, bool]:
    tops = {folders[0] for folders in paths.values()}
    nested = {folders[0] for folders in paths.values() if len(folders) > 1}
    outer = splits_among(tops)
    under_train = any(outer.get(name) == "train" for name in nested)
    if not under_train and tops - outer.keys():
        for name in sorted(outer.keys() - nested):
            if outer.pop(name) != "train" and layout != "classes":
                raise _two_ways(root / name, "unlabelled test images (move it away)", "a class")
    if under_train and (strays := tops - outer.keys()):
        if layout != "classes":
            raise _two_ways(
                root / min(strays), "in no split (move it away)", "a class, as train is"
            )
        outer, under_train = {}, False
    for name in sorted(nested - outer.keys()):
        if split_in(name)[0] in ("test", "validation") and layout is None:
            raise _two_ways(root / name, "a split (call it test or val)", "a client", "clients")
    seconds = {folders[1] for folders in paths.values() if folders[0] not in outer and folders[1:]}
    inner = splits_among(seconds)
    tree: Tree = defaultdict(dict)
    for file, folders in paths.items():
        if folders[0] in outer:
            tree[outer[folders[0]]][file] = folders[1:]
        elif folders[1:] and folders[1] in inner and (folders[2:] or len(inner) == len(seconds)):
            tree[inner[folders[1]]][file] = folders[:1] + folders[2:]
        else:
            tree["train"][file] = folders
    return {
        split: tree[split] for split in ("train", "validation", "test") if split in tree
    }, under_train


def _two_ways(path: Path, first: str, second: str, layout: str = "classes") -> InputError:
    return InputError(f"{path} could be {first}, or {second} (layout={layout!r})")


def _is_by_client(root: Path, tree: Tree, under_train: bool, layout: str | None) -> bool:
    shallow = [file for file, folders in tree["train"].items() if len(folders) == 1]
    deep = {file: folders[:2] for file, folders in tree["train"].items() if len(folders) > 1}
    if layout == "clients" and shallow:
        raise InputError(f"{shallow[0]} is not inside <client>/<class>/")
    if layout or not deep:
        return layout == "clients"
    firsts = {folders[0] for folders in tree["train"].values()}
    pairs = set(deep.values())
    seconds = {second for _, second in pairs}
    scored = [folders for split in tree.keys() - {"train"} for folders in tree[split].values()]
    tested = {folders[0] for folders in scored if len(folders) == 1}
    if len(seconds) == 1 and not shallow or under_train and shallow:
        return False
    if tested and (tested <= firsts) != (tested <= seconds) and (tested <= firsts or not shallow):
        return tested <= seconds
    if not shallow and not under_train and len(pairs) > len(seconds):
        return True
    file, (first, second) = next(iter(deep.items()))
    beside = f", beside {shallow[0].relative_to(root)}" if shallow else ""
    raise InputError(
        f"cannot tell the class of {file}{beside}: it could be class {first!r} (layout='classes'), "
        f"or class {second!r} of client {first!r} (layout='clients')"
    )


def _check_none_is_empty(root: Path, tree: Tree, by_client: bool) -> None:
    file, folders = next(iter(tree["train"].items()))
    top = root / file.relative_to(root).parts[0]
    members = {folders[0] for folders in tree["train"].values()}
    for folder in visible(root if as_name(top.name) == folders[0] and top.name != "train" else top):
        if folder.is_dir() and as_name(folder.name) not in members and not split_in(folder.name)[0]:
            raise InputError(f"{'client' if by_client else 'class'} {folder} has no images")


def _classes_and_clients(files: dict[Path, Names], by_client: bool) -> tuple[list, list | None]:
    for file, folders in files.items():
        if not folders:
            raise InputError(f"{file} is not inside a class folder")
    labels = [folders[:2][-1] if by_client else folders[0] for folders in files.values()]
    owned = by_client and min(map(len, files.values())) > 1
    return labels, [folders[0] for folders in files.values()] if owned else None
