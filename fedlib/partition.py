"""Ways to share samples among clients. Every sample goes to exactly one client.

Dirichlet, Labels, Quantity and Noise follow Li, Diao, Chen and He, "Federated Learning on
Non-IID Data Silos: An Experimental Study" (NIID-Bench).
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data.labels import as_column, encode, rows_of_each
from fedlib.errors import InputError, check_count, check_number
from fedlib.specs import build

Rng = np.random.Generator
TURNS_AT_ONCE = 512


@dataclass(frozen=True)
class Partition:
    """Subclass this, with `owners`, for a split of your own."""

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        """The client, from 0, of each sample."""
        raise NotImplementedError

    def __str__(self) -> str:
        fields = [(f, getattr(self, f.name)) for f in dataclasses.fields(self)]
        shown = [str(value) for _, value in fields[:1]]
        shown += [f"{f.name}={value}" for f, value in fields[1:] if value != f.default]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True)
class IID(Partition):
    """Equal random shares."""

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        return rng.permutation(np.arange(len(labels)) % clients)


@dataclass(frozen=True)
class _Redrawn(Partition):
    """A split that is drawn again until every client has `min_size` samples."""

    beta: float = 0.5
    min_size: int = 10

    def __post_init__(self) -> None:
        check_number("beta", self.beta, "(0, inf)")
        check_count("min_size", self.min_size)

    def _first_to_fit(
        self, draw: Callable[[], np.ndarray], samples: int, clients: int, attempts: int
    ) -> np.ndarray:
        goal = f"{clients} clients {self.min_size} samples each"
        remedy = "lower clients or min_size"
        if clients * self.min_size > samples:
            raise InputError(f"{self}: {samples:,} samples cannot give {goal}; {remedy}")
        for _ in range(attempts):
            counts = draw()
            if counts.sum(0).min() >= self.min_size:
                return counts
        raise InputError(f"{self}: none of {attempts:,} draws gave {goal}; raise beta, or {remedy}")


@dataclass(frozen=True)
class Dirichlet(_Redrawn):
    """Each class is shared out by a draw from Dir(beta); a smaller beta is more skewed.

    A client that already holds an even share of the data gets no further class.
    """

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        totals = np.bincount(labels)

        def draw() -> np.ndarray:
            counts = np.zeros((len(totals), clients), int)
            sizes = np.zeros(clients, int)
            for label, shares in enumerate(rng.dirichlet([self.beta] * clients, len(totals))):
                shares *= sizes < len(labels) / clients
                if not shares.any():
                    return np.zeros_like(counts)  # a draw that cannot fit
                counts[label] = _cut(shares / shares.sum(), totals[label])
                sizes += counts[label]
            return counts

        return _deal(labels, self._first_to_fit(draw, len(labels), clients, attempts=1000), rng)


@dataclass(frozen=True)
class Quantity(_Redrawn):
    """Clients' sizes are drawn from Dir(beta); their samples are IID."""

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        def draw() -> np.ndarray:
            return _cut(rng.dirichlet(np.full(clients, self.beta)), len(labels))[None]

        attempts = max(1000, 500_000 // (clients + 10))
        counts = self._first_to_fit(draw, len(labels), clients, attempts)
        return _deal(np.zeros_like(labels), counts, rng)  # as if all were of one class


@dataclass(frozen=True)
class ClientDirichlet(Partition):
    """Equal sizes; each client draws its samples by its own class prior from Dir(beta)."""

    beta: float = 0.5

    def __post_init__(self) -> None:
        check_number("beta", self.beta, "(0, inf)")

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        left = np.bincount(labels)
        priors = rng.dirichlet([self.beta] * len(left), clients)
        counts = np.zeros((len(left), clients), int)
        # Clients take turns to pick a class. When one asks for a class that has run out, the
        # turns that remain are drawn again without it.
        turns = IID().owners(labels, clients, rng)
        while len(turns):
            picks = _pick_until_refused(turns, priors, left, rng)
            np.add.at(counts, (picks, turns[: len(picks)]), 1)
            left -= np.bincount(picks, minlength=len(left))
            turns = turns[len(picks) :]
        return _deal(labels, counts, rng)


@dataclass(frozen=True)
class Labels(Partition):
    """Each client holds k classes, and each class is split evenly among its holders."""

    k: int = 2

    def __post_init__(self) -> None:
        check_count("k", self.k)

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        totals = np.bincount(labels)
        classes = len(totals)
        if self.k > classes:
            raise InputError(f"{self}: the data has only {classes} classes; lower k")
        if self.k * clients < classes:
            raise InputError(
                f"{self}: {clients} clients cannot hold all {classes} classes; raise k or clients"
            )
        # Dealing the classes round first leaves none without a holder.
        turns = np.arange(max(clients, classes))
        preference = rng.random((classes, clients))
        # With fewer clients than classes the order decides who holds what. Seed 0 keeps it.
        drawn = clients < classes and rng.bit_generator.seed_seq.entropy  # type: ignore[attr-defined]
        order = rng.permutation(classes) if drawn else np.arange(classes)
        preference[order[turns % classes], turns % clients] = -1
        holds = preference.argsort(0, kind="stable").argsort(0) < self.k
        if (holds.sum(1) > totals).any():
            raise InputError(f"{self}: a class has fewer samples than holders; lower k or clients")
        counts = np.zeros((classes, clients), int)
        for label, holders in enumerate(holds):
            counts[label, holders] = np.bincount(np.arange(totals[label]) % holders.sum())
        return _deal(labels, counts, rng)


@dataclass(frozen=True)
class Noise(Partition):
    """On top of `split`, client i of K sees Gaussian noise of deviation sigma·i/(K − 1).

    It is added to [0, 1] pixels, afresh on every read. Test samples take the K levels in turn.
    """

    sigma: float = 0.1
    split: Partition = IID()

    def __post_init__(self) -> None:
        check_number("sigma", self.sigma, "[0, inf)")
        if not isinstance(self.split, Partition) or isinstance(self.split, Noise):
            raise InputError(f"Noise goes on top of a split without noise, not {self.split!r}")

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        return self.split.owners(labels, clients, rng)


@dataclass(frozen=True, repr=False)
class ById(Partition):
    """Each training sample's client is given: by `ids`, or else by the data's own clients."""

    ids: Any = None

    def __post_init__(self) -> None:
        if self.ids is not None:
            object.__setattr__(self, "ids", tuple(as_column("ids", self.ids).tolist()))

    def owners(self, labels: np.ndarray, clients: int, rng: Rng) -> np.ndarray:
        return encode(np.array(self.ids))[1]

    def __repr__(self) -> str:
        return "ById()" if self.ids is None else f"ById({len(set(self.ids))} clients)"

    __str__ = __repr__


BY_NAME: dict[str, Callable[..., Partition]] = {
    "iid": IID,
    "dirichlet": Dirichlet,
    "client-dirichlet": ClientDirichlet,
    "labels": Labels,
    "quantity": Quantity,
    "noise": Noise,
    "by-id": ById,
}


def parse(text: str) -> Partition:
    """A split as typed on the command line: "labels:2", or "dirichlet:0.5+noise:0.1"."""
    parts = [build(part, BY_NAME, "split") for part in text.split("+")]
    parts.sort(key=lambda part: isinstance(part, Noise))
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 2 or not isinstance(parts[1], Noise):
        raise InputError(f"split {text!r}: only noise can be added to another split")
    return dataclasses.replace(parts[1], split=parts[0])


def _pick_until_refused(
    turns: np.ndarray, priors: np.ndarray, left: np.ndarray, rng: Rng
) -> np.ndarray:
    """The class that each turn's client picks, up to the first pick that has no sample `left`."""
    in_stock = np.flatnonzero(left)
    weights = priors[:, in_stock]
    weights[weights.sum(1) < 1e-300] = 1  # a client whose classes are all gone takes any
    edges = weights.cumsum(1)
    edges /= edges[:, -1:]
    draws = rng.random(len(turns))
    picks = []
    for start in range(0, len(turns), TURNS_AT_ONCE):
        block = slice(start, start + TURNS_AT_ONCE)
        wanted = in_stock[(edges[turns[block]] <= draws[block, None]).sum(1)]
        asked_before = pd.Series(wanted).groupby(wanted).cumcount().to_numpy()
        refused = np.flatnonzero(asked_before >= left[wanted])
        if len(refused):
            picks.append(wanted[: refused[0]])
            break
        picks.append(wanted)
        left = left - np.bincount(wanted, minlength=len(left))
    return np.concatenate(picks)


def _cut(shares: np.ndarray, total: int) -> np.ndarray:
    edges = (shares.cumsum()[:-1] * total).astype(int)
    return np.diff(edges, prepend=0, append=total)


def _deal(labels: np.ndarray, counts: np.ndarray, rng: Rng) -> np.ndarray:
    """Owners at random, such that client k gets counts[c, k] samples of class c."""
    owners = np.empty(len(labels), np.int64)
    for rows, row in zip(rows_of_each(labels, len(counts)), counts, strict=True):
        owners[rows] = rng.permutation(np.repeat(np.arange(len(row)), row))
    return owners
