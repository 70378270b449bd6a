"""Training into a folder that holds a run's checkpoint first, and then the saved run."""

import shutil
from pathlib import Path

from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.recipe import Recipe
from fedlib.runs import keys, saving
from fedlib.runs.training import Run, train

Work = tuple[Federation, FedAvg, Recipe, int]


def usual_folders(work: Work) -> dict[str, Path]:
    """By key: this run's folder, and then those of the shorter runs that it can go on from."""
    _, algorithm, _, _ = work
    return {key: Path("runs", f"{algorithm.name}-{key}") for key in keys.run_keys(*work)}


def choose(work: Work, given: Path | None) -> Path:
    """The given folder, or else the usual one, provided that it holds no other run."""
    folder = given or next(iter(usual_folders(work).values()))
    saving.check_free(folder, work)
    return folder


def train_into(folder: Path, work: Work, device: str | None = None) -> Run:
    """Train and save, going on from this run's checkpoint or from that of a shorter run."""
    (_, usual), *shorter = usual_folders(work).items()
    checkpoints = [other / f"{key}.checkpoint" for key, other in shorter]
    longest = next(filter(Path.exists, checkpoints), None)
    if longest and folder == usual:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(longest, folder)
    run = train(*work, checkpoint=folder, device=device)
    saving.save(run, folder)
    for outgrown in checkpoints:
        (folder / outgrown.name).unlink(missing_ok=True)
    return run
