"""`train`, and the run that it returns."""

import dataclasses
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.data.dataset import as_samples
from fedlib.data.federation import Federation
from fedlib.display import as_html, bar
from fedlib.engine import REVISION, checkpoint
from fedlib.engine.feed import to_pixels
from fedlib.engine.probe import initial_model
from fedlib.engine.rounds import Batches, Resources, Simulation
from fedlib.identity import describe, digest
from fedlib.models import Network
from fedlib.recipe import Recipe

SCORED_ROUNDS = 5
SAVING_SHARE = 0.1  # of the time, at most


def score(accuracies: Any) -> float:
    """A run's score: its mean accuracy over the last five rounds."""
    return float(np.mean(list(accuracies)[-SCORED_ROUNDS:]))


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`history` has a row a round: test `accuracy` and `loss`, and `train_loss`.

    `model` is what was scored, on the CPU in eval mode. For images it reads N×C×H×W pixels in
    [0, 1], and `model[-1]` is the network itself. `seconds` is each round's training time.
    """

    federation: Federation
    algorithm: FedAvg
    recipe: Recipe
    seed: int
    history: pd.DataFrame
    seconds: np.ndarray
    model: nn.Module

    @property
    def score(self) -> float:
        return score(self.history["accuracy"])

    @torch.no_grad()
    def predict(self, x: Any) -> np.ndarray:
        """The class names for samples in the training data's form."""
        samples = torch.tensor(np.ascontiguousarray(as_samples("x", x)))
        batches = (to_pixels(batch).float().contiguous() for batch in samples.split(256))
        names = np.array(self.federation.dataset.class_names)
        return names[torch.cat([self.model(b).argmax(1) for b in batches]).numpy()]

    def __repr__(self) -> str:
        return (
            f"{self.algorithm} on {self.federation}: accuracy "
            f"{self.history['accuracy'].iloc[-1]:.1%} after {len(self.history)} rounds"
        )

    def _repr_html_(self) -> str:
        return as_html(repr(self), self.history.round(3), index=False, max_rows=6)


def specification(
    federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int
) -> dict[str, Any]:
    """Everything that decides a run's result, but for the bytes of built-in data."""
    # A user's model is known by what it builds, wherever its code and weights came from.
    own = not isinstance(recipe.network, Network)
    model = initial_model(recipe, federation.dataset, seed) if own else recipe.network
    return {
        "revision": [REVISION, algorithm.revision],
        "federation": federation.specification(),
        "algorithm": describe(algorithm),
        "recipe": describe(dataclasses.replace(recipe, model=model)),
        "seed": describe(seed),
    }


def key_of(federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int) -> str:
    work = digest(specification(federation, algorithm, recipe, seed))
    return f"{work}-{federation.dataset.digest[:8]}"


def run_rounds(
    simulation: Simulation,
    rounds: int,
    batches: Batches,
    path: Path | None = None,
    save_after: float = 0.0,
    progress: bool = True,
) -> Iterator[dict[str, Any]]:
    """The round loop, which yields a row a round. With a `path` it saves and resumes there."""
    history = checkpoint.restore(path, simulation) if path else []
    yield from history
    first_save = next_save = time.monotonic() + save_after
    name = simulation.algorithm.name
    with bar(None, name, progress, total=rounds, initial=len(history), unit="round") as shown:
        for round_ in range(len(history) + 1, rounds + 1):
            start = time.monotonic()
            train_loss = simulation.train_round()
            seconds = time.monotonic() - start
            accuracy, loss = simulation.score(batches)
            row = {"round": round_, "accuracy": accuracy, "loss": loss, "train_loss": train_loss}
            history.append(row | {"seconds": seconds})
            now = time.monotonic()
            if path and now >= (first_save if round_ == rounds else next_save):
                checkpoint.save(path, simulation, history)
                next_save = now + max(save_after, (time.monotonic() - now) / SAVING_SHARE)
            shown.set_postfix_str(f"accuracy {accuracy:.1%}", refresh=False)
            shown.update()
            yield history[-1]


def train(
    federation: Federation,
    algorithm: FedAvg | str = "fedavg",
    recipe: Recipe | None = None,
    seed: int = 0,
    *,
    checkpoint: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    lanes: int | None = None,
    compile: bool | None = None,
    progress: bool = True,
) -> Run:
    """Train, and score on the test set after every round.

    With a `checkpoint` folder, the same call resumes where it was stopped. `device` is a GPU if
    there is one. `lanes` limits the clients that train at once. `compile` is on for long GPU runs.
    """
    algorithm, recipe = algorithms.resolve(algorithm), Recipe() if recipe is None else recipe
    federation = dataclasses.replace(federation)  # reads its files again, if they have changed
    simulation = Simulation(federation, algorithm, recipe, seed, Resources(device, lanes, compile))
    path = None
    if checkpoint is not None:
        path = Path(checkpoint, f"{key_of(federation, algorithm, recipe, seed)}.checkpoint")
        path.parent.mkdir(parents=True, exist_ok=True)
    with simulation:
        rows = run_rounds(simulation, recipe.rounds, simulation.test_batches(), path, 0, progress)
        history = pd.DataFrame(list(rows))
        seconds = history.pop("seconds").to_numpy()
        return Run(federation, algorithm, recipe, seed, history, seconds, simulation.scored_model())
