"""A reader for each format. Which one reads a path is settled by file names alone."""

from pathlib import Path

from fedlib.data import arrays
from fedlib.data.images import folders, parquet
from fedlib.data.names import Reading, files_under
from fedlib.data.rows import Rows
from fedlib.data.tables import reading as tables
from fedlib.data.tables.sheets import SUFFIXES
from fedlib.errors import InputError


def read(path: Path, reading: Reading, image_size: int | None) -> Rows:
    files = files_under(path)
    if found := _ending(files, ".parquet"):
        if parquet.holds_images(found[0]):
            return parquet.read(path, found, reading, image_size)
    elif found := [f for f in _ending(files, *folders.SUFFIXES) if path not in (f, f.parent)]:
        return folders.read(path, found, reading.layout, image_size)
    elif len(found := _ending(files, ".npz")) == 1:
        return arrays.read_npz(found[0], reading)
    return tables.read(tables.open_files(path, table_files(path), reading), reading)


def table_files(path: Path) -> list[Path]:
    plain_text = [".txt", ".data"] if path.is_file() else []  # in a folder, these may be notes
    found = _ending(files_under(path), ".parquet", *SUFFIXES, *plain_text)
    if not found:
        raise InputError(f"{path} holds no tables, class folders of images, or single NPZ file")
    # One table in two formats is read once.
    in_parquet = {file.with_suffix("") for file in _ending(found, ".parquet")}
    return [
        f for f in found if f.suffix.lower() == ".parquet" or f.with_suffix("") not in in_parquet
    ]


def _ending(files: list[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
