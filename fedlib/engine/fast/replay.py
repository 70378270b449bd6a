"""A worker that records a step and then replays it: as a tape on a CPU, and a graph on a GPU."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlib.algorithms.authorship import is_built_in
from fedlib.algorithms.base import overrides
from fedlib.algorithms.context import Client, Terms
from fedlib.engine.fast.tapes import Tape
from fedlib.engine.plan import Setup
from fedlib.engine.step import Finish, Steps, Trained, Worker

# Plain steps of a kind before it is recorded. They are the warm-up that a graph needs, and they
# spare recording a rare ragged batch.
WARM_UP_STEPS = {"cpu": 1, "cuda": 3}
MOST_TAPE_BYTES = 2**28  # further kinds of step run unrecorded

Replay = Callable[[], None]


def kind_of(terms: Terms) -> tuple:
    """What two clients' terms must share for one recorded step to serve both."""

    def form(term: Any) -> object:
        if isinstance(term, slice):
            return term.start, term.stop, term.step
        if isinstance(term, Tensor | np.ndarray):
            return term.shape, term.dtype
        if type(term) in (list, tuple):
            return form(torch.as_tensor(term))
        return term if isinstance(term, str) else type(term)

    return tuple((name, form(term)) for name, term in terms.items())


class ReplayingWorker(Worker):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.slots: dict[Hashable, Tensor] = {}  # the terms, where a recorded step reads them
        self.kind: Hashable = ()
        self.seen: Counter[Hashable] = Counter()
        self.unrecordable: set[Hashable] = set()
        self.recorded: dict[Hashable, tuple[Replay, Tensor]] = {}
        self.tape_bytes = 0
        # Destroying one graph frees cuBLAS's memory for all on its stream, so they go together.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.pool: Any = None  # they never overlap, so they share their memory
        self.has_finish = overrides(self.algorithm, "finish", "send")
        # Of the built-in algorithms, only one that transforms its batches looks at its terms again.
        looks = not is_built_in(self.algorithm) or overrides(self.algorithm, "transform")
        self.terms_are_read = self.has_finish and looks

    def train(self, clients: list[Client], round_: int, finish: Finish) -> Steps[None]:
        def finish_with_copies(client: Client, trained: Trained) -> None:
            finish(client, trained._replace(terms=self.copies_of(trained.terms)))

        for client in clients:
            self.kind = kind_of(client.terms)
            yield from super().train([client], round_, finish_with_copies)

    def copies_of(self, terms: Terms) -> Terms:
        """For the hooks after the steps, since the next client overwrites the slots."""
        if not self.terms_are_read:
            return {}
        return {name: t.clone() if isinstance(t, Tensor) else t for name, t in terms.items()}

    def own_copy(self, name: str, tensor: Tensor) -> Tensor:
        key = (name, tensor.shape, tensor.dtype)
        if key not in self.slots:
            self.slots[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        slot = self.slots[key]
        # Filling with a number makes no GPU wait, as a copy from the host would.
        return slot.copy_(tensor.detach()) if tensor.ndim else slot.fill_(tensor.detach())

    def take_step(self, batch: Tensor) -> None:
        self.replay(super().take_step, batch, self.kind)

    def replay(self, step: Callable[[Tensor], None], batch: Tensor, kind: Hashable) -> None:
        """Take the step, from a recording if this kind has come back often enough."""
        kind = (batch.shape, kind)
        if kind in self.recorded:
            replay, table = self.recorded[kind]
            table.copy_(batch)
            replay()
            return
        self.seen[kind] += 1
        warm = self.seen[kind] == WARM_UP_STEPS[self.device.type] + 1
        if warm and self.plan.captured and kind not in self.unrecordable:
            table = batch.clone()
            record = self._record_graph if batch.is_cuda else self._record_tape
            if recording := record(partial(step, table)):
                self.recorded[kind] = recording, table
            return
        before = self._outside_a_recording()
        step(batch)
        if self._outside_a_recording() != before:
            self.unrecordable.add(kind)

    def close(self) -> None:
        self.recorded.clear()
        self.graphs.clear()

    def _outside_a_recording(self) -> object:
        return self.generators.host_state(), [id(term) for term in self.terms.values()]

    def _record_tape(self, step: Callable[[], None]) -> Replay | None:
        """Take the step, and return its recording if there can be one."""
        if self.tape_bytes > MOST_TAPE_BYTES:
            step()
            return None
        with Tape() as tape:
            step()
        if not tape.replayable:
            return None
        self.tape_bytes += tape.bytes

        def replay() -> None:
            with self.seeded:
                tape.replay()

        return replay

    def _record_graph(self, step: Callable[[], None]) -> Replay | None:
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        try:
            with self.generators:
                # torch.cuda.graph() would wait for the device, which breaks other lanes' captures.
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    step()
                except BaseException:
                    with suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        except RuntimeError:  # the model reads a value on the host, for instance
            self._give_up_graphs()
            step()
            return None
        graph.replay()
        return graph.replay

    def _give_up_graphs(self) -> None:
        """A failed capture leaves the generator's state marked as capturing, so it gets a copy.

        Graphs that were captured before would go on drawing from the old one.
        """
        generator = self.generators.on_device
        generator.graphsafe_set_state(generator.clone_state())
        self.recorded.clear()
        self.plan = dataclasses.replace(self.plan, captured=False)
