"""A data set shared among clients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data import sources
from fedlib.data.dataset import Dataset, encode
from fedlib.display import NamedTable, as_html
from fedlib.errors import InputError, check_count
from fedlib.identity import describe
from fedlib.partition import ById, Noise, Partition

DEFAULT_CLIENTS = 10


@dataclass(frozen=True)
class Federation:
    """`data` is whatever `load` takes, and is read when first needed.

    Without a `partition`, the data's own clients are used. `clients` is 10 unless given here or
    by the data.
    """

    data: Any
    partition: Partition = ById()
    clients: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.partition, Partition):
            raise InputError(f"partition must be like Dirichlet(0.5), not {self.partition!r}")
        check_count("seed", self.seed, 0)
        if self.clients is not None:
            check_count("clients", self.clients)
        elif not isinstance(self._split, ById):
            object.__setattr__(self, "clients", DEFAULT_CLIENTS)
        elif self._split.ids is not None:
            object.__setattr__(self, "clients", len(set(self._split.ids)))

    @property
    def _split(self) -> Partition:
        return self.partition.split if isinstance(self.partition, Noise) else self.partition

    @cached_property
    def dataset(self) -> Dataset:
        return sources.load(self.data, seed=self.seed)

    @cached_property
    def _assignment(self) -> tuple[np.ndarray, np.ndarray]:
        """The clients' names, and the client of each training sample."""
        labels = self.dataset.y_train
        if isinstance(self._split, ById):
            names, owners = self._given_owners(self._split.ids)
        else:
            names = np.arange(self.clients or DEFAULT_CLIENTS)
            if len(names) > len(labels):
                raise InputError(f"{len(labels):,} samples are too few; lower clients={len(names)}")
            owners = self.partition.owners(labels, len(names), np.random.default_rng(self.seed))
        if self.clients not in (None, len(names)):
            raise InputError(f"clients={self.clients}, but the ids name {len(names)} with samples")
        if len(empty := np.setdiff1d(np.arange(len(names)), owners)):
            raise InputError(f"client {names[empty[0]]} has no training samples")
        return names, owners

    def _given_owners(self, ids: tuple | None) -> tuple[np.ndarray, np.ndarray]:
        data = self.dataset
        if ids is None:
            if data.clients is None:
                raise InputError("the data names no clients; give a split, such as dirichlet:0.5")
            return encode(data.clients)
        names, owners = encode(np.array(ids))
        if data.kept_rows is not None and len(ids) == len(data.kept_rows):
            owners = owners[data.kept_rows]
            if len(np.unique(owners)) < len(names):
                raise InputError(
                    "holding out a test set emptied a client; use Dataset(clients=ids)"
                )
        if len(owners) != len(data.y_train):
            raise InputError(f"ById has {len(ids):,} ids for {len(data.y_train):,} samples")
        return names, owners

    @cached_property
    def indices(self) -> list[np.ndarray]:
        """Each client's rows of the training set."""
        owners = self._assignment[1]
        return np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self._assignment[1])

    @property
    def noise_levels(self) -> np.ndarray:
        sigma = self.partition.sigma if isinstance(self.partition, Noise) else 0
        return np.linspace(0, sigma, len(self.indices))

    @property
    def label_counts(self) -> pd.DataFrame:
        """Clients × classes."""
        names, owners = self._assignment
        counts = np.zeros((len(names), self.dataset.classes), int)
        np.add.at(counts, (owners, self.dataset.y_train), 1)
        classes = pd.Index(self.dataset.class_names, name="class")
        return NamedTable(counts, pd.Index(names, name="client"), classes)

    def specification(self) -> dict[str, Any]:
        """Built-in data goes by name, so that its records can be read without it."""
        data = describe(self.data) if sources.is_built_in(self.data) else self.dataset.digest
        partition = describe(self.partition)
        return {"data": data, "partition": partition, "clients": self.clients, "seed": self.seed}

    def __str__(self) -> str:
        clients = f"{self.clients:,} clients" if self.clients else "its own clients"
        return f"{sources.name_of(self.data)}; {self.partition}; {clients}; seed {self.seed}"

    def _repr_html_(self) -> str:
        parts = (repr(self.dataset), self.label_counts) if sources.is_at_hand(self.data) else ()
        return as_html(f"Federation: {self}", *parts, max_rows=12, max_cols=20)
