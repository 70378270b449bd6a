"""How to train, whatever the algorithm."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedlib.errors import InputError, check_choice, check_count, check_number
from fedlib.models import Network


@dataclass(frozen=True)
class Recipe:
    """`model` is a name, a `Network`, a callable from the number of classes, or a module.

    A module is copied, and its weights are the starting point. `schedule="cosine"` lowers the
    rate round by round. `standardise=False` leaves pixels in [0, 1]. `precision="auto"` trains
    on images in bfloat16, with float32 weights, where the hardware has it.
    """

    model: str | Network | Callable[..., Any] = "cnn"
    rounds: int = 60
    local_epochs: int = 5
    batch_size: int = 50
    learning_rate: float = 0.05
    momentum: float = 0.0
    weight_decay: float = 1e-3
    clip_norm: float | None = 10.0
    participation: float = 1.0
    augment: bool = False
    precision: str = "auto"
    schedule: str = "constant"
    standardise: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.model, str):
            Network.parse(self.model)
        elif not isinstance(self.model, Network) and not callable(self.model):
            raise InputError(f"model must be a name, a callable or a module, not {self.model!r}")
        for name in ("rounds", "local_epochs", "batch_size"):
            check_count(name, getattr(self, name))
        check_number("learning_rate", self.learning_rate, "(0, inf)")
        check_number("momentum", self.momentum, "[0, 1)")
        check_number("weight_decay", self.weight_decay, "[0, inf)")
        check_number("participation", self.participation, "(0, 1]")
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, "(0, inf)")
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        check_choice("schedule", self.schedule, ("constant", "cosine"))

    @property
    def network(self) -> Network | Callable[..., Any]:
        return Network.parse(self.model) if isinstance(self.model, str) else self.model

    @property
    def model_name(self) -> str:
        if isinstance(self.network, Network):
            return str(self.network)
        return getattr(self.model, "__name__", type(self.model).__name__)

    def rate(self, round_: int) -> float:
        """The learning rate of a round, counted from 1."""
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (round_ - 1) / self.rounds)) / 2

    def cohort_size(self, clients: int) -> int:
        return max(1, math.floor(self.participation * clients + 1e-9))  # 0.29 × 100 is 28.99…

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.changes().items()}
        if "model" in shown:
            shown["model"] = self.model_name if callable(self.model) else repr(self.model_name)
        return f"Recipe({', '.join(f'{name}={value}' for name, value in shown.items())})"
