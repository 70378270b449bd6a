"""The graph path's logic without a GPU.

A CUDA graph replays kernels on fixed addresses and skips all Python. `Recording` does the same
with CPU operators, so a step that bakes in one client's values fails here as it would there.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fedlib as fl
from fedlib.engine.fast.internals import OperatorMode
from fedlib.engine.fast.replay import ReplayingWorker

from support import assert_same_model, blobs, normed, small_recipe


class Recording(OperatorMode):
    """Its capture runs the step, in place of the first replay."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a captured step cannot read a value on the host")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls if self.replays > 1 else ():
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class GraphSafeGenerator(torch.Generator):
    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())


@pytest.fixture
def with_graphs(monkeypatch):
    def record(worker, step):
        worker.generators._swap_on_host = lambda: None  # on a GPU the two share one state
        return worker._record_graph(step)

    def train(*arguments):
        graphs = []
        monkeypatch.setattr(
            torch.cuda, "CUDAGraph", lambda: graphs.append(Recording()) or graphs[-1]
        )
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch, "Generator", GraphSafeGenerator)
        monkeypatch.setattr(ReplayingWorker, "_record_tape", record)
        run = fl.train(*arguments, device="cpu", lanes=1, replay=True, stacked=False)
        return run, sum(graph.replays for graph in graphs)

    return train


@pytest.mark.parametrize("name", [*fl.algorithms.BY_NAME, "harmofl:amplitude=full"])
def test_replayed_steps_equal_uncaptured_ones(name, with_graphs):
    recipe = small_recipe(momentum=0.5, schedule="cosine", participation=0.75)
    expected = fl.train(blobs(), name, recipe, device="cpu", replay=False)
    run, replays = with_graphs(blobs(), name, recipe)
    assert replays > 20
    assert_same_model(run.model, expected.model)


def test_replayed_steps_draw_fresh_noise_and_crops(with_graphs):
    federation = fl.Federation(fl.Subset("digits", size=200), fl.partition.Noise(0.3), 3)
    recipe = small_recipe(model="mlp:8", augment=True, rounds=2)
    expected = fl.train(federation, "fedavg", recipe, device="cpu", replay=False)
    run, replays = with_graphs(federation, "fedavg", recipe)
    assert replays > 20
    assert_same_model(run.model, expected.model)


def test_a_model_that_cannot_be_captured_runs_uncaptured(with_graphs):
    def peeking(classes):
        model = normed(classes)
        model.register_forward_pre_hook(lambda _, x: (x[0] / x[0].max().item(),))
        return model

    expected = fl.train(blobs(), "fedavg", small_recipe(model=peeking), device="cpu")
    run, replays = with_graphs(blobs(), "fedavg", small_recipe(model=peeking))
    assert replays == 0
    assert_same_model(run.model, expected.model, tolerance=0)


def test_a_round_on_a_gpu_replays_a_real_capture(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(g) or replay(g))
    fl.train(blobs(sizes=(80, 80)), "fedprox", small_recipe(), device="cuda")
    assert len(replayed) > 100  # of 120 steps
