"""A data set shared among clients."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedlib import metrics
from fedlib.data import holdout, sources
from fedlib.data.attack import Attack
from fedlib.data.dataset import Dataset
from fedlib.data.labels import encode, positions_in, rows_of_each
from fedlib.display import NamedTable, as_html
from fedlib.errors import InputError, check_count
from fedlib.partition import ById, Labels, Noise, Partition
from fedlib.recipe import Recipe
from fedlib.store.identity import describe, digest

DEFAULT_CLIENTS = 10
LEAST_ROWS_AN_INPUT = 15


@dataclass(frozen=True)
class Federation:
    """`data` is whatever `load` takes, and is read when first needed.

    Without a `partition`, the data's own clients are used. `clients` is 10 unless given here or
    by the data. `validation=True` leaves the test set unread, and scores on the data's validation
    split or on a fifth of each client's samples. `pooled=True` trains on all samples in one place,
    and still scores each client apart. An `attack` turns some clients, drawn by `seed`, against it.
    """

    data: Any
    partition: Partition = ById()
    clients: int | None = None
    seed: int = 0
    validation: bool = False
    pooled: bool = False
    attack: Attack | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.partition, Partition):
            raise InputError(f"partition must be like Dirichlet(0.5), not {self.partition!r}")
        if not isinstance(self.attack, Attack | None):
            raise InputError(f'attack must be like fl.Attack("sign"), not {self.attack!r}')
        check_count("seed", self.seed, 0)
        if self.clients is not None:
            check_count("clients", self.clients)
        elif not isinstance(self._split, ById):
            object.__setattr__(self, "clients", DEFAULT_CLIENTS)
        elif self._split.ids is not None:
            object.__setattr__(self, "clients", len(set(self._split.ids)))

    def reread(self, source: Dataset | None = None) -> "Federation":
        """A copy that will read its files as they are then, unless it is given a `source`."""
        copy = dataclasses.replace(self)
        if source is not None:
            vars(copy)["source"] = source
        return copy

    @property
    def _split(self) -> Partition:
        return self.partition.split if isinstance(self.partition, Noise) else self.partition

    @cached_property
    def source(self) -> Dataset:
        """The data as it was given."""
        return sources.load(self.data, seed=self.seed)

    @cached_property
    def dataset(self) -> Dataset:
        """What is trained and scored on."""
        if not self.validation:
            return self._whole
        names, owners = self._assign(self._whole)
        return self._whole.for_validation(names[owners], self.seed)

    @cached_property
    def _whole(self) -> Dataset:
        ids = self._split.ids if isinstance(self._split, ById) else None
        return self.source if ids is None else self.source.with_clients(np.array(ids))

    def _assign(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """The clients' names, and the client of each training sample."""
        labels, count = data.y_train, self.clients or DEFAULT_CLIENTS
        if isinstance(self._split, ById):
            if data.clients is None:
                raise InputError(
                    "the data names no clients; name its client_column, or give a split: "
                    "fl.Federation(data, fl.partition.Dirichlet(0.5)), or --split dirichlet:0.5"
                )
            names, owners = encode(data.clients)
        elif count > len(labels):
            raise InputError(f"{len(labels):,} samples are too few; lower clients={count}")
        else:
            rng = np.random.default_rng(self.seed)
            names, owners = np.arange(count), self.partition.owners(labels, count, rng)
        if self.clients not in (None, len(names)):
            raise InputError(f"clients={self.clients}, but the ids name {len(names)} with samples")
        if len(empty := np.setdiff1d(np.arange(len(names)), owners)):
            raise InputError(f"client {names[empty[0]]} has no training samples")
        return names, owners

    @cached_property
    def assignment(self) -> tuple[np.ndarray, np.ndarray]:
        """The clients' names, and each training sample's position among them."""
        data = self.dataset
        return encode(np.asarray(data.clients)) if self.validation else self._assign(data)

    @property
    def is_short_of_rows(self) -> bool:
        if sources.is_built_in(self.data):
            return False
        return len(self.source.y_train) < LEAST_ROWS_AN_INPUT * math.prod(self.source.shape)

    @property
    def names_clients(self) -> bool:
        return isinstance(self._split, ById)

    @cached_property
    def names_test_clients(self) -> bool:
        given = self.dataset.test_clients
        drawn = self.validation and "validation" not in self.source.parts
        if given is None or not (drawn or self.names_clients):
            return False
        return bool((positions_in(self.assignment[0], given) >= 0).any())

    @cached_property
    def test_owners(self) -> np.ndarray:
        """Each test sample's client: as the data says (−1 for none), or dealt by class shares."""
        data = self.dataset
        if self.names_test_clients:
            return positions_in(self.assignment[0], np.asarray(data.test_clients))
        rng, owners = np.random.default_rng(self.seed), np.empty(len(data.y_test), np.int64)
        edges = self.label_counts.to_numpy().cumsum(0)
        for rows, edge in zip(rows_of_each(data.y_test, data.classes), edges.T, strict=True):
            places = (rng.permutation(len(rows)) + rng.random()) * edge[-1] / max(1, len(rows))
            owners[rows] = edge.searchsorted(places, side="right")
        return owners

    @cached_property
    def indices(self) -> list[np.ndarray]:
        """Each client's rows of the training set."""
        names, owners = self.assignment
        return [np.arange(len(owners))] if self.pooled else rows_of_each(owners, len(names))

    @property
    def attackers(self) -> np.ndarray:
        """Their positions among the clients."""
        clients = len(self.assignment[0])
        return self.attack.attackers(clients, self.seed) if self.attack else np.arange(0)

    @property
    def forgers(self) -> dict[int, float]:
        """The clients that scale their updates, and by what. Pooled data has no updates."""
        if not self.attack or self.attack.kind != "sign" or self.pooled:
            return {}
        return dict.fromkeys(self.attackers.tolist(), self.attack.factor)

    @property
    def training_labels(self) -> np.ndarray:
        """The labels that the clients train on, which attackers may have flipped."""
        labels = self.dataset.y_train
        if not self.attack or self.attack.kind != "labels":
            return labels
        flipped = np.isin(self.assignment[1], self.attackers)
        return np.where(flipped, self.dataset.classes - 1 - labels, labels)

    def folds(self, count: int, seed: int = 0) -> np.ndarray:
        """Each training sample's fold. A person's rows, and copies of a row, share one."""
        data = self.dataset
        return holdout.folds(data.y_train, self.assignment[1], data.together(), count, seed)

    @property
    def sizes(self) -> np.ndarray:
        owners = self.assignment[1]
        return np.array([len(owners)]) if self.pooled else np.bincount(owners)

    @property
    def noise_levels(self) -> np.ndarray:
        sigma = self.partition.sigma if isinstance(self.partition, Noise) else 0
        return np.linspace(0, sigma, len(self.assignment[0]))

    @property
    def label_counts(self) -> pd.DataFrame:
        """Clients × classes."""
        (names, owners), data = self.assignment, self.dataset
        counts = np.bincount(
            owners * data.classes + data.y_train, minlength=len(names) * data.classes
        )
        classes = pd.Index(data.class_names, name="class")
        return NamedTable(counts.reshape(len(names), -1), pd.Index(names, name="client"), classes)

    def resolve(self, recipe: Recipe | None = None) -> Recipe:
        """The recipe, with what suits this data for the settings that it leaves open."""
        recipe = Recipe() if recipe is None else recipe
        if not isinstance(recipe, Recipe):
            raise InputError(f"recipe must be an fl.Recipe, not {type(recipe).__name__}")
        if sources.is_built_in(self.data):  # known unread, and about even
            known = sources.known(self.data)
            model = "cnn" if known.is_images else "ensemble"
            return recipe.resolved(
                model, "accuracy", known.train, self.clients or known.clients or 1
            )
        data = self.source
        model = {1: "ensemble", 3: "cnn"}.get(len(data.shape), "mlp")
        clients = self.clients or (1 if data.clients is None else len(encode(data.clients)[0]))
        return recipe.resolved(
            model, metrics.default_metric(data.y_train), len(data.y_train), clients
        )

    def specification(self) -> dict[str, Any]:
        """Built-in data goes by name, so that its records can be read without it."""
        named = sources.is_built_in(self.data)
        data = sources.specification(self.data) if named else self.source.digest
        whole = {"data": data, "partition": describe(self.partition)}
        whole |= {"clients": describe(self.clients), "seed": describe(self.seed)}
        classes = sources.known(self.data).classes if named else self.source.classes
        if isinstance(self._split, Labels) and self.seed and (self.clients or 0) < classes:
            whole["revision"] = 2  # the seed draws who holds what
        if self.validation:
            whole["validation"] = named or digest(describe([self.dataset.digest, self.test_owners]))
        if self.attack:
            whole["attack"] = describe(self.attack)
        return whole | ({"pooled": True} if self.pooled else {})

    def __str__(self) -> str:
        clients = f"{self.clients:,} clients" if self.clients else "its own clients"
        split = "" if isinstance(self.partition, ById) else f"{self.partition}; "
        ways = "".join(f"; {name}" for name in ("validation", "pooled") if getattr(self, name))
        ways += f"; attack {self.attack}" if self.attack else ""
        return f"{sources.name_of(self.data)}; {split}{clients}; seed {self.seed}{ways}"

    def _repr_html_(self) -> str:
        parts = (self.dataset.summary, self.label_counts) if sources.is_at_hand(self.data) else ()
        return as_html(f"Federation: {self}", *parts, max_rows=12, max_cols=20)
