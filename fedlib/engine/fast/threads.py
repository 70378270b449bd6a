"""A CPU's lanes: a thread each, with a core of its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from fedlib.engine.fast.lanes import Result, Steps, to_the_end
from fedlib.engine.step import Lane


class Threads:
    def __init__(self, lanes: list[Lane], backlog: int) -> None:
        self.lanes, self.unclaimed, self.backlog = lanes, list(lanes), backlog
        self.local = threading.local()
        self.threads = ThreadPoolExecutor(len(lanes), "lane", self._claim)

    def _claim(self) -> None:
        self.local.lane = self.unclaimed.pop()
        # Each of these is local to this thread.
        torch.get_num_threads()  # a thread's first call resets its count, so make it now
        torch.autograd.set_multithreading_enabled(False)
        torch.set_flush_denormal(True)  # vanishing gradients would be many times slower

    def _run(self, work: Callable[[Lane, Any], Steps[Result]], item: Any, cores: int) -> Result:
        if torch.get_num_threads() != cores:
            torch.set_num_threads(cores)
        return to_the_end(work(self.local.lane, item))

    def map(
        self,
        work: Callable[[Any, Any], Steps[Result]],
        items: Iterable[Any],
        cores: Callable[[Any], int] = lambda _: 1,
    ) -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.threads.submit(self._run, work, item, cores(item)))
            if len(pending) >= self.backlog:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        for lane in self.lanes:
            lane.stopped = True  # it gives up at its next step
        self.threads.shutdown(cancel_futures=True)
        self.lanes, self.unclaimed = [], []
