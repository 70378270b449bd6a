"""What ten rounds of FedAvg reveal about a federation, without a look at any client's data.

After Xu et al., "An Important Thing To Do Before Federated Training".
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlib.algorithms import FedAvg
from fedlib.data.dataset import Dataset, stratified
from fedlib.data.federation import Federation
from fedlib.display import as_html
from fedlib.engine import hardware
from fedlib.engine.feed import Draw, random_stream
from fedlib.engine.rounds import Batches, Resources, Simulation
from fedlib.engine.training import run_rounds
from fedlib.errors import InputError, check_count, check_memory
from fedlib.partition import IID
from fedlib.recipe import Recipe
from fedlib.replica import Replica, Snapshot

REVISION = 1
MOST_CLIENTS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Fingerprint:
    """Entry ℓ − 1 of `variances`, `means` and `losses` is about the averages of ℓ clients."""

    variances: np.ndarray  # of their accuracies: the paper's U
    means: np.ndarray  # of their accuracies
    losses: np.ndarray  # the mean of their losses
    curve: np.ndarray  # FedAvg's accuracy in each round before the last
    agreement: float | None  # the mean cosine between two clients' updates
    sizes: np.ndarray  # of all clients, as the server knows them for its weights
    classes: int

    def to_json(self) -> dict[str, Any]:
        def short(value: Any) -> Any:
            if isinstance(value, list):
                return [short(item) for item in value]
            return float(f"{value:.6g}") if isinstance(value, float) else value

        return {name: short(np.asarray(value).tolist()) for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Fingerprint":
        arrays: Any = {k: np.array(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**arrays)

    def to_frame(self) -> pd.DataFrame:
        index = pd.RangeIndex(1, len(self.means) + 1, name="subset size")
        columns = {"variance": self.variances, "mean accuracy": self.means, "loss": self.losses}
        return pd.DataFrame(columns, index)

    def __repr__(self) -> str:
        variances = ", ".join(f"{variance:.2g}" for variance in self.variances)
        return f"Fingerprint({len(self.sizes):,} clients; variances {variances})"

    def _repr_html_(self) -> str:
        title = f"Fingerprint of {len(self.sizes):,} clients"
        return as_html(title, self.to_frame(), max_rows=10, float_format="{:.3g}".format)


def fingerprint(
    federation: Federation,
    recipe: Recipe | None = None,
    rounds: int = 10,
    max_subsets: int = 100,
    seed: int = 0,
    *,
    holdout: int = 1000,
    device: str | None = None,
    progress: bool = True,
) -> Fingerprint:
    """Run FedAvg, then score size-weighted averages of the last round's client models.

    The last round trains every client, or a sample of 20. Each subset size gets all its subsets,
    or `max_subsets` distinct ones, scored on `holdout` class-stratified test samples.
    """
    federation, recipe = dataclasses.replace(federation), Recipe() if recipe is None else recipe
    simulation = Simulation(federation, FedAvg(), recipe, seed, Resources(device))
    return measure(simulation, rounds, max_subsets, holdout, progress=progress)


def measure(
    simulation: Simulation,
    rounds: int,
    max_subsets: int,
    holdout: int,
    path: Path | None = None,
    save_after: float = 0.0,
    progress: bool = True,
) -> Fingerprint:
    check_count("rounds", rounds)
    sizes = simulation.sizes
    _check_settings(len(sizes), max_subsets, holdout)
    # A schedule that ends before the fingerprint does would stop or reverse the training.
    if simulation.recipe.rounds < rounds:
        simulation.recipe = dataclasses.replace(simulation.recipe, rounds=rounds)
    with simulation:
        batches = _held_out(simulation, holdout, min(len(sizes), MOST_CLIENTS))
        rows = run_rounds(simulation, rounds - 1, batches, path, save_after, progress)
        curve = [row["accuracy"] for row in rows]
        start, models = simulation.server.weights, dict[int, Snapshot]()
        simulation.train_round(min(len(sizes), MOST_CLIENTS), models.__setitem__)
        return _summarise(simulation, models, sizes, start, curve, max_subsets, batches)


def fingerprint_from_states(
    model: torch.nn.Module,
    states: Sequence[Mapping[str, Tensor] | None],
    sizes: Sequence[int],
    x: Any,
    y: Any,
    *,
    start: Mapping[str, Tensor] | None = None,
    curve: Sequence[float] = (),
    max_subsets: int = 100,
    holdout: int = 1000,
    seed: int = 0,
    device: str | None = None,
) -> Fingerprint:
    """The fingerprint of a deployment, from its clients' state dicts after round ten.

    A client that sat that round out has a size, and None for a state. `x` and `y` are the
    server's held-out samples, as floats that `model` reads, and their class numbers. `start`, the
    global state that the round began from, and `curve`, the accuracies of the rounds before it,
    sharpen a recommendation.
    """
    if len(states) != len(sizes):
        raise InputError(f"there are {len(states)} states but {len(sizes)} sizes")
    sent = {index: state for index, state in enumerate(states) if state is not None}
    _check_settings(len(sent), max_subsets, holdout)
    for index, size in enumerate(sizes):
        check_count(f"the size of client {index}", size)
    data = Dataset(x, y, x, y)
    if data.is_images:
        raise InputError("x must be floats, prepared as the deployment prepares its inputs")
    if data.class_names != tuple(map(str, range(data.classes))):
        raise InputError("y must hold the model's class numbers, with every one from 0 present")
    scorer = Federation(data, IID(), 1), FedAvg(), Recipe(model=model, precision="float32")
    with Simulation(*scorer, seed, Resources(device)) as simulation:
        replica = Replica(simulation.model, simulation.device, simulation.plan.channels_last)

        def flatten(name: str, state: Mapping[str, Tensor]) -> Snapshot:
            try:
                replica.model.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(f"{name} does not fit the model: {error}") from error
            weights, buffers = replica.snapshot()
            if not weights.isfinite().all():
                raise InputError(f"{name} has NaN or infinite weights")
            return Snapshot(weights.clone(), buffers)

        chosen = np.random.default_rng(seed).permutation(list(sent))[:MOST_CLIENTS].tolist()
        batches = _held_out(simulation, holdout, len(chosen))
        models = {index: flatten(f"the state of client {index}", sent[index]) for index in chosen}
        origin = None if start is None else flatten("start", start).weights
        return _summarise(simulation, models, np.array(sizes), origin, curve, max_subsets, batches)


def similarity(a: Fingerprint | Any, b: Fingerprint | Any) -> float:
    """The paper's d: the cosine between two U, cut to the shorter one's length."""
    first, second = (np.asarray(getattr(side, "variances", side), float) for side in (a, b))
    length = min(len(first), len(second))
    first, second = first[:length], second[:length]
    if not first.any() or not second.any():
        raise InputError("a fingerprint is all zeros and has no direction: its clients score alike")
    return float(first @ second / np.sqrt((first @ first) * (second @ second)))


def subsets(clients: int, size: int, most: int, seed: int) -> list[tuple[int, ...]]:
    """All subsets of this size, or `most` distinct ones."""
    total, rng = math.comb(clients, size), random_stream(seed, Draw.SUBSETS, size)
    wanted = np.zeros(total, bool)
    wanted[rng.choice(total, min(total, most), replace=False)] = True
    return list(itertools.compress(itertools.combinations(range(clients), size), wanted.tolist()))


def _check_settings(clients: int, max_subsets: int, holdout: int) -> None:
    check_count("clients, for a fingerprint,", clients, 2)
    check_count("max_subsets", max_subsets, 2)
    check_count("holdout", holdout)


def _held_out(simulation: Simulation, holdout: int, models: int) -> Batches:
    needed, free = 2 * models * simulation.server.weights.nbytes, hardware.free_memory
    check_memory(f"keeping {models} models", needed, free(simulation.device), "use a smaller model")
    labels = simulation.federation.dataset.y_test
    return simulation.test_batches(stratified(labels, holdout, np.random.default_rng(0)))


def _summarise(
    simulation: Simulation,
    models: dict[int, Snapshot],
    sizes: np.ndarray,
    start: Tensor | None,
    curve: Sequence[float],
    max_subsets: int,
    batches: Batches,
) -> Fingerprint:
    clients = sorted(models)

    def average(subset: tuple[int, ...]) -> Snapshot:
        if simulation.using.cancel.is_set():
            raise KeyboardInterrupt
        members = [clients[position] for position in subset]
        mean = Snapshot(*map(torch.zeros_like, models[members[0]]))
        for member in members:
            for total, part in zip(mean, models[member], strict=True):
                total.add_(part, alpha=sizes[member] / sizes[members].sum())
        return mean

    scores = []
    for size in range(1, len(clients) + 1):
        chosen = subsets(len(clients), size, max_subsets, simulation.seed)
        scores.append(simulation.score_each([partial(average, s) for s in chosen], batches))
    agreement = None
    if start is not None:
        updates = (models[client].weights - start for client in clients)
        directions = (torch.nn.functional.normalize(update, dim=0) for update in updates)
        total = sum(directions, torch.zeros_like(start)).double().square().sum().item()
        agreement = (total - len(clients)) / (len(clients) * (len(clients) - 1))
    return Fingerprint(
        # Centring on one member makes equal accuracies give exactly zero.
        variances=np.array([np.var(s[:, 0] - s[0, 0]) for s in scores]),
        means=np.array([s[:, 0].mean() for s in scores]),
        losses=np.array([s[:, 1].mean() for s in scores]),
        curve=np.array(curve, float),
        agreement=agreement,
        sizes=sizes,
        classes=simulation.federation.dataset.classes,
    )
