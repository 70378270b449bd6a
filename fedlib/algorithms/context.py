"""What an algorithm's hooks are handed."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fedlib.engine.replica import Snapshot
from fedlib.errors import InputError, check_count
from fedlib.recipe import Recipe

Tensors = dict[str, Tensor]
Terms = dict[str, Any]


@dataclass
class Server:
    """The global model. Only `aggregate` may change anything here.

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

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.weights, self.buffers)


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
    terms: in `finish`, what `begin` returned, as the steps left it.
    """

    index: int
    label_counts: Tensor
    share: float
    weight: float
    steps: int
    state: Tensors
    start: Snapshot
    counters: list[Tensor]
    terms: Terms

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(self.__annotations__, values, strict=False), **named)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "steps" and "terms" not in vars(self):
            check_count("client.steps", value)
        elif name != "state":
            raise InputError(
                f"setting client.{name} would do nothing; set state, or steps in begin"
            )
        vars(self)[name] = value
