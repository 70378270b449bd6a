"""A round: sample clients, train them on the back end, and aggregate."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Client, Tensors
from fedlib.engine import hardware
from fedlib.engine.fast.lanes import Steps
from fedlib.engine.feed import Draw, torch_seed
from fedlib.engine.replica import Snapshot, check_flat
from fedlib.engine.simulation import Simulation
from fedlib.engine.step import Lane, Upload
from fedlib.store.identity import state_of


def train_round(
    simulation: Simulation,
    size: int | None = None,
    observe: Callable[[int, Snapshot], None] | None = None,
) -> float:
    """Advance the state by a round, and return its training loss. `observe` sees each upload."""
    server, sizes = simulation.server, simulation.sizes
    cohort = simulation.cohort(server.round + 1, size)
    server.round, server.cohort = server.round + 1, len(cohort)
    # Longest first fills the lanes evenly, and a fixed order makes the sums repeatable.
    order = cohort[np.argsort(-sizes[cohort], kind="stable")].tolist()
    shares = dict(zip(order, (sizes[order] / sizes[order].sum()).tolist(), strict=True))

    mean, buffers = torch.zeros_like(server.weights), torch.zeros_like(server.buffers)
    changed = torch.zeros_like(buffers, dtype=torch.bool)
    sums: Tensors = {}
    counters: list[Tensor] = []
    losses = []
    for index, upload in zip(order, _uploads(simulation, shares), strict=True):
        mean.add_(upload.model.weights, alpha=shares[index])
        if len(buffers):
            buffers.add_(upload.model.buffers, alpha=shares[index])
            changed |= upload.model.buffers != server.buffers
        if upload.counters:
            counters = list(torch._foreach_maximum(counters or upload.counters, upload.counters))
        for name, tensor in upload.extras.items():
            sums[name] = sums[name].add_(tensor) if name in sums else tensor.clone()
        losses.append(upload.loss)
        if observe:
            observe(index, upload.model)
    total = 0.0
    for index, loss in zip(order, torch.stack(losses).tolist(), strict=True):
        if not math.isfinite(loss):
            raise simulation.diverged(f"on client {simulation.federation.assignment[0][index]}")
        total += shares[index] * loss
    _aggregate(simulation, Snapshot(mean, buffers.where(changed, server.buffers)), counters, sums)
    return total


def _uploads(simulation: Simulation, shares: dict[int, float]) -> Iterator[Upload]:
    state, server, feed, personal = (
        simulation.state,
        simulation.server,
        simulation.feed,
        simulation.personal,
    )
    everyone, shared, lone_ok = (
        int(simulation.sizes.sum()),
        server.snapshot,
        simulation.plan.lone_ok,
    )

    def client(index: int) -> Client:
        start = shared, server.counters
        if personal and index in state.personal:
            hardware.share(state.personal[index].values())
            start = personal.put(state.personal[index], *start)
        about = (len(feed.indices[index]) / everyone, shares[index], feed.steps(index, lone_ok))
        return Client(index, feed.label_counts[index], *about, state.clients.get(index, {}), *start)

    def work(lane: Lane, group: list[int]) -> Steps[list[Upload]]:
        if simulation.using.cancel.is_set():
            raise KeyboardInterrupt
        clients = [client(index) for index in group]
        uploads = yield from lane.training(clients, server)
        for index, trained, upload in zip(group, clients, uploads, strict=True):
            if trained.state:
                state.clients[index] = trained.state
            if personal:
                state.personal[index] = personal.take(upload.model, upload.counters)
        return uploads

    spread = (
        simulation.using.spread and simulation.device.type == "cpu" and not simulation.plan.captured
    )
    most = hardware.most_lanes(simulation.device) if spread else 1

    def cores(group: list[int]) -> int:
        return max(1, int(most * shares[group[0]] + 0.25))

    for uploads in simulation.backend.map(
        work, simulation.backend.lanes[0].groups(list(shares)), cores
    ):
        yield from uploads


def _aggregate(
    simulation: Simulation, mean: Snapshot, counters: list[Tensor], sums: Tensors
) -> None:
    server, algorithm, personal = simulation.server, simulation.algorithm, simulation.personal
    unsent = personal.take(server.snapshot, server.counters) if personal else None
    if personal:
        mean, counters = personal.put(unsent, mean, counters)
    server.buffers, server.counters, weights = mean.buffers, counters, mean.weights
    if overrides(algorithm, "aggregate"):
        seed, code = torch_seed(simulation.seed, Draw.SERVER, server.round), state_of(algorithm)
        with hardware.drawing_from(torch.Generator(simulation.device).manual_seed(seed)):
            weights = check_flat(
                "aggregate", algorithm.aggregate(server, mean.weights, sums), weights
            )
        if state_of(algorithm) != code:  # it keeps values in Python, which a replay would miss
            for lane in simulation.backend.lanes:
                lane.graphs = None
    server.weights = weights
    if personal:
        (server.weights, server.buffers), _ = personal.put(unsent, server.snapshot, counters)
    if not server.weights.sum().isfinite():
        raise simulation.diverged("on the server")
