"""Try a model and an algorithm on a few samples, to learn how they can run and what they need."""

import copy
import dataclasses
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.base import Client, FedAvg, Server
from fedlib.data.dataset import Dataset
from fedlib.engine import hardware
from fedlib.engine.feed import Draw, Feed, to_pixels, torch_seed
from fedlib.engine.lane import Lane, Plan
from fedlib.errors import InputError, check_memory
from fedlib.kernels import SparseConv2d
from fedlib.models import Network
from fedlib.recipe import Recipe
from fedlib.replica import Replica


class Needs(NamedTuple):
    """In bytes."""

    lane: int
    upload: int
    client_state: int


def initial_model(recipe: Recipe, data: Dataset, seed: int) -> nn.Module:
    """The model of round 0, which depends on the seed and on no global generator."""
    network = recipe.network
    with hardware.drawing_from(torch.Generator().manual_seed(torch_seed(seed, Draw.MODEL))):
        if isinstance(network, Network):
            return network.build(data.classes, data.shape)
        model = network if isinstance(network, nn.Module) else network(data.classes)
        if not isinstance(model, nn.Module):
            raise InputError(f"model must give an nn.Module, not {type(model).__name__}")
        model = copy.deepcopy(model).cpu().float().eval()
        try:
            with torch.no_grad():  # this also gives lazy layers their shapes
                logits = model(to_pixels(data.tensors[0][[0, -1]]).contiguous())
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the model cannot read samples of {data.shape}: {error}") from error
    if not isinstance(logits, Tensor) or logits.shape != (2, data.classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"the model must give 2×{data.classes} logits for 2 samples, not {found}")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no parameter to train")
    return model.train()


def new_server(model: nn.Module, feed: Feed, plan: Plan) -> Server:
    replica = Replica(model, feed.device, plan.channels_last)
    shape = tuple(to_pixels(feed.x[:1]).shape[1:])
    return Server(*replica.snapshot(), replica.counters(), feed.recipe, len(feed.indices), shape)


def probe(model: nn.Module, algorithm: FedAvg, feed: Feed) -> tuple[Plan, Needs]:
    """The fastest plan under which the step runs."""
    precision, images = feed.recipe.precision, feed.x.ndim == 4
    mixed = [precision == "bfloat16"]
    if precision == "auto" and images and hardware.has_bfloat16(feed.device):
        mixed.insert(0, True)
    # A model that calls .view() on its feature maps cannot take channels-last ones.
    layouts = [True, False] if images else [False]
    plans = [Plan(m, layout, random=False, random_eval=False) for m in mixed for layout in layouts]
    with hardware.drawing_from(torch.Generator(feed.device).manual_seed(0)):
        for plan in plans[:-1]:
            try:
                return _trial(model, algorithm, feed, plan)
            except (RuntimeError, InputError):
                continue
        return _trial(model, algorithm, feed, plans[-1])


def _trial(model: nn.Module, algorithm: FedAvg, feed: Feed, plan: Plan) -> tuple[Plan, Needs]:
    lane, server = Lane(model, algorithm, feed, plan), new_server(model, feed, plan)
    server.round = server.cohort = 1
    if plan.mixed and feed.device.type == "cpu":
        for layer in lane.replica.model.modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | SparseConv2d):
                layer.register_forward_pre_hook(_refuse_narrow_maps)
    sample = feed.batches(0, 0, 0)[0][:1]
    client = Client(0, feed.label_counts(0), 1 / server.clients, 1.0, 1, {})
    saved: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        saved[-1] += tensor.nbytes
        return tensor

    def train(samples: int) -> int:
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            upload = lane.train(client, server, [sample.repeat(samples, 1)], 0)
        return upload.weights.nbytes + sum(t.nbytes for t in upload.extras.values())

    def draws(action: Callable[[], object]) -> bool:
        before = hardware.default_generator(feed.device).get_state()
        action()
        return not before.equal(hardware.default_generator(feed.device).get_state())

    buffers, host_draws = lane.replica.buffers(), _host_generators()
    batch = min(feed.recipe.batch_size, max(map(len, feed.indices)))
    try:
        train(1)
        lone_ok = True
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        if feed.recipe.batch_size == 1:
            raise InputError("this model's BatchNorm needs a batch_size of 2 or more") from error
        lone_ok = False
    # Known from one sample, since a few huge images might already be too many to try.
    activations = batch * max(0, saved[-1] - 2 * server.weights.nbytes)
    check_step_fits(activations, hardware.free_memory(feed.device))
    upload = train(2)
    is_random = draws(lambda: train(2))  # by now the client has state, and its steps use it
    train(3)
    per_sample = max(0, saved[-1] - saved[-2])
    test = [(feed.x_test[:2], feed.y_test[:2])]
    random_eval = draws(lambda: lane.score(server.snapshot, server.counters, None, test))

    # A replayed graph would miss what the model does in Python alone.
    rebinds = any(a is not b for a, b in zip(buffers, lane.replica.buffers(), strict=True))
    captured = feed.device.type == "cuda" and not rebinds and host_draws == _host_generators()
    plan = dataclasses.replace(
        plan, random=is_random, random_eval=random_eval, lone_ok=lone_ok, captured=captured
    )
    held = [s.weights if isinstance(s, Replica) else s for s in lane.slots.values()]
    vectors = 6 * server.weights.nbytes + sum(tensor.nbytes for tensor in held)
    state = sum(tensor.nbytes for tensor in client.state.values())
    return plan, Needs(vectors + 3 * batch * per_sample + 2 * upload, upload, state)


def check_step_fits(needed: float, free: float) -> None:
    check_memory("one training step", needed, free, "lower image_size or batch_size")


def _refuse_narrow_maps(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    # For such a map, oneDNN's bfloat16 weight gradient reads memory that it never wrote.
    if inputs[0].shape[-1] < layer.stride[-1]:
        raise InputError(
            "on a CPU, bfloat16 is wrong for a feature map narrower than its convolution's "
            "stride, which this model has; use precision='auto'"
        )


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
