"""The GPU back end's dealing, with stand-ins for streams and events. Real ones need a GPU."""

import itertools
import types

import pytest
import torch

from fedlib.engine.fast import streams
from fedlib.engine.fast.streams import Streams

GPU = torch.device("cuda:0")


@pytest.fixture
def log(monkeypatch):
    log, handles = [], itertools.count()

    class Stream:
        def __init__(self, _=None):
            self.cuda_stream = next(handles) % 32  # as torch deals them

        def record_event(self):
            return self

        def wait_event(self, event):
            log.append(("wait", self, event))

        def synchronize(self):
            pass

    main = Stream()
    monkeypatch.setattr(streams, "_idle_streams", {})
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: main)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: log.append(("on", stream)))
    return log


def lanes(count):
    return [types.SimpleNamespace(device=GPU, close=lambda: None) for _ in range(count)]


def test_no_stream_is_dealt_to_two_lanes(log):
    held = [Streams(lanes(10), 20) for _ in range(4)]
    assert [len(backend.workers) for backend in held] == [10, 10, 10, 2]
    assert len({stream.cuda_stream for backend in held for stream in backend.streams}) == 32
    held[0].close()
    assert len(Streams(lanes(10), 20).workers) == 10


def test_results_come_in_order_each_after_waiting_for_its_own_stream(log):
    def work(lane, steps):
        for _ in range(steps):
            yield
        return steps, log[-1][1]

    order = []
    for steps, stream in Streams(lanes(3), 4).map(work, [9, 1, 2, 5, 1, 1], None):
        assert log[-1] == ("wait", torch.cuda.current_stream(GPU), stream)
        order.append(steps)
    assert order == [9, 1, 2, 5, 1, 1]
