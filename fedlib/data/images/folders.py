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

from fedlib.data.images.decoding import decode
from fedlib.data.labels import as_name
from fedlib.data.names import ROLES, split_in, splits_among, visible
from fedlib.data.rows import Rows, by_split
from fedlib.errors import InputError

SUFFIXES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff")
SUFFIXES += (".webp", ".avif", ".pbm", ".pgm", ".ppm")
SUFFIXES += (".heic", ".heif", ".dcm")  # cannot be decoded: listed to be refused, not passed over
NO_CLASS = ("images", "imgs", "img", "data", "unknown")
Names = tuple[str, ...]
Tree = dict[str, dict[Path, Names]]  # for each split, each file's other folders


def read(root: Path, images: list[Path], layout: str | None, image_size: int | None) -> Rows:
    paths = {file: tuple(map(as_name, file.relative_to(root).parts[:-1])) for file in images}
    if layout != "clients" and _is_wrapped(paths):
        return read(root / images[0].relative_to(root).parts[0], images, layout, image_size)
    outer = _outer_splits(root, paths, layout)
    _check_no_split_is_missed(root, paths, outer, layout)
    tree = _by_split(paths, outer)
    if "train" not in tree:
        raise InputError(f"{root} has a test split but nothing to train on")
    _drop_unlabelled_splits(tree)
    for files in tree.values():
        for file, folders in files.items():
            if not folders:
                raise InputError(f"{file} is not inside a class folder")
    by_client = _is_by_client(root, tree, "train" in outer.values(), layout)
    _check_none_is_empty(root, tree, by_client)
    return _decoded(tree, by_client, image_size)


def _is_wrapped(paths: dict[Path, Names]) -> bool:
    """Whether one folder holds all the others, as unzipping leaves them."""
    tops = {folders[0] for folders in paths.values()}
    return len(tops) == 1 and not splits_among(tops) and min(map(len, paths.values())) > 1


def _outer_splits(root: Path, paths: dict[Path, Names], layout: str | None) -> dict[str, str]:
    """The outermost folders that are splits."""
    tops = {folders[0] for folders in paths.values()}
    nested = {folders[0] for folders in paths.values() if len(folders) > 1}
    splits = splits_among(tops)
    others = tops - splits.keys()
    if not others:
        return splits
    if any(splits.get(name) == "train" for name in nested):
        if layout == "classes":
            return {}
        raise _two_ways(root / min(others), "in no split (move it away)", "a class, as train is")
    for name in sorted(splits.keys() - nested):
        if splits.pop(name) != "train" and layout != "classes":
            raise _two_ways(root / name, "unlabelled test images (move it away)", "a class")
    return splits


def _check_no_split_is_missed(
    root: Path, paths: dict[Path, Names], outer: dict[str, str], layout: str | None
) -> None:
    nested = {folders[0] for folders in paths.values() if len(folders) > 1}
    for name in sorted(nested - outer.keys()):
        if layout is None and split_in(name)[0] in ("test", "validation"):
            raise _two_ways(root / name, "a split (call it test or val)", "a client", "clients")


def _by_split(paths: dict[Path, Names], outer: dict[str, str]) -> Tree:
    """A file's split is named by its outermost folder, or by the next, or else is train."""
    seconds = {names[1] for names in paths.values() if len(names) > 1 and names[0] not in outer}
    inner = splits_among(seconds)
    only_splits = len(inner) == len(seconds)
    tree: Tree = defaultdict(dict)
    for file, folders in paths.items():
        if folders[0] in outer:
            tree[outer[folders[0]]][file] = folders[1:]
        elif len(folders) > 1 and folders[1] in inner and (len(folders) > 2 or only_splits):
            tree[inner[folders[1]]][file] = folders[:1] + folders[2:]
        else:
            tree["train"][file] = folders
    return {split: tree[split] for split in ROLES if split in tree}


