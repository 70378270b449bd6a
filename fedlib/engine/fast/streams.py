"""A GPU's lanes: a stream each. The calling thread deals steps to all, and never waits for them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fedlib.engine import hardware
from fedlib.engine.fast.lanes import Result, Steps
from fedlib.engine.step import Lane


class Streams:
    def __init__(self, lanes: list[Lane], backlog: int) -> None:
        self.backlog, self.device, self.held = backlog, lanes[0].device, ExitStack()
        self.streams = self.held.enter_context(hardware.own_streams(self.device, len(lanes)))
        self.lanes = lanes[: len(self.streams)]

    def map(
        self,
        work: Callable[[Any, Any], Steps[Result]],
        items: Iterable[Any],
        cores: Callable[[Any], int] = lambda _: 1,
    ) -> Iterator[Result]:
        main = torch.cuda.current_stream(self.device)
        waiting, idle = deque(enumerate(items)), deque(zip(self.lanes, self.streams, strict=True))
        busy: list[tuple[int, Lane, Any, Steps[Result]]] = []
        done: dict[int, tuple[Result, Any]] = {}
        ready, wanted = main.record_event(), 0
        for stream in self.streams:
            stream.wait_event(ready)
        while waiting or busy:
            while idle and waiting and waiting[0][0] - wanted < self.backlog:
                (place, item), (lane, stream) = waiting.popleft(), idle.popleft()
                busy.append((place, lane, stream, work(lane, item)))
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    for task in list(busy):
                        place, lane, stream, steps = task
                        torch.cuda.set_stream(stream)
                        try:
                            next(steps)
                        except StopIteration as stop:
                            done[place] = stop.value, stream.record_event()
                            busy.remove(task)
                            idle.append((lane, stream))
            finally:
                torch.cuda.set_stream(main)
            while wanted in done:
                result, finished = done.pop(wanted)
                main.wait_event(finished)
                hardware.share(tree_leaves(result))
                wanted += 1
                yield result

    def close(self) -> None:
        for stream in self.streams:
            stream.synchronize()
        # Free the replicas and graphs now: the collector might do it during another run's capture.
        self.lanes = []
        self.held.close()
