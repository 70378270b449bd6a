"""A CPU's lanes: a thread each, with a worker and a core of its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from fedlib.engine.step import Result, Steps, Worker

Item = TypeVar("Item")


def to_the_end(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


class Threads:
    def __init__(self, workers: list[Worker], backlog: int) -> None:
        self.workers = workers
        self.unclaimed = list(workers)
        self.backlog = backlog
        self.local = threading.local()
        self.threads = ThreadPoolExecutor(len(workers), "lane", self._claim)

    def map(
        self,
        work: Callable[[Worker, Item], Steps[Result]],
        items: Iterable[Item],
        cores: Callable[[Item], int],
    ) -> Iterator[Result]:
        """Each item's result in the items' order, with at most `backlog` waiting at a time."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.threads.submit(self._run, work, item, cores(item)))
            if len(pending) >= self.backlog:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        for worker in self.workers:
            worker.stopped = True  # it gives up at its next step
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.close()
        self.workers, self.unclaimed = [], []

    def _claim(self) -> None:
        self.local.worker = self.unclaimed.pop()
        # Each of these is local to this thread.
        torch.get_num_threads()  # a thread's first call resets its count, so make it now
        torch.autograd.set_multithreading_enabled(False)
        torch.set_flush_denormal(True)  # vanishing gradients would be many times slower

    def _run(self, work: Callable[[Worker, Item], Steps[Result]], item: Item, cores: int) -> Result:
        if torch.get_num_threads() != cores:
            torch.set_num_threads(cores)
        return to_the_end(work(self.local.worker, item))