def _drop_unlabelled_splits(tree: Tree) -> None:
    known = {name for folders in tree["train"].values() for name in folders[:2]} - set(NO_CLASS)
    for split in sorted(tree.keys() - {"train"}):
        names = {name for folders in tree[split].values() for name in folders}
        no_class = all(name.lower() in NO_CLASS or splits_among([name]) for name in names)
        if no_class and not names & known:
            warnings.warn(
                f"the {split} images have no class folders, and are not used", stacklevel=2
            )
            del tree[split]


def _two_ways(path: Path, first: str, second: str, layout: str = "classes") -> InputError:
    return InputError(f"{path} could be {first}, or {second} (layout={layout!r})")


def _is_by_client(root: Path, tree: Tree, under_train: bool, layout: str | None) -> bool:
    shallow = [file for file, folders in tree["train"].items() if len(folders) == 1]
    deep = {file: folders[:2] for file, folders in tree["train"].items() if len(folders) > 1}
    if layout == "clients" and shallow:
        raise InputError(f"{shallow[0]} is not inside <client>/<class>/")
    if layout or not deep:
        return layout == "clients"
    by_client = _names_show_clients(tree, under_train, bool(shallow))
    if by_client is not None:
        return by_client
    file, (first, second) = next(iter(deep.items()))
    beside = f", beside {shallow[0].relative_to(root)}" if shallow else ""
    raise InputError(
        f"cannot tell the class of {file}{beside}: it could be class {first!r} (layout='classes'), "
        f"or class {second!r} of client {first!r} (layout='clients')"
    )


def _names_show_clients(tree: Tree, under_train: bool, some_shallow: bool) -> bool | None:
    """Whether two levels of folders are client and class. None if the names leave it open."""
    firsts = {folders[0] for folders in tree["train"].values()}
    pairs = {folders[:2] for folders in tree["train"].values() if len(folders) > 1}
    seconds = {second for _, second in pairs}
    tested = _tested_classes(tree)
    first_is_class = tested <= firsts and not tested <= seconds
    if some_shallow:  # images that are one folder deep have no client
        return False if under_train or first_is_class else None
    if first_is_class or len(seconds) == 1:
        return False
    second_is_class = tested <= seconds and not tested <= firsts
    seconds_recur = len(pairs) > len(seconds)
    return True if second_is_class or (seconds_recur and not under_train) else None


def _tested_classes(tree: Tree) -> set[str]:
    """Outside training, a folder that stands alone is surely a class."""
    scored = [folders for split in tree.keys() - {"train"} for folders in tree[split].values()]
    return {folders[0] for folders in scored if len(folders) == 1}


def _check_none_is_empty(root: Path, tree: Tree, by_client: bool) -> None:
    file, folders = next(iter(tree["train"].items()))
    top = root / file.relative_to(root).parts[0]
    members = {folders[0] for folders in tree["train"].values()}
    top_is_member = as_name(top.name) == folders[0] and top.name != "train"
    for folder in visible(root if top_is_member else top):
        if folder.is_dir() and as_name(folder.name) not in members and not split_in(folder.name)[0]:
            raise InputError(f"{'client' if by_client else 'class'} {folder} has no images")


def _decoded(tree: Tree, by_client: bool, image_size: int | None) -> Rows:
    labels: dict[str, list[str]] = {}
    clients = []
    for split, files in tree.items():
        labels[split] = [names[:2][-1] if by_client else names[0] for names in files.values()]
        if strangers := set(labels[split]) - set(labels["train"]):
            raise InputError(f"the {split} set has a class {min(strangers)!r} that training lacks")
        owned = by_client and min(map(len, files.values())) > 1
        clients += [names[0] if owned else None for names in files.values()]
    x = decode([(str(file), file) for files in tree.values() for file in files], image_size)
    y = np.concatenate(list(labels.values()))
    splits = np.repeat(list(tree), [len(files) for files in tree.values()])
    return Rows(by_split(x, y, np.array(clients, object), splits), decoded=True)
