"""The loop over rounds: training, scoring, and the checkpoints that let it be stopped."""

import math
import time
from pathlib import Path

import torch

from fedlib import metrics
from fedlib.algorithms.context import USUAL_COLUMNS
from fedlib.display import bar
from fedlib.engine import rounds, scoring, validation
from fedlib.engine.replica import Replica
from fedlib.engine.simulation import Simulation
from fedlib.engine.state import History
from fedlib.runs import keys
from fedlib.store import checkpoints
from fedlib.store.checkpoints import Checkpoint

SAVING_SHARE = 0.1  # of the time, at most
SCORES = (*metrics.NAMES, "loss")


def resume(simulation: Simulation, path: Path, last: int, from_shorter: bool = True) -> None:
    """Go on from this run's checkpoint, or else from that of the same run with fewer rounds."""
    fresh = simulation.resources.fresh
    paths = [path]
    if from_shorter and not fresh and not path.exists() and _has_kin(path):
        work = (simulation.federation, simulation.algorithm, simulation.recipe, simulation.seed)
        paths = [path.with_stem(key) for key in keys.run_keys(*work)]
    most = last - 1 if fresh else last
    for other in filter(Path.exists, paths):
        stored = checkpoints.load(other, simulation.device)
        if stored and len(stored.history) <= most:
            if stored.format == 1 and simulation.plan.channels_last:
                _unpack_weights(stored, simulation)
            simulation.state.restore(stored.tensors, stored.history)
            return


def run_rounds(
    simulation: Simulation,
    last: int,
    path: Path | None = None,
    save_after: float = 0.0,
    progress: bool = True,
    tested: scoring.Rows = scoring.EVERY_ROW,
    keep: bool = True,
) -> None:
    """Advance the state to this round. It is saved at the `path`, and to `keep`, at the end."""
    recipe, history = simulation.recipe, simulation.state.history

    def is_over() -> bool:
        return len(history) >= last or validation.has_stalled(history, recipe.patience)

    if not is_over() and len(history) % recipe.score_every:  # a shorter run's last round
        history[-1] = {name: value for name, value in history[-1].items() if name not in SCORES}
    elif history and is_over() and recipe.metric not in history[-1]:
        history[-1] |= scoring.score(simulation, tested)
    next_save = time.monotonic() + save_after
    title = simulation.algorithm.name + (", step by step" if simulation.plan.as_written else "")
    with bar(None, title, progress, total=last, initial=len(history), unit="round") as shown:
        while not is_over():
            start = time.monotonic()
            loss = rounds.train_round(simulation)
            round_ = len(history) + 1
            row = {"round": round_, "train_loss": loss, "seconds": time.monotonic() - start}
            row["megabytes"] = _megabytes_so_far(history) + simulation.server_half.bytes_sent / 1e6
            if recipe.is_folded:
                row[validation.COLUMN] = validation.validate(simulation)
            history.append(row)
            if is_over() or round_ % recipe.score_every == 0:
                row |= _scores(simulation, tested)
                text = f"{metrics.NAMES[recipe.metric]} {row[recipe.metric]:.1%}"
                shown.set_postfix_str(text, refresh=False)
            row |= simulation.server.logged or {}
            now = time.monotonic()
            if path and (now >= next_save or keep and is_over()):
                checkpoints.save(path, Checkpoint(simulation.state.tensors(), history))
                next_save = now + max(save_after, (time.monotonic() - now) / SAVING_SHARE)
            shown.update()


def as_columns(history: History) -> dict[str, list[float]]:
    names = dict.fromkeys([*USUAL_COLUMNS, *(name for row in history for name in row)])
    present = [name for name in names if any(name in row for row in history)]
    return {name: [row.get(name, math.nan) for row in history] for name in present}


def _megabytes_so_far(history: History) -> float:
    """Not known after a checkpoint whose rounds were not counted."""
    return history[-1].get("megabytes", math.nan) if history else 0.0


def _scores(simulation: Simulation, tested: scoring.Rows) -> dict[str, float]:
    """While an earlier round stays the best, its scores stand."""
    history = simulation.state.history
    if best := validation.best_round(history):
        for row in history[best - 1 :]:
            if "loss" in row:
                return {name: row[name] for name in SCORES if name in row}
    return scoring.score(simulation, tested)


def _has_kin(path: Path) -> bool:
    """Whether its folder has a checkpoint of the same data, whose digest ends the name."""
    return any(path.parent.glob(f"*-{path.name.rpartition('-')[2]}"))


def _unpack_weights(stored: Checkpoint, simulation: Simulation) -> None:
    """Format 1 held a convolution's weights channels-last."""
    replica = Replica(simulation.model, simulation.device, packed=True)
    for name, flat in stored.tensors.items():
        if flat.shape == replica.weights.shape and not name.endswith("buffers"):
            stored.tensors[name] = torch.cat([view.flatten() for view in replica.views(flat)])
