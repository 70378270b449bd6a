"""Try a model and an algorithm on a few samples, to learn how they can run and what they need."""

import pickle
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.base import FedAvg, overrides
from fedlib.algorithms.context import Client, Server
from fedlib.engine import hardware, networks
from fedlib.engine.fast.internals import SafeConvolutions
from fedlib.engine.fast.lanes import to_the_end
from fedlib.engine.feed import Feed
from fedlib.engine.plan import Plan, Work
from fedlib.engine.replica import Replica, Snapshot, slices_of
from fedlib.engine.step import Lane, Upload
from fedlib.errors import InputError
from fedlib.memory import check_memory
from fedlib.store.identity import state_of

# Measured on a CPU, in the bytes that one client's step touches: docs/performance.md has the table.
REPLAYED_UP_TO = 6 * 2**20
STACK_BYTES = {"cpu": 6 * 2**20, "cuda": 8 * 2**30}
STACKED_UP_TO = 4 * 2**20
LEAST_STACK, MOST_STACK = 6, 128
PACKED_FROM_STEPS = 4  # a client's, to repay turning its weights channels-last and back


class Needs(NamedTuple):
    """In bytes."""

    sample: int  # its activations
    step: int
    lane: int
    upload: int
    client_state: int


def new_server(model: nn.Module, feed: Feed) -> Server:
    replica = Replica(model, feed.device)
    server = Server(
        *replica.snapshot(), replica.counters(), feed.recipe, len(feed.indices), feed.shape
    )
    server.slices = slices_of(replica.named.items())
    server.buffer_slices = slices_of(replica.named_buffers(True).items())
    return server


