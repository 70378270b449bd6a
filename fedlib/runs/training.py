"""The round loop, `train`, and the run that it returns."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import NamedTable, as_html, bar
from fedlib.engine import rounds, scoring
from fedlib.engine.replica import Replica
from fedlib.engine.simulation import Resources, Simulation
from fedlib.recipe import Recipe
from fedlib.runs import keys
from fedlib.runs.model import Model
from fedlib.store import checkpoints
from fedlib.store.files import check_writable

SAVING_SHARE = 0.1  # of the time, at most
UNSCORED = ("round", "train_loss", "seconds")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished run.

    history: a row a round, with the test `accuracy`, `balanced_accuracy` and `loss` (and `auc`
        where that is the metric), and the `train_loss`.
    clients: a row a client, with its sizes and the same metrics on its own test samples.
    model: what was scored, on the CPU in eval mode; `model[-1]` is the network itself.
    seconds: each round's training time.
    tested, answers: the test samples that have a client, and their log-probabilities.
    """

    federation: Federation
    algorithm: FedAvg
    recipe: Recipe
    seed: int
    history: pd.DataFrame
    seconds: np.ndarray
    model: Model
    clients: pd.DataFrame
    tested: np.ndarray
    answers: np.ndarray

    @property
    def metric(self) -> str:
        return self.federation.resolve(self.recipe).metric

    @property
    def score(self) -> float:
        """The metric's mean over the last five rounds."""
        return metrics.score(self.history[self.metric])

    @property
    def confusion(self) -> pd.DataFrame:
        """How many test samples of each class were given each answer."""
        data = self.federation.dataset
        pairs = data.y_test[self.tested] * data.classes + self.answers.argmax(1)
        counts = np.bincount(pairs, minlength=data.classes**2).reshape(data.classes, -1)
        return NamedTable(
            counts, *(pd.Index(data.class_names, name=n) for n in ("truth", "answer"))
        )

    def predict(self, x: Any, client: Any = None) -> np.ndarray:
        """The class names for raw rows, images or paths. A personalised run needs the `client`."""
        return self.model.predict(x, client)

    def predict_proba(self, x: Any, client: Any = None) -> np.ndarray:
        return self.model.predict_proba(x, client)

    def __repr__(self) -> str:
        return (
            f"{self.algorithm} on {self.federation}: {metrics.NAMES[self.metric]} "
            f"{self.history[self.metric].iloc[-1]:.1%} after {len(self.history)} rounds"
        )

    def _repr_html_(self) -> str:
        return as_html(repr(self), self.history.round(3), index=False, max_rows=6)


def resume(simulation: Simulation, path: Path, last: int, from_shorter: bool = True) -> None:
    """Go on from this run's checkpoint, or else from that of the same run with fewer rounds."""
    paths: Any = [path]
    fresh = simulation.using.fresh
    if (
        from_shorter
        and not fresh
        and not path.exists()
        and any(path.parent.glob(f"*{path.name[-20:]}"))
    ):
        work = (simulation.federation, simulation.algorithm, simulation.recipe, simulation.seed)
        paths = (path.with_stem(key) for key in keys.run_keys(*work))
    found = (checkpoints.load(path, simulation.device) for path in paths if path.exists())
    if (stored := next((c for c in found if c and len(c.history) <= last - fresh), None)) is None:
        return
    if stored.format == 1 and simulation.plan.channels_last:
        replica = Replica(simulation.model, simulation.device, packed=True)
        for name, flat in stored.tensors.items():
            if flat.shape == replica.weights.shape and not name.endswith("buffers"):
                stored.tensors[name] = torch.cat([view.flatten() for view in replica.views(flat)])
    simulation.state.restore(stored.tensors, stored.history)


def run_rounds(
    simulation: Simulation,
    last: int,
    path: Path | None = None,
    save_after: float = 0.0,
    progress: bool = True,
    tested: Any = slice(None),
    keep: bool = True,
) -> None:
    """Advance the state to this round. It is saved at the `path`, and to `keep`, at the end."""
    recipe, history = simulation.recipe, simulation.state.history
    if 0 < len(history) < last and len(history) % recipe.score_every:  # a shorter run's last round
        history[-1] = {name: history[-1][name] for name in UNSCORED}
    elif len(history) == last > 0 and recipe.metric not in history[-1]:
        history[-1] |= scoring.score(simulation, tested)
    next_save, name = time.monotonic() + save_after, simulation.algorithm.name
    with bar(None, name, progress, total=last, initial=len(history), unit="round") as shown:
        for round_ in range(len(history) + 1, last + 1):
            start = time.monotonic()
            loss = rounds.train_round(simulation)
            row = {"round": round_, "train_loss": loss, "seconds": time.monotonic() - start}
            if round_ == last or round_ % recipe.score_every == 0:
                row |= scoring.score(simulation, tested)
                text = f"{metrics.NAMES[recipe.metric]} {row[recipe.metric]:.1%}"
                shown.set_postfix_str(text, refresh=False)
            history.append(row)
            now = time.monotonic()
            if path and (now >= next_save or keep and round_ == last):
                checkpoints.save(path, checkpoints.Checkpoint(simulation.state.tensors(), history))
                next_save = now + max(save_after, (time.monotonic() - now) / SAVING_SHARE)
            shown.update()


def as_columns(history: list[dict[str, Any]]) -> dict[str, list[float]]:
    names = ("round", "accuracy", "balanced_accuracy", "auc", "loss", "train_loss", "seconds")
    present = [name for name in names if any(name in row for row in history)]
    return {name: [row.get(name, math.nan) for row in history] for name in present}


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
    stacked: bool | None = None,
    progress: bool = True,
) -> Run:
    """Train, and score on the test set after every round.

    With a `checkpoint` folder, the same call resumes where it was stopped, and one with more rounds
    goes on from there. `device` is a GPU if there is one. `lanes` limits the work done at once.
    `compile` is on for long GPU runs, and `stacked` for small models on a CPU.
    """
    algorithm, recipe = algorithms.resolve(algorithm), Recipe() if recipe is None else recipe
    federation, path = federation.reread(), None
    simulation = Simulation(
        federation, algorithm, recipe, seed, Resources(device, lanes, compile, stacked)
    )
    if checkpoint is not None:
        check_writable(Path(checkpoint))
        path = Path(
            checkpoint, f"{next(keys.run_keys(federation, algorithm, recipe, seed))}.checkpoint"
        )
    with simulation:
        if path:
            resume(simulation, path, recipe.rounds)
        run_rounds(simulation, recipe.rounds, path, progress=progress)
        history = pd.DataFrame(as_columns(simulation.state.history))
        seconds, model = history.pop("seconds").to_numpy(), scoring.trained_model(simulation)
        answers = scoring.answers_of_clients(simulation)
        clients = scoring.by_client(simulation, *answers)
    return Run(
        federation, algorithm, recipe, simulation.seed, history, seconds, model, clients, *answers
    )
