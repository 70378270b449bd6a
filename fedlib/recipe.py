"""How to train, whatever the algorithm.

The command line makes its options from `Recipe`, so importing this file must not import torch.
"""

import copy
import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import fedlib as fl
from fedlib import metrics
from fedlib.errors import InputError, check_choice, check_count, check_number
from fedlib.specs import later

if TYPE_CHECKING:
    from torch import nn

Value = TypeVar("Value")
FOLDED = ("ensemble", "linear")  # the models whose members each hold out a fold
USUAL_RATES = {"sgd": 0.05, "adam": 0.001, "adamw": 0.001}


class Default:
    """Marks a setting that nobody gave. The mark survives `dataclasses.replace` and pickling."""

    def __deepcopy__(self, memo: dict) -> object:
        return plain(self)  # so that `dataclasses.asdict` gives plain values


class DefaultInt(Default, int): ...


class DefaultFloat(Default, float): ...


class DefaultText(Default, str): ...


MARKED: dict[type, type] = {int: DefaultInt, float: DefaultFloat, str: DefaultText}
UNMARKED = {marked: plain for plain, marked in MARKED.items()}


def default(value: Value) -> Value:
    return MARKED[type(value)](value)


def plain(value: Value) -> Value:
    return UNMARKED[type(value)](value) if isinstance(value, Default) else value


@dataclass(frozen=True)
class Recipe:
    """`model` is a name, a `Network`, a callable from the number of classes, or a module.

    "auto" is the CNN for images, "ensemble" for tables, and the MLP for all else. A module is
    copied, and its weights are the starting point. "ensemble" and "linear" have defaults of their
    own, and stop once `patience` rounds have brought no lower validation loss.
    `learning_rate` is 0.05 for SGD and 0.001 for Adam unless given, and
    `schedule="cosine"` lowers it round by round. `local_steps` takes the place of `local_epochs`.
    `standardise=False` leaves the inputs unscaled. `precision="auto"` trains on images in bfloat16,
    with float32 weights, where the hardware has it. `metric="auto"` is accuracy, or balanced
    accuracy where the largest class is over twice the smallest.

    A setting that is given is always obeyed. The others follow the data and the given ones.
    """

    model: "str | fl.Network | Callable[..., nn.Module]" = default("auto")
    rounds: int = default(60)
    local_epochs: int = default(5)
    batch_size: int = default(50)
    learning_rate: float = default(0.05)
    momentum: float = default(0.0)
    weight_decay: float = default(1e-3)
    clip_norm: float | None = default(10.0)
    participation: float = default(1.0)
    augment: bool = False
    precision: str = default("auto")
    schedule: str = default("constant")
    standardise: bool = True
    optimiser: str = later(default("sgd"))
    local_steps: int | None = later(None)
    score_every: int = later(default(1))
    metric: str = later(default("auto"))
    patience: int | None = later(None)

    def __post_init__(self) -> None:
        settings = vars(self)  # the class is frozen to all but itself
        # `replace` passes on every setting. A call that leaves some out has given the others.
        left_out = [name for name, value in settings.items() if value is getattr(Recipe, name)]
        is_new = any(isinstance(settings[name], Default) for name in left_out)
        for name, value in settings.items():
            if isinstance(value, Default):
                given = is_new and name not in left_out
                settings[name] = plain(value) if given else default(plain(value))
        for name, value in self.given.items():
            if isinstance(value, np.generic):
                settings[name] = value.item()
            if name in ("optimiser", "metric"):
                settings[name] = re.sub("[- ]", "_", str(value).lower())
        check_choice("optimiser", self.optimiser, USUAL_RATES)
        suits_the_data = self.optimiser == "sgd" and self.is_folded
        if (
            self.learning_rate is None
            or isinstance(self.learning_rate, Default)
            and not suits_the_data
        ):
            settings["learning_rate"] = default(USUAL_RATES[self.optimiser])
        self._check()

    def _check(self) -> None:
        check_choice("metric", self.metric, ("auto", *metrics.NAMES))
        if self.momentum and self.optimiser != "sgd":
            raise InputError(f"momentum is a setting of SGD; {self.optimiser} has its own")
        for name in ("local_steps", "patience"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if isinstance(self.model, str):
            fl.Network.parse("cnn" if self.model == "auto" else self.model)
        elif not isinstance(self.model, fl.Network) and not callable(self.model):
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
    def given(self) -> dict[str, Any]:
        """The settings that its author chose. A switch counts only when it is thrown."""
        usual = {field.name: field.default for field in dataclasses.fields(self)}
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(value, Default) and value is not usual[name]
        }

    def resolved(self, model: str, metric: str, samples: int, clients: int) -> "Recipe":
        """With what suits a federation for the settings that were not given, or are "auto"."""
        chosen: dict[str, Any] = {"model": default(model), "metric": default(metric)}
        given = {k: v for k, v in self.given.items() if not (k in chosen and v == "auto")}
        recipe = dataclasses.replace(Recipe(), **chosen | given)
        if not recipe.is_folded:
            if recipe.patience:
                raise InputError(f"patience is a setting of {' and '.join(FOLDED)}")
            return recipe
        if recipe.augment:
            raise InputError(f"{recipe.model_name} is for tables, and cannot be augmented")
        suited = _for_tables(recipe, samples / clients)
        return dataclasses.replace(
            recipe, **{k: default(v) for k, v in suited.items() if k not in given}
        )

    @property
    def is_folded(self) -> bool:
        return isinstance(self.network, fl.Network) and self.network.name in FOLDED

    @property
    def network(self) -> "fl.Network | Callable[..., nn.Module]":
        if not isinstance(self.model, str):
            return self.model
        return fl.Network() if self.model == "auto" else fl.Network.parse(self.model)

    @property
    def model_name(self) -> str:
        if isinstance(self.network, fl.Network):
            return str(self.network)
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return f"own {name}" if name in fl.models.BY_NAME else name

    def rate(self, round_: int) -> float:
        """The learning rate of a round, counted from 1."""
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (round_ - 1) / self.rounds)) / 2

    def cohort_size(self, clients: int) -> int:
        return max(1, math.floor(self.participation * clients + 1e-9))  # 0.29 × 100 is 28.99…

    def settings(self) -> dict[str, Any]:
        """Every setting as a plain value, the model by name."""
        values = {name: plain(value) for name, value in vars(self).items()}
        return values | {"model": self.model_name}

    def __deepcopy__(self, memo: dict) -> "Recipe":
        return dataclasses.replace(self, **copy.deepcopy(self.given, memo))

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.given.items()}
        if callable(self.model):
            shown["model"] = self.model_name.removeprefix("own ")
        elif isinstance(self.model, fl.Network):
            shown["model"] = repr(self.model_name)
        return f"Recipe({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _for_tables(recipe: Recipe, mean_size: float) -> dict[str, Any]:
    """Every client takes as many steps as make about one pass over a client of the mean size."""
    batch = recipe.given.get(
        "batch_size", int(min(np.clip(mean_size / 100, 32, 512), max(8, mean_size)))
    )
    steps = int(np.clip(round(mean_size / batch), 1, 10))
    suited = {"batch_size": batch, "weight_decay": 0.0, "clip_norm": 4.5}
    if "local_epochs" not in recipe.given:
        suited["local_steps"] = steps
    if recipe.optimiser == "sgd":
        suited["learning_rate"] = 0.12 * (1 - recipe.momentum)
    if "rounds" not in recipe.given:
        suited |= {"rounds": 200, "patience": 10}
    return suited
