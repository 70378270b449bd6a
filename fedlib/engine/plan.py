"""What a lane is given: the work, and how it can be run."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from fedlib.algorithms.base import FedAvg
from fedlib.engine.feed import Feed


@dataclass(frozen=True)
class Plan:
    """How this model can be run, as found by trying it. It changes results by rounding alone."""

    mixed: bool = False
    channels_last: bool = False
    packed: bool = False  # the replicas' weights are channels-last too
    unwrap: bool = False  # the logits are part of a larger output
    guarded: bool = False  # it needs SafeConvolutions
    random: bool = False  # the step draws from torch's global generator, as dropout does
    random_eval: bool = False  # so does the model in eval mode
    lone_ok: bool = True  # it can train on a batch of one
    captured: bool = False  # the step is recorded, and replayed
    compiled: bool = False
    stack: int = 1  # how many clients may take a step together


class Work(NamedTuple):
    model: nn.Module
    algorithm: FedAvg
    feed: Feed
    plan: Plan
    seed: int = 0
