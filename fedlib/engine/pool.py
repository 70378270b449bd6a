"""Lanes at work: a thread each, with a core of a CPU or a stream of a GPU."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from fedlib.engine import hardware
from fedlib.engine.lane import Lane

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    def __init__(self, lanes: list[Lane], backlog: int) -> None:
        self.lanes, self.backlog, self.device = lanes, backlog, lanes[0].device
        self.size, self.streams = len(lanes), ExitStack()
        streams = [self.streams.enter_context(hardware.own_stream(self.device)) for _ in lanes]
        self.unclaimed = list(zip(lanes, streams, strict=True))
        self.local = threading.local()
        self.threads = ThreadPoolExecutor(len(lanes), "lane", self._claim)

    def _claim(self) -> None:
        self.local.lane, stream = self.unclaimed.pop()
        if stream is not None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(stream)
        # Each of these is local to this thread.
        torch.get_num_threads()  # a thread's first call resets its count, so make it now
        torch.autograd.set_multithreading_enabled(False)
        torch.set_flush_denormal(True)  # vanishing gradients would be many times slower

    def _run(self, work: Callable[[Lane, Any], Result], item: Any, threads: int) -> Result:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return work(self.local.lane, item)

    def map(
        self,
        work: Callable[[Lane, Item], Result],
        items: Iterable[Item],
        threads: Callable[[Item], int] = lambda _: 1,
    ) -> Iterator[Result]:
        """Results in the items' order, whichever lane was first, with few waiting at a time."""
        hardware.wait(self.device)
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.threads.submit(self._run, work, item, threads(item)))
            if len(pending) >= self.backlog:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        for lane in self.lanes:
            lane.stopped = True  # it gives up at its next step
        self.threads.shutdown(cancel_futures=True)
        # Free the replicas and graphs now: the collector might do it during another run's capture.
        self.lanes, self.unclaimed = [], []
        self.streams.close()
