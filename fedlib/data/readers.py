"""A reader for each format. Which one reads a path is settled by file names alone."""

from pathlib import Path

from fedlib.data import arrays
from fedlib.data.dataset import Dataset
from fedlib.data.images import folders, parquet
from fedlib.data.names import Reading, files_under
from fedlib.data.rows import Rows
from fedlib.data.tables import reading as tables
from fedlib.data.tables.sheets import SUFFIXES
from fedlib.errors import InputError


def read(path: Path, reading: Reading, image_size: int | None) -> Rows | Dataset:
    files = files_under(path)

    def ending(*suffixes: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    if found := ending(".parquet"):
        if parquet.holds_images(found[0]):
            return parquet.read(path, found, reading, image_size)
        return tables.read(path, found, reading)
    if found := [file for file in ending(*folders.SUFFIXES) if path not in (file, file.parent)]:
        return folders.read(path, found, reading.layout, image_size)
    if len(found := ending(".npz")) == 1:
        return arrays.read_npz(found[0], reading)
    plain_text = [".txt", ".data"] if path.is_file() else []  # in a folder, these may be notes
    if found := ending(*SUFFIXES, *plain_text):
        return tables.read(path, found, reading)
    raise InputError(f"{path} holds no tables, class folders of images, or single NPZ file")