def probe(
    model: nn.Module, algorithm: FedAvg, feed: Feed, stacked: bool | None
) -> tuple[Plan, Needs]:
    """The fastest plan under which the step runs. No clock has a say, so that a seed repeats."""
    on_cpu, precision, images = (
        feed.device.type == "cpu",
        feed.recipe.precision,
        len(feed.shape) == 3,
    )
    convolves = networks.convolves(model)
    mixed = [precision == "bfloat16"]
    if precision == "auto" and images and hardware.has_bfloat16(feed.device):
        mixed.insert(0, True)
    # A model that calls .view() on its feature maps cannot take channels-last ones.
    layouts = [True, False] if images else [False]
    plans = [Plan(m, last, last, u) for m in mixed for last in layouts for u in (False, True)]
    with hardware.drawing_from(torch.Generator(feed.device).manual_seed(0)):
        plan, needs = _first_that_runs([Work(model, algorithm, feed, plan) for plan in plans])
        small = needs.step <= REPLAYED_UP_TO
        if on_cpu and small and not convolves and precision == "auto":
            plan = replace(plan, mixed=False)  # casting would cost more than it saves
        sees_flat = overrides(algorithm, "gradient", "correct")
        steps = np.mean([feed.steps(client) for client in range(min(len(feed.indices), 100))])
        plan = replace(
            plan, packed=plan.channels_last and not sees_flat and bool(steps >= PACKED_FROM_STEPS)
        )
        pure = plan.captured
        if on_cpu:
            work = Work(model, algorithm, feed, plan)
            plan = replace(plan, captured=pure and small and _replays_exactly(work))
    stack = min(STACK_BYTES[feed.device.type] // needs.step, MOST_STACK, len(feed.indices))
    pays = on_cpu and not convolves and not plan.mixed and needs.step <= STACKED_UP_TO
    can = plan.captured if on_cpu and stacked is None else pure
    can &= not (
        plan.random or plan.guarded or list(model.buffers()) or overrides(algorithm, "gradient")
    )
    if can and (pays if stacked is None else stacked):
        plan = replace(plan, stack=max(stack, min(LEAST_STACK, len(feed.indices))), packed=False)
    return plan, needs


def _first_that_runs(candidates: list[Work]) -> tuple[Plan, Needs]:
    errors: list[Exception] = []
    for work in candidates:
        trial = Trial(work)
        try:
            return trial.findings()
        except Exception as error:
            errors.append(error)
    try:
        with SafeConvolutions():
            output = trial.lane.replica.model.train()(
                trial.lane.prepare(work.feed.read(trial.batch(2))[0])
            )
    except Exception as error:
        raise InputError(
            f"the model runs in eval mode, but fails in training mode: {error}"
        ) from error
    if not output.requires_grad:
        raise InputError(
            "the model's output has no gradient in training mode; is it under no_grad?"
        )
    raise errors[-1]


class Trial:
    """A lane with one made-up client, whose state is thrown away."""

    def __init__(self, work: Work) -> None:
        self.work, self.lane, self.server = work, Lane(work), new_server(work.model, work.feed)
        self.server.round = self.server.cohort = 1
        self.state: dict[str, Tensor] = {}
        self.first = work.feed.draw(0, 0, 0, 1)[0][:1]

    def batch(self, samples: int) -> Tensor:
        return self.work.feed.send(self.first.repeat(samples, 0))

    def train(self, *sizes: int) -> Upload:
        feed, server, table = self.work.feed, self.server, self.first.repeat(sum(sizes), 0)
        table[:, 0] = np.random.default_rng(0).integers(len(feed.y), size=len(table))
        about = (0, feed.label_counts[0], 1 / server.clients, 1.0, len(sizes), self.state)
        client = Client(*about, server.snapshot, server.counters)
        terms = self.lane.begin(client, server)
        upload = to_the_end(self.lane.alone(client, server, terms, (table, list(sizes))))
        self.state = client.state
        return upload

    def saved_bytes(self, samples: int) -> int:
        """What a step on this many samples keeps for its backward pass."""
        sizes: list[int] = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.train(samples)
        return sum(sizes)

    def draws(self, action: Callable[[], object]) -> bool:
        generator = hardware.default_generator(self.lane.device)
        before = generator.get_state()
        action()
        return not before.equal(generator.get_state())

    def takes_one_sample(self, batch: int) -> bool:
        try:
            saved = self.saved_bytes(1)
        except InputError:
            raise
        except ValueError as error:
            if self.lane.recipe.batch_size == 1:
                raise InputError(
                    "this model's BatchNorm needs a batch_size of 2 or more"
                ) from error
            return False
        # Known from one sample, since a few huge images might already be too many to try.
        activations = batch * (saved - 2 * self.server.weights.nbytes)
        check_step_fits(activations, hardware.free_memory(self.lane.device))
        return True

    def python_state(self) -> list[Any]:
        """What a replayed step would not change, as it skips all Python."""
        replica = self.lane.replica
        generators = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
        own = [m for m in replica.model.modules() if not _is_torchs(m)]
        attributes = [{k: v for k, v in vars(m).items() if k not in TORCH_OWN} for m in own]
        code = state_of([self.work.algorithm, list(map(type, own)), attributes])
        return [generators, code, [buffer.data_ptr() for buffer in replica.buffers()]]

    def findings(self) -> tuple[Plan, Needs]:
        lane, server, feed = self.lane, self.server, self.work.feed
        batch = min(feed.recipe.batch_size, max(map(len, feed.indices)))
        held, before = lane.replica.buffers(), self.python_state()
        with SafeConvolutions() as convolutions:
            lone_ok = self.takes_one_sample(batch)
            upload = self.train(2)  # from here on the client has state, and its steps use it
            is_random = self.draws(lambda: self.train(2))
            sample = max(0, self.saved_bytes(3) - self.saved_bytes(2))
            pure = before == self.python_state() and len(held) == len(lane.replica.buffers())
            model = Snapshot(server.weights[None], server.buffers[None])
            random_eval = self.draws(lambda: lane.logits(model, [], None, [feed.x_test[:2]]))
        if convolutions.met_narrow_map:
            raise InputError(
                "on a CPU, bfloat16 is wrong for a feature map narrower than its convolution's "
                "stride, which this model has; use precision='auto'"
            )
        found = {"random": is_random, "random_eval": random_eval, "lone_ok": lone_ok}
        plan = replace(self.work.plan, guarded=convolutions.met_overrun, captured=pure, **found)

        vector, activations = server.weights.nbytes, 3 * batch * sample
        sent = vector + sum(tensor.nbytes for tensor in upload.extras.values())
        terms = sum(vector if isinstance(s, Replica) else s.nbytes for s in lane.slots.values())
        whole = (5 + len(lane.optimiser_state)) * vector + terms + activations + 2 * sent
        state = sum(tensor.nbytes for tensor in self.state.values())
        return plan, Needs(sample, 3 * vector + activations, whole, sent, state)


TORCH_OWN = ("_parameters", "_buffers", "_modules", "training")


def _is_torchs(layer: nn.Module) -> bool:
    plain = type(layer).__module__.startswith(("torch.", "torchvision.", "fedlib."))
    return plain and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _replays_exactly(work: Work) -> bool:
    """A model can read values in ways that no recording sees, such as by .tolist()."""
    ends = []
    for captured in (False, True):
        trial = Trial(work._replace(plan=replace(work.plan, captured=captured)))
        try:
            trial.train(3, 3, 3, 3)
            upload = trial.train(3, 3, 3, 3)
        except (RuntimeError, TypeError):
            return False
        ends.append(torch.cat([*upload.model, upload.loss[None]]).nan_to_num())
    return ends[0].equal(ends[1])


def check_step_fits(needed: float, free: float) -> None:
    check_memory("one training step", needed, "lower image_size or batch_size", free)
