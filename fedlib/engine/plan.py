"""How a run is carried out. None of it changes the result beyond rounding."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from fedlib.algorithms.base import FedAvg
from fedlib.engine.feed import Feed


@dataclass(frozen=True)
class Resources:
    """What the caller asks for. None leaves the choice to the engine."""

    device: str | torch.device | None = None
    lanes: int | None = None
    compile: bool | None = None
    stacked: bool | None = None
    replay: bool | None = None
    spread: bool = True  # a client with most of a round's work may take several cores
    runs_alike: int = 1  # in this process, which share what is compiled
    keep_checkpoint: bool = False  # of a finished job
    fresh: bool = False  # a job takes nothing from a finished run's checkpoint
    is_small: threading.Event = field(default_factory=threading.Event)  # set for a sweep to see
    cancel: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Plan:
    """What the engine chose. The defaults are the plain path, which is right for any code."""

    own_code: bool = True  # a user wrote some of the model or the algorithm
    own_step: bool = True  # or of the hooks of the step
    as_written: bool = True  # and nobody vouches for it
    random: bool = True  # a step may draw from the global generators, as dropout does
    random_eval: bool = True  # so may the model in eval mode
    least_batch: int = 1  # BatchNorm may need two samples
    scoring_batch: int = 100
    wrapped: bool = False  # the logits are part of a larger output
    guarded: bool = False  # it needs SafeConvolutions
    mixed: bool = False  # bfloat16 under float32 weights
    channels_last: bool = False
    packed: bool = False  # the replicas' weights are channels-last too
    captured: bool = False  # the step is recorded, and replayed
    compiled: bool = False
    stack: int = 1  # how many clients may take a step together
    padded: bool = False  # they may do so with batches of different sizes


class Setup(NamedTuple):
    """What the clients' half needs for a whole run."""

    model: nn.Module
    algorithm: FedAvg
    feed: Feed
    plan: Plan = Plan()
    seed: int = 0
