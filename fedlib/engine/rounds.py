"""A simulated round: the two halves, called in one process."""

from collections.abc import Callable, Iterator

import numpy as np

from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Upload
from fedlib.engine import hardware
from fedlib.engine.server import Broadcast
from fedlib.engine.simulation import Simulation
from fedlib.engine.step import Steps, Worker
from fedlib.memory import check_memory

Observer = Callable[[int, Upload], None]


def train_round(
    simulation: Simulation, size: int | None = None, observe: Observer | None = None
) -> float:
    """Advance the state by a round, and return its training loss. `observe` sees each upload."""
    broadcast = simulation.server_half.begin_round(size)
    return simulation.server_half.end_round(_uploads(simulation, broadcast, observe))


def _uploads(
    simulation: Simulation, broadcast: Broadcast, observe: Observer | None
) -> Iterator[Upload]:
    def train(worker: Worker, group: list[int]) -> Steps[list[Upload]]:
        simulation.check_cancelled()
        return (yield from simulation.client_half.train(worker, group, broadcast))

    def cores(group: list[int]) -> int:
        return simulation.cores_for(simulation.sizes[group[0]] / samples)

    lanes = simulation.lanes
    cohort = simulation.server_half.cohort
    samples = simulation.sizes[cohort].sum()
    groups = lanes.workers[0].groups(cohort) if cohort else []
    for group, uploads in zip(groups, lanes.map(train, groups, cores), strict=True):
        if not simulation.memory_is_checked:
            _check_memory(simulation, group[0], uploads[0])
        for client, upload in zip(group, uploads, strict=True):
            if observe:
                observe(client, upload)
            yield upload


def _check_memory(simulation: Simulation, client: int, upload: Upload) -> None:
    """The first client to finish shows how much all of them will need."""
    simulation.memory_is_checked = True
    state, name = simulation.state, simulation.algorithm.name
    free = hardware.usable_memory(simulation.device)
    if overrides(simulation.algorithm, "combine"):
        cohort = simulation.server.cohort
        size = sum(t.nbytes for t in (*simulation.server.snapshot, *upload.extras.values()))
        what = f"{name}, which sees {cohort:,} uploads at once,"
        needed = 3 * cohort * size  # they are usually stacked, and then sorted
        check_memory(what, needed, "lower participation, or use a smaller model", free)
    kept = [*state.clients.get(client, {}).values(), *state.personal.get(client, {}).values()]
    each = sum(tensor.nbytes for tensor in kept)
    trained = len(simulation.sizes)
    if trained * each > free / 2 and not overrides(simulation.algorithm, "select"):
        rounds = range(1, simulation.recipe.rounds + 1)
        trained = len(np.unique([simulation.server_half.draw_cohort(r) for r in rounds]))
    held = each * len(state.clients.keys() | state.personal.keys())
    remedy = "use fewer clients or rounds, a smaller model, or a stateless algorithm"
    check_memory(f"{name}'s state for {trained:,} clients", trained * each, remedy, free + held)
