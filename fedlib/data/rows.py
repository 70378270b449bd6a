"""What a reader returns, and how that becomes a `Dataset`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedlib.data.dataset import Dataset
from fedlib.data.names import ROLES
from fedlib.data.preparation import Images
from fedlib.data.tables.schema import Schema
from fedlib.errors import InputError


class Rows(NamedTuple):
    """Samples as they were read, each with its label, its client or None, and its split's name."""

    x: np.ndarray
    y: np.ndarray
    client: np.ndarray
    split: np.ndarray
    class_names: Sequence[str] | None = None
    decoded: bool = False  # from image files. Deep images are floats, and would pass for numbers.
    schema: Schema | None = None  # of a table, whose `x` is what `Schema.read_inputs` gives
    groups: np.ndarray | None = None  # a number that one person's rows share
    missing: Counter[str] | None = None  # the marks that were read as gaps


def as_dataset(source: object, rows: Rows, seed: int = 0) -> Dataset:
    """Give each split its role. `source` is what an error calls the data."""
    parts: dict[str, tuple] = {}
    for split in ROLES:
        positions = np.flatnonzero(rows.split == split)
        if len(positions):
            clients = rows.client[positions]
            owners = None if pd.isna(clients).all() else clients.tolist()
            parts[split] = _take(rows.x, positions), rows.y[positions], owners
    if "train" not in parts:
        raise InputError(f"{source} has nothing to train on")
    x, y, clients = parts["train"]
    x_test, y_test, test_clients = parts.get("test", (None, None, None))
    data = Dataset(
        x,
        y,
        x_test,
        y_test,
        class_names=rows.class_names,
        clients=clients,
        test_clients=test_clients,
        validation=parts.get("validation"),
        groups=None if rows.groups is None else rows.groups[rows.split == "train"],
        schema=rows.schema,
        seed=seed,
        copy=False,
    )
    data.missing = rows.missing or Counter()
    if rows.decoded:
        _, height, width = data.shape
        data.preparation = Images(data.shape, (height, width), deep=rows.x.dtype != np.uint8)
    return data


def _take(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Rows that lie together are not copied: they may fill the memory."""
    together = x[positions[0] : positions[-1] + 1]
    return together if len(together) == len(positions) else x[positions]
