"""Setting a run up: its model, its plan, and as many lanes as fit."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fedlib.algorithms.base import FedAvg, overrides
from fedlib.algorithms.context import Server
from fedlib.data.federation import Federation
from fedlib.engine import hardware, networks
from fedlib.engine.fast.lanes import Backend
from fedlib.engine.fast.planning import check_step_fits, new_server, probe
from fedlib.engine.fast.stacking import Stack
from fedlib.engine.fast.streams import Streams
from fedlib.engine.fast.threads import Threads
from fedlib.engine.feed import Draw, Feed, random_stream
from fedlib.engine.plan import Work
from fedlib.engine.replica import Replica
from fedlib.engine.state import Personal, State
from fedlib.engine.step import Lane
from fedlib.errors import Diverged, check_count, check_number
from fedlib.memory import check_memory
from fedlib.models import Network
from fedlib.recipe import Recipe

COMPILE_FROM_STEPS = 500_000  # on a GPU, about where a faster step repays half a minute
THREADS_FROM_BYTES = 2 * 2**20  # in a smaller step, threads only queue for the interpreter
MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Resources:
    """Where and how a run executes. None of it changes the result beyond rounding."""

    device: str | torch.device | None = None
    lanes: int | None = None
    compile: bool | None = None
    stacked: bool | None = None
    spread: bool = True  # a client with most of a round's work may take several cores
    runs_alike: int = 1  # in this process, which share what is compiled
    keep_checkpoint: bool = False  # of a finished job
    fresh: bool = False  # a job takes nothing from a finished run's checkpoint
    replay: bool | None = field(default=None, kw_only=True)  # as for `train`
    is_small: threading.Event = field(default_factory=threading.Event)  # set for a sweep to see
    cancel: threading.Event = field(default_factory=threading.Event)


class Simulation:
    """A federation being trained. Use it in a `with` block, which owns the lanes."""

    def __init__(
        self,
        federation: Federation,
        algorithm: FedAvg,
        recipe: Recipe | None,
        seed: int,
        using: Resources,
    ) -> None:
        check_count("seed", seed, 0)
        check_number("seed", seed, f"[0, {2**127}]")
        if using.lanes is not None:
            check_count("lanes", using.lanes)
        self.federation, self.algorithm, self.recipe = (
            federation,
            algorithm,
            federation.resolve(recipe),
        )
        algorithm.check(self.recipe)
        self.seed, self.using = int(seed), using
        self.device = hardware.pick_device(using.device)
        self.sizes = federation.sizes

    def __enter__(self) -> "Simulation":
        with ExitStack() as stack:
            stack.enter_context(hardware.engine_settings())
            data = self.federation.dataset
            if self.device.type == "cuda":
                free = hardware.free_memory(self.device)
                [stream] = stack.enter_context(hardware.own_streams(self.device, 1, leaving=1))
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(hardware.wait, self.device)
                size = sum(tensor.nbytes for tensor in data.tensors)
                check_memory("the data", size, "use a smaller image_size, or the CPU", free)
            self.model = networks.initial_model(self.recipe, data, self.seed)
            built_in = isinstance(self.recipe.network, Network)
            inputs = (False, None) if built_in else networks.inputs_of(self.model, data)
            self.feed = Feed(self.federation, self.recipe, self.device, *inputs)
            self.personal = self._personal()
            self.backend = self._open_lanes()
            stack.callback(self.backend.close)
            self.state = State(new_server(self.model, self.feed))
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def server(self) -> Server:
        return self.state.server

    def _personal(self) -> Personal | None:
        if not overrides(self.algorithm, "personal"):
            return None
        layers = networks.layers_as_called(self.model, self.feed.x_test[[0, 0]].cpu())
        personal = Personal(
            Replica(self.model, self.device), self.algorithm.personal(layers), layers
        )
        return personal if personal.count and not self.federation.pooled else None

    def _open_lanes(self) -> Backend:
        recipe, using, on_gpu = self.recipe, self.using, self.device.type == "cuda"
        plan, needs = probe(self.model, self.algorithm, self.feed, using.stacked)
        cohort = recipe.cohort_size(len(self.sizes))
        each = recipe.local_steps or recipe.local_epochs * self.sizes.mean() / recipe.batch_size
        steps = using.runs_alike * recipe.rounds * cohort * each
        pays = on_gpu and plan.captured and steps >= COMPILE_FROM_STEPS
        if (pays if using.compile is None else using.compile) and not plan.guarded:
            compiled = hardware.has_compiler(self.device)
            plan = replace(plan, compiled=compiled, captured=plan.captured and on_gpu, stack=1)
        if plan.captured and not on_gpu:
            using.is_small.set()

        free = MEMORY_SHARE * hardware.free_memory(self.device) - 4 * needs.upload
        if kept := needs.client_state + (4 * self.personal.count if self.personal else 0):
            trained = len(self.sizes)
            if trained * kept > free / 2:
                trained = len(np.unique([self.cohort(r + 1) for r in range(recipe.rounds)]))
            what = f"{self.algorithm.name}'s state for {trained:,} clients"
            remedy = "use fewer clients or rounds, a smaller model, or a stateless algorithm"
            check_memory(what, trained * kept, remedy, free)
            free -= trained * kept
        self.plan = plan = replace(plan, stack=1) if needs.lane * plan.stack > free else plan
        self.needs = needs
        check_step_fits(lane := needs.lane * plan.stack, free)
        light = not on_gpu and needs.step * min(plan.stack, cohort) < THREADS_FROM_BYTES
        light &= not networks.convolves(self.model)
        wanted = using.lanes or (1 if light else hardware.most_lanes(self.device))
        work, count = (
            Work(self.model, self.algorithm, self.feed, plan, self.seed),
            int(min(wanted, free // lane)),
        )
        lanes = [(Stack if plan.stack > 1 else Lane)(work) for _ in range(count)]
        # While the longest client trains, the other lanes' uploads wait their turn to be summed.
        spare = min(free - count * lane, 2**28) // (needs.upload * plan.stack)
        return (Streams if on_gpu else Threads)(lanes, 2 * count + int(min(spare, 256)))

    def cohort(self, round_: int, size: int | None = None) -> np.ndarray:
        clients = len(self.sizes)
        rng = random_stream(self.seed, Draw.COHORT, round_)
        return np.sort(rng.choice(clients, size or self.recipe.cohort_size(clients), replace=False))

    def diverged(self, where: str) -> Diverged:
        remedy = f"lower learning_rate={self.recipe.learning_rate}"
        remedy += " or momentum" if self.recipe.momentum else ""
        remedy += ", or set clip_norm" if self.recipe.clip_norm is None else ""
        return Diverged(
            f"{self.algorithm.name} diverged in round {self.server.round}, {where}; {remedy}"
        )
