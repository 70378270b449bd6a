"""A GPU's lanes: a stream each. The calling thread deals steps to all, and never waits for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch.cuda import Event, Stream

from fedlib.engine import hardware
from fedlib.engine.fast.internals import tree_leaves
from fedlib.engine.step import Result, Steps, Worker

Item = TypeVar("Item")
TORCH_STREAMS = 32

_idle_streams: dict[torch.device, list[Stream]] = {}
_stream_returned = threading.Condition()


@contextmanager
def own_streams(device: torch.device, most: int, leaving: int = 0) -> Iterator[list[Stream]]:
    """From one to `most` streams that nobody else holds. It waits until it can leave that many."""
    with _stream_returned:
        if device not in _idle_streams:
            # torch deals its streams round and round, so a 33rd would be the first again.
            made = (torch.cuda.Stream(device) for _ in range(TORCH_STREAMS))
            _idle_streams[device] = list({stream.cuda_stream: stream for stream in made}.values())
        idle = _idle_streams[device]
        _stream_returned.wait_for(lambda: len(idle) > leaving)
        taken = [idle.pop() for _ in range(min(most, len(idle) - leaving))]
    try:
        yield taken
    finally:
        for stream in taken:
            stream.synchronize()
        with _stream_returned:
            idle += reversed(taken)
            _stream_returned.notify_all()


@contextmanager
def on_own_stream(device: torch.device) -> Iterator[None]:
    """A run's own stream, which starts once the caller's work on the model is done."""
    with own_streams(device, 1, leaving=1) as [stream]:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield


class Running(NamedTuple):
    place: int
    worker: Worker
    stream: Stream
    steps: Steps


class Streams:
    def __init__(self, workers: list[Worker], backlog: int) -> None:
        self.backlog = backlog
        self.device = workers[0].device
        self.held = ExitStack()
        self.streams = self.held.enter_context(own_streams(self.device, len(workers)))
        self.workers = workers[: len(self.streams)]

    def map(
        self,
        work: Callable[[Worker, Item], Steps[Result]],
        items: Iterable[Item],
        cores: Callable[[Item], int],
    ) -> Iterator[Result]:
        """As `Threads.map`. A GPU has no use for the `cores`."""
        main = torch.cuda.current_stream(self.device)
        ready = main.record_event()
        for stream in self.streams:
            stream.wait_event(ready)
        waiting = deque(enumerate(items))
        idle = deque(zip(self.workers, self.streams, strict=True))
        busy: list[Running] = []
        done: dict[int, tuple[Result, Event]] = {}
        wanted = 0
        while waiting or busy:
            while idle and waiting and waiting[0][0] - wanted < self.backlog:
                place, item = waiting.popleft()
                worker, stream = idle.popleft()
                busy.append(Running(place, worker, stream, work(worker, item)))
            for running, result in _step_each(busy, main):
                done[running.place] = result, running.stream.record_event()
                busy.remove(running)
                idle.append((running.worker, running.stream))
            while wanted in done:
                result, finished = done.pop(wanted)
                main.wait_event(finished)
                hardware.record_stream(tree_leaves(result))
                wanted += 1
                yield result

    def close(self) -> None:
        for stream in self.streams:
            stream.synchronize()
        for worker in self.workers:
            worker.close()  # the collector might free a graph during another run's capture
        self.workers = []
        self.held.close()


def _step_each(busy: list[Running], main: Stream) -> list[tuple[Running, Any]]:
    """Take one step on each stream, and return the results of those that have ended."""
    ended = []
    try:
        with torch.autograd.set_multithreading_enabled(False):
            for running in busy:
                torch.cuda.set_stream(running.stream)
                try:
                    next(running.steps)
                except StopIteration as stop:
                    ended.append((running, stop.value))
    finally:
        torch.cuda.set_stream(main)
    return ended
