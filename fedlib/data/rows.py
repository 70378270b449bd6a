"""What a reader returns, and how that becomes a `Dataset`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedlib.data.dataset import Dataset, Samples
from fedlib.data.names import ROLES
from fedlib.data.preparation import Images
from fedlib.data.tables.schema import Schema
from fedlib.errors import InputError


class Rows(NamedTuple):
    """Each split's samples, as they were read."""

    parts: dict[str, Samples]
    class_names: Sequence[str] | None = None
    decoded: bool = False  # from image files. Deep images are floats, and would pass for numbers.
    schema: Schema | None = None  # of a table, whose `x` is what `Schema.read_inputs` gives
    groups: np.ndarray | None = None  # a number that one person's training rows share
    missing: Counter[str] | None = None  # the marks that were read as gaps


def by_split(
    x: np.ndarray, y: np.ndarray, clients: np.ndarray, splits: np.ndarray
) -> dict[str, Samples]:
    """`splits` names each row's, and `clients` holds None for a row that has none."""
    parts = {}
    for split in ROLES:
        rows = np.flatnonzero(splits == split)
        if len(rows):
            together = x[rows[0] : rows[-1] + 1]  # not a copy: they may fill the memory
            own = together if len(together) == len(rows) else x[rows]
            owners = None if pd.isna(clients[rows]).all() else clients[rows]
            parts[split] = Samples(own, y[rows], owners)
    return parts


def as_dataset(source: object, rows: Rows, seed: int = 0) -> Dataset:
    """Give each split its role. `source` is what an error calls the data."""
    if "train" not in rows.parts:
        raise InputError(f"{source} has nothing to train on")
    x, y, clients = rows.parts["train"]
    x_test, y_test, test_clients = rows.parts.get("test", (None, None, None))
    data = Dataset(
        x,
        y,
        x_test,
        y_test,
        class_names=rows.class_names,
        clients=clients,
        test_clients=test_clients,
        validation=rows.parts.get("validation"),
        groups=rows.groups,
        schema=rows.schema,
        seed=seed,
        copy=False,
    )
    data.missing = rows.missing or Counter()
    if rows.decoded:
        _, height, width = data.shape
        data.preparation = Images(data.shape, (height, width), deep=x.dtype != np.uint8)
    return data
