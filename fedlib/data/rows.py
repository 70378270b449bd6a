"""What a reader returns, and how that becomes a `Dataset`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedlib.data.dataset import Dataset
from fedlib.data.names import ROLES, assemble
from fedlib.data.preparation import Images


class Rows(NamedTuple):
    """Samples as they were read, each with its label, its client or None, and its split's name."""

    x: np.ndarray
    y: np.ndarray
    client: np.ndarray
    split: np.ndarray
    class_names: Sequence[str] | None = None
    decoded: bool = False  # from image files. Deep images are floats, and would pass for numbers.


def as_dataset(source: object, rows: Rows) -> Dataset:
    """Give each split its role. `source` is what an error calls the data."""
    parts = {}
    for split in ROLES:
        positions = np.flatnonzero(rows.split == split)
        if len(positions):
            clients = rows.client[positions]
            owners = None if pd.isna(clients).all() else clients.tolist()
            parts[split] = _take(rows.x, positions), rows.y[positions], owners
    data = assemble(source, parts, rows.class_names)
    if rows.decoded:
        _, height, width = data.shape
        data.preparation = Images(data.shape, (height, width), deep=rows.x.dtype != np.uint8)
    return data


def _take(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Rows that lie together are not copied: they may fill the memory."""
    together = x[positions[0] : positions[-1] + 1]
    return together if len(together) == len(positions) else x[positions]
