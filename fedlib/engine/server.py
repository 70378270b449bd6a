"""The server's half of a round: it gives a broadcast, takes the uploads, and sees no sample."""

import math
import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.authorship import is_built_in, read_by_clients
from fedlib.algorithms.base import FedAvg, overrides, weighted_mean
from fedlib.algorithms.context import Server, Snapshot, Tensors, Upload, check_upload
from fedlib.engine.personal import Personal
from fedlib.engine.randomness import Draw, Generators, derived_seed, random_stream
from fedlib.engine.replica import Replica, check_flat, slices_of
from fedlib.errors import Diverged, InputError
from fedlib.recipe import Recipe


class Broadcast(NamedTuple):
    """All that the clients learn in a round."""

    round: int
    cohort: int  # how many clients train; in a private run, how many usually do
    cohort_samples: int | None  # a private run withholds both
    all_samples: int | None
    weights: Tensor
    buffers: Tensor
    counters: list[Tensor]
    state: Tensors
    is_best: bool = False  # these are the weights of the round that validation picked


def new_server(
    model: nn.Module, device: torch.device, recipe: Recipe, clients: int, shape: tuple[int, ...]
) -> Server:
    """The server of round 0, which either half can make for itself."""
    replica = Replica(model, device)
    weights, buffers = replica.snapshot()
    server = Server(weights, buffers, replica.counters(), recipe, clients, shape)
    server.slices = slices_of(replica.named)
    server.buffer_slices = slices_of(replica.named_buffers(floats=True))
    return server


