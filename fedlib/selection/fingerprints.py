"""What ten rounds of FedAvg reveal about a federation, without a look at any client's data.

After Xu et al., "An Important Thing To Do Before Federated Training".
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlib.algorithms import FedAvg
from fedlib.algorithms.context import Snapshot, Upload
from fedlib.data.dataset import Dataset
from fedlib.data.federation import Federation
from fedlib.data.holdout import stratified
from fedlib.display import as_html
from fedlib.engine import hardware, scoring
from fedlib.engine.randomness import Draw, random_stream
from fedlib.engine.replica import Replica
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation
from fedlib.errors import InputError, check_count
from fedlib.memory import check_memory
from fedlib.partition import IID
from fedlib.recipe import Recipe
from fedlib.runs import loop
from fedlib.sweeps import jobs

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
    replay: bool | None = None,
    progress: bool = True,
) -> Fingerprint:
    """Run FedAvg, then score size-weighted averages of the last round's client models.

    The last round trains every client, or a sample of 20. Each subset size gets all its subsets,
    or `max_subsets` distinct ones, scored on `holdout` class-stratified test samples.
    """
    job = FingerprintJob(
        federation.reread(), recipe or Recipe(), rounds, max_subsets, seed, holdout
    )
    return job.measure(job.simulation(Resources(device, replay=replay)), None, progress)


def resolve_plainly(federation: Federation, recipe: Recipe | None) -> Recipe:
    """A fingerprint averages whole models, so a table with no model named gets the MLP."""
    resolved = federation.resolve(recipe)
    if not resolved.is_folded:
        return resolved
    if "model" in resolved.given:
        raise InputError(f"{resolved.model_name} has no fingerprint; use search, or another model")
    return federation.resolve(dataclasses.replace(resolved, model="mlp"))


@dataclass(frozen=True)
class FingerprintJob(jobs.AnyJob):
    """The arguments of `fingerprint`, for a sweep.

    The paper takes the likeliest class, so where an outcome is rare all its subsets score alike.
    `by_prior` chooses the class as a run does, and is how `recommend` sees a federation.
    """

    federation: Federation
    recipe: Recipe = Recipe()
    rounds: int = 10
    max_subsets: int = 100
    seed: int = 0
    holdout: int = 1000
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)
    by_prior: bool = field(default=False, kw_only=True)
    algorithm = FedAvg()

    def resolved_recipe(self) -> Recipe:
        return resolve_plainly(self.federation, self.recipe)

    def specification(self) -> dict[str, Any]:
        settings = {name: int(getattr(self, name)) for name in ("rounds", "max_subsets", "holdout")}
        whole = super().specification()
        whole.pop("decision", None)
        if self.by_prior and self.resolved_recipe().metric != "accuracy":
            settings["by_prior"] = True
        return whole | {"fingerprint": settings | {"revision": REVISION}}

    def simulation(self, resources: Resources) -> Simulation:
        check_count("rounds", self.rounds)
        recipe = self.resolved_recipe()
        recipe = dataclasses.replace(
            recipe,
            rounds=max(self.rounds, recipe.rounds),  # or a schedule would end before it does
            score_every=1,
            metric="accuracy" if recipe.metric == "accuracy" else "balanced_accuracy",
        )
        return Simulation(
            self.federation, self.algorithm, recipe, self.seed, resources, by_prior=self.by_prior
        )

    def work(self, simulation: Simulation, path: Path, result: jobs.Record, progress: bool) -> None:
        result["fingerprint"] = self.measure(simulation, path, progress).to_json()

    def columns(self, record: jobs.Record) -> dict[str, Any]:
        return {"fingerprint": Fingerprint.from_json(record["fingerprint"])}

    def measure(self, simulation: Simulation, path: Path | None, progress: bool) -> Fingerprint:
        sizes = simulation.sizes
        _check_settings(len(sizes), self.max_subsets, self.holdout)
        cohort = min(len(sizes), MOST_CLIENTS)
        models: dict[int, Snapshot] = {}

        def keep(client: int, upload: Upload) -> None:
            models[client] = Snapshot(upload.weights, upload.buffers)

        with simulation:
            tested = _held_out(simulation, self.holdout, cohort)
            if path:
                loop.resume(simulation, path, self.rounds - 1, from_shorter=False)
            save_after = jobs.SAVE_AFTER_SECONDS
            loop.run_rounds(simulation, self.rounds - 1, path, save_after, progress, tested, False)
            curve = [row[simulation.recipe.metric] for row in simulation.state.history]
            start = simulation.server.weights
            train_round(simulation, cohort, keep)
            return _summarise(simulation, models, sizes, start, curve, self.max_subsets, tested)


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
    if data.x_train.dtype == np.uint8:
        raise InputError("x must be floats, prepared as the deployment prepares its inputs")
    if data.class_names != tuple(map(str, range(data.classes))):
        raise InputError("y must hold the model's class numbers, with every one from 0 present")
    recipe = Recipe(model=model, precision="float32", standardise=False)
    scorer = Simulation(Federation(data, IID(), 1), FedAvg(), recipe, seed, Resources(device))
    with scorer as simulation:
        replica = Replica(simulation.model, simulation.device)

        def flatten(name: str, state: Mapping[str, Tensor]) -> Snapshot:
            try:
                replica.model.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(f"{name} does not fit the model: {error}") from error
            if not replica.weights.isfinite().all():
                raise InputError(f"{name} has NaN or infinite weights")
            return replica.snapshot()

        chosen = np.random.default_rng(seed).permutation(list(sent))[:MOST_CLIENTS].tolist()
        tested = _held_out(simulation, holdout, len(chosen))
        models = {index: flatten(f"the state of client {index}", sent[index]) for index in chosen}
        origin = None if start is None else flatten("start", start).weights
        return _summarise(simulation, models, np.array(sizes), origin, curve, max_subsets, tested)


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
    ranks = np.sort(rng.choice(total, min(total, most), replace=False))
    return [_subset_of_rank(rank, clients, size) for rank in ranks.tolist()]


def _subset_of_rank(rank: int, clients: int, size: int) -> tuple[int, ...]:
    """In the order of itertools.combinations, without listing those before it."""
    members: list[int] = []
    for client in range(clients):
        if len(members) == size:
            break
        with_it = math.comb(clients - client - 1, size - len(members) - 1)
        if rank < with_it:
            members.append(client)
        else:
            rank -= with_it
    return tuple(members)


def _check_settings(clients: int, max_subsets: int, holdout: int) -> None:
    check_count("clients, for a fingerprint,", clients, 2)
    check_count("max_subsets", max_subsets, 2)
    check_count("holdout", holdout)


def _held_out(simulation: Simulation, holdout: int, models: int) -> np.ndarray:
    needed = 2 * models * simulation.server.weights.nbytes
    free = hardware.free_memory(simulation.device)
    check_memory(f"keeping {models} models", needed, "use a smaller model", free)
    return stratified(simulation.federation.dataset.y_test, holdout, np.random.default_rng(0))


def _summarise(
    simulation: Simulation,
    models: dict[int, Snapshot],
    sizes: np.ndarray,
    start: Tensor | None,
    curve: Sequence[float],
    max_subsets: int,
    tested: np.ndarray,
) -> Fingerprint:
    clients = sorted(models)
    chosen = [
        subsets(len(clients), size + 1, max_subsets, simulation.seed)
        for size in range(len(clients))
    ]
    shares = np.zeros((sum(map(len, chosen)), len(clients)))
    for row, subset in zip(shares, (list(s) for of_size in chosen for s in of_size), strict=True):
        row[subset] = sizes[clients][subset] / sizes[clients][subset].sum()
    stacked = Snapshot(*map(torch.stack, zip(*(models[client] for client in clients), strict=True)))
    found = scoring.score_mixtures(simulation, stacked, shares, tested)
    scores = np.split(found.round(12), np.cumsum(list(map(len, chosen)))[:-1])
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
