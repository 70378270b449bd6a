"""Replay a step as a CUDA graph, so that the host issues one call instead of hundreds."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fedlib.engine.hardware import drawing_from

WARM_UP_STEPS = 3


class Graphs:
    """One lane's graphs: one for each batch size and set of terms that keeps coming back.

    A kind of step first runs uncaptured. Those are real steps and also the warm-up that capture
    needs, so nothing has to be undone, and a rare ragged batch is never captured or padded.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.seen: Counter[Hashable] = Counter()
        self.captured: dict[Hashable, tuple[Any, Tensor]] = {}
        self.capturable = True
        self.pool: Any = None  # a lane's graphs never overlap, so they share their memory

    def run(self, step: Callable[[Tensor], None], batch: Tensor, terms: Hashable) -> None:
        kind = (batch.shape, terms)
        self.seen[kind] += 1
        if self.capturable and self.seen[kind] == WARM_UP_STEPS + 1:
            table = batch.clone()
            try:
                self.captured[kind] = self.capture(lambda: step(table)), table
            except RuntimeError:  # the model reads a value on the host, for instance
                self.capturable = False
        if kind not in self.captured:
            step(batch)
            return
        graph, table = self.captured[kind]
        table.copy_(batch)
        graph.replay()

    def capture(self, step: Callable[[], None]) -> Any:
        # torch.cuda.graph() would synchronise the device, which breaks other lanes' captures.
        graph = torch.cuda.CUDAGraph()
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        with drawing_from(self.generator):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                # A failed capture leaves the generator's state marked as capturing.
                self.generator.graphsafe_set_state(self.generator.clone_state())
                raise
            graph.capture_end()
        return graph
