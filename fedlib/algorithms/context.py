"""What an algorithm's hooks are handed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fedlib import metrics
from fedlib.errors import InputError, check_count
from fedlib.recipe import Recipe

if TYPE_CHECKING:
    from fedlib.engine.spare import Spare

Tensors = dict[str, Tensor]
Terms = dict[str, Any]
USUAL_COLUMNS = (
    "round",
    *metrics.NAMES,
    "loss",
    "train_loss",
    "validation_loss",
    "megabytes",
    "seconds",
)


class Snapshot(NamedTuple):
    """A model's values.

    weights: its trainable parameters, flat, in the order of `model.parameters()`.
    buffers: its float buffers, such as BatchNorm's statistics, flat, in the model's order.
    """

    weights: Tensor
    buffers: Tensor


class Upload(NamedTuple):
    """All that a client sends in a round. `_replace` gives a changed copy.

    weights: its trained parameters, flat. Personal layers have the server's values.
    buffers: its float buffers, flat.
    counters: its integer buffers.
    extras: what `finish` returned.
    loss: its mean training loss, or NaN if any of its weights is not finite.
    samples: how many training samples it holds, which is its weight in the mean.
    importance: if set, what its `weights` count for in the mean, in place of its samples.
    indices: if set, `weights` holds the values at these places alone, and the others are the
        server's. The server fills them in before any of its hooks sees the upload.
    client: the sender's index, which the server sets.
    """

    weights: Tensor
    buffers: Tensor
    counters: list[Tensor]
    extras: Tensors
    loss: Tensor
    samples: int
    importance: float | None = None
    indices: Tensor | None = None
    client: int | None = None


@dataclass
class Server:
    """The global model. A client's hooks see a copy, and must change nothing in it.

    weights: the trainable parameters, flat, in the order of `model.parameters()`.
    buffers: the float buffers, flat. In `aggregate` they are already the clients' weighted mean,
        and what it leaves here is kept.
    counters: the integer buffers, each the maximum over the last round's clients.
    recipe: the run's `Recipe`.
    clients: how many clients the federation has.
    shape: one sample's shape, as the model reads it.
    round: the current round, counted from 1.
    cohort: how many clients train in this round.
    state: the algorithm's own tensors, which last for the run.
    slices: for each trainable parameter's name, where it lies in any flat vector of weights.
    buffer_slices: the same for the float buffers.
    personal: how many of the weights stay on the clients.
    logged: what `log` was given in this round. It is None in a client's copy.
    rng: this round's random stream, which uses all of the seed. It is None in a client's copy.
    """

    weights: Tensor
    buffers: Tensor
    counters: list[Tensor]
    recipe: Recipe
    clients: int
    shape: tuple[int, ...]
    round: int = 0
    cohort: int = 0
    state: Tensors = field(default_factory=dict)
    slices: dict[str, slice] = field(default_factory=dict)
    buffer_slices: dict[str, slice] = field(default_factory=dict)
    personal: int = 0
    logged: dict[str, float] | None = field(default_factory=dict)
    rng: np.random.Generator | None = None

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.weights, self.buffers)

    def log(self, **values: float | Tensor) -> None:
        """Add numbers to this round's row of the history."""
        if self.logged is None:
            raise InputError("only the server's hooks can log; return the value from `finish`")
        for name, value in values.items():
            if name in USUAL_COLUMNS:
                raise InputError(f"the history already has {name!r}; log it under another name")
            if not isinstance(value, Real) and getattr(value, "shape", None) != ():
                raise InputError(f"server.log takes single numbers, and {name} is {value!r}")
            if self.logged.setdefault(name, float(value)) != float(value) and not math.isnan(value):
                raise InputError(f"this round, or its wrapper, also logs {name!r}; rename one")


def check_upload(hook: str, upload: object, server: Server) -> Upload:
    if not isinstance(upload, Upload):
        raise InputError(f"`{hook}` must return an fl.Upload, not {type(upload).__name__}")
    weights = server.weights.shape if upload.indices is None else (len(upload.indices),)
    for part, shape in {"weights": weights, "buffers": server.buffers.shape, "loss": ()}.items():
        value = getattr(upload, part)
        if not isinstance(value, Tensor) or value.shape != shape:
            raise InputError(f"`{hook}` must return {part} as a tensor of shape {tuple(shape)}")
    return upload


@dataclass(init=False)
class Client:
    """One client in one round. A hook may set `state`, and `begin` may set `steps`.

    index: its position among the clients, from 0.
    label_counts: how many training samples of each class it holds.
    share: q, its part of all samples.
    weight: p, its part of this round's samples.
    steps: how many local steps it takes in this round.
    state: the algorithm's own tensors, empty at first, which last between its rounds.
    start: the model that it starts from: the server's, with its personal layers.
    counters: the integer buffers that it starts from.
    round: the current round.
    spare: the engine's, for the methods below.
    terms: after `begin`, what that returned, as the steps left it.
    """

    index: int
    label_counts: Tensor
    share: float
    weight: float
    steps: int
    state: Tensors
    start: Snapshot
    counters: list[Tensor]
    round: int
    spare: Callable[[], "Spare"]
    terms: Terms

    def __init__(self, *values: Any, **named: Any) -> None:
        # Past __setattr__, which guards against hooks.
        vars(self).update(zip(self.__match_args__, values, strict=False), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "steps" and "terms" not in vars(self):
            check_count("client.steps", value)
        elif name != "state":
            raise InputError(
                f"setting client.{name} would do nothing; set state, or steps in begin"
            )
        vars(self)[name] = value

    def train(self, start: Snapshot, terms: Terms) -> Snapshot:
        """A second model: this round's steps taken again, from this start and with these terms."""
        return self.spare().train_again(self, start, terms)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over its training samples and labels, as steps without `transform` read them."""
        return self.spare().one_pass(self)

    def network(self, model: Snapshot) -> nn.Module:
        """A frozen network in eval mode, with these values."""
        return self.spare().network(model)
