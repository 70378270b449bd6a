"""How to train, whatever the algorithm."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlib import metrics
from fedlib.errors import InputError, check_choice, check_count, check_number
from fedlib.models import BY_NAME, Network
from fedlib.store.identity import later

USUAL_RATES = {"sgd": 0.05, "adam": 0.001, "adamw": 0.001}


@dataclass(frozen=True)
class Recipe:
    """`model` is a name, a `Network`, a callable from the number of classes, or a module.

    "auto" is the CNN for images and the MLP for all else. A module is copied, and its weights are
    the starting point. `learning_rate` is 0.05 for SGD and 0.001 for Adam unless given, and
    `schedule="cosine"` lowers it round by round. `local_steps` takes the place of `local_epochs`.
    `standardise=False` leaves the inputs unscaled. `precision="auto"` trains on images in bfloat16,
    with float32 weights, where the hardware has it. `metric="auto"` is accuracy, or balanced
    accuracy where the largest class is over twice the smallest.
    """

    model: str | Network | Callable[..., Any] = "auto"
    rounds: int = 60
    local_epochs: int = 5
    batch_size: int = 50
    learning_rate: float = None  # type: ignore[assignment]
    momentum: float = 0.0
    weight_decay: float = 1e-3
    clip_norm: float | None = 10.0
    participation: float = 1.0
    augment: bool = False
    precision: str = "auto"
    schedule: str = "constant"
    standardise: bool = True
    optimiser: str = later("sgd")
    local_steps: int | None = later(None)
    score_every: int = later(1)
    metric: str = later("auto")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        object.__setattr__(self, "optimiser", str(self.optimiser).lower())
        object.__setattr__(self, "metric", re.sub("[- ]", "_", str(self.metric).lower()))
        check_choice("optimiser", self.optimiser, USUAL_RATES)
        check_choice("metric", self.metric, ("auto", *metrics.NAMES))
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", USUAL_RATES[self.optimiser])
        if self.momentum and self.optimiser != "sgd":
            raise InputError(f"momentum is a setting of SGD; {self.optimiser} has its own")
        if self.local_steps is not None:
            check_count("local_steps", self.local_steps)
        if isinstance(self.model, str):
            Network.parse("cnn" if self.model == "auto" else self.model)
        elif not isinstance(self.model, Network) and not callable(self.model):
            raise InputError(f"model must be a name, a callable or a module, not {self.model!r}")
        for name in ("rounds", "local_epochs", "batch_size", "score_every"):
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
        if not isinstance(self.model, str):
            return self.model
        return Network() if self.model == "auto" else Network.parse(self.model)

    @property
    def model_name(self) -> str:
        if isinstance(self.network, Network):
            return str(self.network)
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return f"own {name}" if name in BY_NAME else name

    def rate(self, round_: int) -> float:
        """The learning rate of a round, counted from 1."""
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (round_ - 1) / self.rounds)) / 2

    def cohort_size(self, clients: int) -> int:
        return max(1, math.floor(self.participation * clients + 1e-9))  # 0.29 × 100 is 28.99…

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        usual = {f.name: f.default for f in dataclasses.fields(self)}
        usual["learning_rate"] = USUAL_RATES[self.optimiser]
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def settings(self) -> dict[str, Any]:
        """Every setting as a plain value, the model by name."""
        return vars(self) | {"model": self.model_name}

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.changes().items()}
        if "model" in shown:
            shown["model"] = (
                self.model_name.split()[-1] if callable(self.model) else repr(self.model_name)
            )
        return f"Recipe({', '.join(f'{name}={value}' for name, value in shown.items())})"
