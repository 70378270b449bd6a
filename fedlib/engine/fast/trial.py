"""A few steps of FedAvg on a copy of the model show its formats and its size.

A wrong answer here costs speed or raises an error. It never changes what is computed.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedlib.algorithms.base import FedAvg
from fedlib.algorithms.context import Snapshot
from fedlib.engine import hardware
from fedlib.engine.fast.convolutions import SafeConvolutions
from fedlib.engine.fast.internals import has_bfloat16
from fedlib.engine.plan import Plan, Setup
from fedlib.engine.step import Worker
from fedlib.errors import InputError
from fedlib.memory import check_memory


def try_model(setup: Setup) -> tuple[Plan, int]:
    """The plan with the fastest formats that run, and the bytes of a sample's activations."""
    feed, plan = setup.feed, setup.plan
    images = len(feed.shape) == 3
    precisions = [feed.recipe.precision == "bfloat16"]
    if feed.recipe.precision == "auto" and images and has_bfloat16(feed.device):
        precisions.insert(0, True)
    # Code that calls .view() on a feature map cannot take a channels-last one.
    layouts = [True, False] if images and not (plan.own_step and plan.as_written) else [False]
    plans = [replace(plan, mixed=m, channels_last=c, packed=c) for m in precisions for c in layouts]
    for candidate in plans[:-1]:
        try:
            return Trial(setup._replace(plan=candidate)).findings()
        except Exception:
            continue
    return Trial(setup._replace(plan=plans[-1])).findings()


def check_step_fits(needed: float, free: float) -> None:
    check_memory("one training step", needed, "lower image_size or batch_size", free)


class Trial:
    def __init__(self, setup: Setup) -> None:
        self.plan = setup.plan
        self.feed = copy.copy(setup.feed)
        self.feed.noise = None  # which is no draw of the model's
        watched = replace(self.plan, own_step=False, random=True, random_eval=True, wrapped=True)
        self.worker = Worker(setup._replace(algorithm=FedAvg(), feed=self.feed, plan=watched))
        self.wrapped = False
        self.worker.replica.model.register_forward_hook(self._note_output, prepend=True)

    def findings(self) -> tuple[Plan, int]:
        with SafeConvolutions() as convolutions:
            random_eval = self._draws(self._score)
            least_batch = self._least_batch()
            random = self._draws(lambda: self._step(2))
            sample = max(0, self._step(3) - self._step(2))
        if convolutions.met_narrow_map:
            raise InputError(
                "on a CPU, bfloat16 is wrong for a feature map narrower than its convolution's "
                "stride, which this model has; use precision='auto'"
            )
        plan = replace(
            self.plan,
            random=random,
            random_eval=random_eval,
            least_batch=least_batch,
            wrapped=self.wrapped,
            guarded=convolutions.met_overrun,
        )
        return plan, sample

    def _note_output(self, model: object, inputs: object, output: object) -> None:
        self.wrapped |= not isinstance(output, Tensor)

    def _batch(self, samples: int) -> Tensor:
        rng = np.random.default_rng(0)
        samples *= self.feed.members
        table = self.feed.draw(rng, next(iter(self.feed.rows)), 1).table[:1].repeat(samples, 0)
        table[:, 0] = rng.integers(len(self.feed.y), size=samples)
        return self.feed.to_device(table)

    def _draws(self, action: Callable[[], object]) -> bool:
        generators = self.worker.generators
        generators.seed(0)
        before = generators.on_device.get_state(), generators.host_state()
        action()
        return not before[0].equal(generators.on_device.get_state()) or (
            before[1] != generators.host_state()
        )

    def _score(self) -> None:
        model = Snapshot(*(part[None] for part in self.worker.replica.snapshot()))
        try:
            self.worker.logits(model, [], None, self.feed.read(self._batch(2))[0])
        except RuntimeError as error:
            if self.feed.device.type == "cpu":
                raise
            raise InputError(
                f"the model runs on the CPU, but not on {self.feed.device}; a tensor that it holds "
                f"moves with it only if given to register_buffer: {error}"
            ) from error

    def _least_batch(self) -> int:
        recipe = self.feed.recipe
        try:
            saved = self._step(1)
        except InputError as error:
            if not isinstance(error.__cause__, ValueError):
                raise
            if recipe.batch_size == 1:
                raise InputError(
                    "this model's BatchNorm needs a batch_size of 2 or more"
                ) from error
            return 2
        # Known from one sample, since a few huge images might already be too many to try.
        batch = min(recipe.batch_size, max(map(len, self.feed.rows.values())))
        activations = batch * (saved - 2 * self.worker.replica.weights.nbytes)
        check_step_fits(activations, hardware.free_memory(self.feed.device))
        return 1

    def _step(self, samples: int) -> int:
        """Take one, and return the bytes that it kept for its backward pass."""
        sizes: list[int] = []

        def note(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        self.worker.replica.train(True)
        try:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                self.worker.take_step(self._batch(samples))
        except InputError:
            raise
        except Exception as error:
            if "does not require grad" in str(error):
                raise InputError(
                    "the model's output has no gradient; is it under no_grad?"
                ) from None
            message = f"the model runs in eval mode, but fails in training mode: {error}"
            raise InputError(message) from error
        return sum(sizes)