class ServerHalf:
    """Of the clients it knows only their `names` and `sizes`."""

    def __init__(
        self,
        algorithm: FedAvg,
        server: Server,
        names: Sequence[object],
        sizes: np.ndarray,
        personal: Personal | None,
        seed: int,
    ) -> None:
        self.algorithm = algorithm
        self.server = server
        self.names = names
        self.sizes = sizes
        self.personal = personal
        self.seed = seed
        self.has_own_code = not is_built_in(algorithm)
        self.cohort: list[int] = []
        self.bytes_sent = 0  # in this round, down and up
        own = personal.take(server.snapshot, server.counters) if personal else {}
        self.personal_bytes = _bytes_in(own.values())
        self.personal_weight_bytes = own["weights"].nbytes if own else 0
        server.personal = len(own.get("weights", ()))
        self.has_forgers = False  # only a simulation knows
        self.best: Tensors = {}

    def draw_cohort(self, round_: int, size: int | None = None) -> np.ndarray:
        clients = len(self.sizes)
        size = size or self.server.recipe.cohort_size(clients)
        rng = random_stream(self.seed, Draw.COHORT, round_)
        return np.sort(rng.choice(clients, size, replace=False))

    def begin_round(self, size: int | None = None) -> Broadcast:
        """Choose the `cohort`, whose uploads `end_round` expects in that order."""
        self.server.round += 1
        self.server.logged = {}
        self.server.rng = random_stream(self.seed, Draw.SERVER_RNG, self.server.round)
        drawn = self.draw_cohort(self.server.round, size)
        if overrides(self.algorithm, "select"):
            drawn = self._select(drawn.tolist())
        # Longest first fills the lanes evenly, and a fixed order makes the sums repeatable.
        self.cohort = drawn[np.argsort(-self.sizes[drawn], kind="stable")].tolist()
        self.server.cohort = len(self.cohort)
        broadcast = self._broadcast(self.server.weights)
        self.bytes_sent = len(self.cohort) * self._size_of(broadcast, broadcast.state)
        return broadcast

    def end_round(self, uploads: Iterable[Upload]) -> float:
        """Move to the next global model, and return the training loss, unless that is withheld."""
        losses: list[Tensor] = []

        def received() -> Iterator[Upload]:
            for client, upload in zip(self.cohort, uploads, strict=True):
                losses.append(upload.loss)
                yield self._receive(upload._replace(client=client))

        generators = self._generators(Draw.SERVER)
        combined = self._combine(received(), generators)
        loss = self._training_loss(losses, combined)
        self._aggregate(combined, generators)
        if not self.server.weights.sum().isfinite():
            raise self.diverged("on the server")
        return loss

    def for_scoring(self) -> Broadcast:
        """The broadcast of the model that is scored, and handed to the user."""
        if self.best:
            return self._broadcast(self.best["weights"])._replace(is_best=True)
        return self.for_validation()

    def for_validation(self) -> Broadcast:
        if not overrides(self.algorithm, "scored"):
            return self._broadcast(self.server.weights)
        with self._generators(Draw.SCORING):
            weights = self.algorithm.scored(self.server)
        return self._broadcast(check_flat("scored", weights, self.server.weights))

    def diverged(self, where: str) -> Diverged:
        recipe = self.server.recipe
        remedy = f"lower learning_rate={recipe.learning_rate}"
        if recipe.momentum:
            remedy += " or momentum"
        if recipe.clip_norm is None:
            remedy += ", or set clip_norm"
        if self.has_forgers:
            remedy = "attackers scale their updates, so use fl.Robust with at least their share"
        return Diverged(
            f"{self.algorithm.name} diverged in round {self.server.round}, {where}; {remedy}"
        )

    def _training_loss(self, losses: list[Tensor], combined: Upload) -> float:
        """The mean by size of the finite losses. Only a `combine` can survive the others."""
        if not losses or self.algorithm.is_private:
            return math.nan
        values = torch.stack(losses).cpu().double().numpy()
        finite = np.isfinite(values)
        if not finite.all():
            survives = overrides(self.algorithm, "combine") and combined.weights.isfinite().all()
            if not survives:
                raise self.diverged(f"on client {self.names[self.cohort[finite.argmin()]]}")
        sizes = self.sizes[self.cohort][finite]
        return float(values[finite] @ (sizes / sizes.sum())) if finite.any() else math.nan

    def _select(self, drawn: list[int]) -> np.ndarray:
        self.server.cohort = len(drawn)
        with self._generators(Draw.COHORT):
            chosen = self.algorithm.select(self.server, drawn)
            return check_cohort(chosen, len(self.sizes))

    def _size_of(self, message: Broadcast | Upload, others: Tensors) -> int:
        model = [message.weights, message.buffers, *message.counters]
        return _bytes_in([*model, *others.values()]) - self.personal_bytes

    def _receive(self, upload: Upload) -> Upload:
        """Count its bytes, and fill in the weights that it leaves out."""
        self.bytes_sent += self._size_of(upload, upload.extras)
        if upload.indices is None:
            return upload
        # It has no personal weights to leave out of the count.
        self.bytes_sent += upload.indices.nbytes + self.personal_weight_bytes
        weights = self.server.weights.index_put((upload.indices,), upload.weights)
        return upload._replace(weights=weights, indices=None)

    def _broadcast(self, weights: Tensor) -> Broadcast:
        server = self.server
        broadcast = Broadcast(
            round=server.round,
            cohort=server.cohort,
            cohort_samples=int(self.sizes[self.cohort].sum()),
            all_samples=int(self.sizes.sum()),
            weights=weights,
            buffers=server.buffers,
            counters=server.counters,
            state=read_by_clients(self.algorithm, server.state),
        )
        if not self.algorithm.is_private:
            return broadcast
        # The true values would tell who joined, and make one client's update depend on the others.
        usual = server.recipe.cohort_size(server.clients)
        return broadcast._replace(cohort=usual, cohort_samples=None, all_samples=None)

    def _combine(self, uploads: Iterator[Upload], generators: Generators) -> Upload:
        """The seam on the uploads' way: they are summed as they come, or all seen at once."""
        if not self.cohort or not overrides(self.algorithm, "combine"):
            # Rounding a float32 sum of thousands would let one client move it by more than a clip.
            dtype = torch.float64 if self.algorithm.is_private else None
            return weighted_mean(self.server, uploads, int(self.sizes[self.cohort].sum()), dtype)
        everyone = list(uploads)  # before taking the generators, which the clients need too
        with generators:
            combined = self.algorithm.combine(self.server, everyone)
        return check_upload("combine", combined, self.server)

    def _aggregate(self, combined: Upload, generators: Generators) -> None:
        server, personal = self.server, self.personal
        unsent = personal.take(server.snapshot, server.counters) if personal else {}

        def shared_part(model: Snapshot, counters: list[Tensor]) -> tuple[Snapshot, list[Tensor]]:
            return personal.put(unsent, model, counters) if personal else (model, counters)

        mean = Snapshot(combined.weights, combined.buffers)
        mean, server.counters = shared_part(mean, combined.counters)
        server.buffers = mean.buffers
        with generators:
            weights = self.algorithm.aggregate(server, mean.weights, combined.extras)
        model = Snapshot(check_flat("aggregate", weights, mean.weights), server.buffers)
        server.weights, server.buffers = shared_part(model, server.counters)[0]

    def _generators(self, purpose: Draw) -> Generators:
        seed = derived_seed(self.seed, purpose, self.server.round)
        return Generators(self.server.weights.device, seed, self.has_own_code)


def _bytes_in(values: Iterable[Tensor]) -> int:
    """Single numbers, such as a count of steps, are left out."""
    return sum(value.nbytes for value in values if getattr(value, "ndim", 0))


def check_cohort(chosen: Iterable[int], clients: int) -> np.ndarray:
    """What `select` returned, in order."""
    try:
        listed = list(chosen.tolist() if isinstance(chosen, Tensor | np.ndarray) else chosen)
        cohort = [operator.index(client) for client in listed if not isinstance(client, bool)]
    except TypeError as error:
        raise InputError(f"`select` must return a list of clients' numbers: {error}") from error
    if len(set(cohort).intersection(range(clients))) < len(listed):
        raise InputError(
            f"`select` must return distinct clients from 0 to {clients - 1}, "
            f"not {reprlib.repr(listed)}"
        )
    return np.array(sorted(cohort), int)
