"""`train`, and the run that it returns."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedlib import algorithms, metrics
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import NamedTable, as_html
from fedlib.engine import scoring, validation
from fedlib.engine.fast import trust
from fedlib.engine.plan import Resources
from fedlib.engine.replica import Replica
from fedlib.engine.simulation import Simulation
from fedlib.recipe import Recipe
from fedlib.runs import keys, loop
from fedlib.runs.model import Model
from fedlib.store.files import check_writable


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished run.

    recipe: as it was trained, with what the data decided filled in.
    history: a row a round, with the test `accuracy`, `balanced_accuracy` and `loss` (and `auc`
        where that is the metric), and the `train_loss`. The models for tables add the
        `validation_loss`, and their test columns are those of the best round so far.
    clients: a row a client, with its sizes and the same metrics on its own test samples.
    model: what was scored, on the CPU in eval mode; `model[-1]` is the network itself.
    seconds: each round's training time.
    tested, answers: the test samples that have a client, and their log-probabilities.
    unvouched: the classes that made it run step by step, since nobody vouched for them.
    out_of_fold: for the models of tables, each training row's log-probabilities by the member
        that held it out, or NaN if none did.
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
    unvouched: tuple[str, ...] = ()
    out_of_fold: np.ndarray | None = None

    @property
    def metric(self) -> str:
        return self.recipe.metric

    @property
    def score(self) -> float:
        """The metric's mean over the last five rounds, or its value in the round that was kept."""
        curve = self.history[self.metric]
        return metrics.score(curve.tail(1) if self.recipe.is_folded else curve)

    @property
    def confusion(self) -> pd.DataFrame:
        """How many test samples of each class were given each answer."""
        data = self.federation.dataset
        pairs = data.y_test[self.tested] * data.classes + metrics.decide(
            self.answers, self.model.prior
        )
        counts = np.bincount(pairs, minlength=data.classes**2).reshape(data.classes, -1)
        truth, answer = (pd.Index(data.class_names, name=name) for name in ("truth", "answer"))
        return NamedTable(counts, truth, answer)

    def predict(self, x: Any, client: Any = None) -> np.ndarray:
        """The class names for raw rows, images or paths. A personalised run needs the `client`."""
        return self.model.predict(x, client)

    def predict_proba(self, x: Any, client: Any = None) -> np.ndarray:
        return self.model.predict_proba(x, client)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return as_html(*self._lines(), self.history.round(3), index=False, max_rows=6)

    def _lines(self) -> list[str]:
        last = self.history[self.metric].iloc[-1]
        lines = [
            f"{self.algorithm} on {self.federation}: {metrics.NAMES[self.metric]} "
            f"{'unknown' if np.isnan(last) else f'{last:.1%}'} after {len(self.history)} rounds"
        ]
        if self.recipe.is_folded:
            best = validation.best_round(self.history.to_dict("records"))
            lines[0] += f", of which round {best} is kept"
        if isinstance(self.algorithm, algorithms.Private):
            spent = f"ε = {self.history['epsilon'].iloc[-1]:.3g} at δ = {self.algorithm.delta:g}"
            lines.append(f"{spent}, for the weights alone, and only while the seed is secret.")
        if self.unvouched:
            lines.append(
                f"Your own code ({', '.join(self.unvouched[:3])}) ran step by step, as written. "
                "It could be faster with replay=True; help(fl.train) says what that promises."
            )
        return lines


def train(
    federation: Federation,
    algorithm: FedAvg | str | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
    *,
    checkpoint: str | os.PathLike | None = None,
    device: str | torch.device | None = None,
    replay: bool | None = None,
    lanes: int | None = None,
    compile: bool | None = None,
    stacked: bool | None = None,
    progress: bool = True,
) -> Run:
    """Train, and score on the test set after every round.

    The `algorithm` is FedAvg unless given; the models for tables have a tuned FedAdam.
    With a `checkpoint` folder, the same call resumes where it was stopped, and one with more rounds
    goes on from there. `device` is a GPU if there is one. `lanes` limits the work done at once.
    `compile` is on for long GPU runs, and `stacked` for small models on a CPU.

    Your own model or hooks run step by step, one client at a time. `replay=True` promises that a
    step does the same tensor operations every time, and keeps nothing in Python; "Your own code" in
    docs/training.md has the whole promise. `replay=False` replays nothing.
    """
    federation = federation.reread()
    recipe = federation.resolve(recipe)
    algorithm = algorithms.resolve(algorithm or algorithms.default_for(federation, recipe))
    resources = Resources(device, lanes=lanes, compile=compile, stacked=stacked, replay=replay)
    simulation = Simulation(federation, algorithm, recipe, seed, resources)
    path = None
    if checkpoint is not None:
        check_writable(Path(checkpoint))
        key = next(keys.run_keys(federation, algorithm, recipe, seed))
        path = Path(checkpoint, f"{key}.checkpoint")
    with simulation:
        if path:
            loop.resume(simulation, path, recipe.rounds)
        loop.run_rounds(simulation, recipe.rounds, path, progress=progress)
        history = pd.DataFrame(loop.as_columns(simulation.state.history))
        seconds = history.pop("seconds").to_numpy()
        tested, predictions = scoring.predictions_of_clients(simulation)
        return Run(
            federation=federation,
            algorithm=algorithm,
            recipe=recipe,
            seed=simulation.seed,
            history=history,
            seconds=seconds,
            model=trained_model(simulation),
            clients=scoring.by_client(simulation, tested, predictions),
            tested=tested,
            answers=predictions,
            out_of_fold=validation.out_of_fold(simulation) if recipe.is_folded else None,
            unvouched=tuple(trust.unvouched(algorithm, simulation.model) if replay is None else ()),
        )


def trained_model(simulation: Simulation) -> Model:
    """The scored network, behind whatever was done to its test inputs."""
    data, clients = simulation.federation.dataset, simulation.client_half
    broadcast = simulation.server_half.for_scoring()
    replica = Replica(simulation.model, simulation.device)
    replica.load(*clients.model_of(None, broadcast))
    steps = [clients.test_transform(broadcast), simulation.feed.standardise]
    copies = [copy.deepcopy(step) for step in steps if step is not None]
    model = Model(*copies, replica.export()).cpu().eval()
    model.class_names = data.class_names
    model.prior = simulation.prior
    model.preparation = data.preparation
    model.integers = simulation.feed.x.dtype == torch.int64
    if simulation.personal:
        kept = clients.best if broadcast.is_best else clients.kept
        own = {index: simulation.personal.by_name(tensors) for index, tensors in kept.items()}
        model.has_shared = simulation.personal.only_offsets
        names = simulation.federation.assignment[0]
        model.personal = {str(name): own.get(index, {}) for index, name in enumerate(names)}
    return model
