"""How a choice of algorithm is shown: as text, as HTML, as JSON and as the code that trains it."""

import dataclasses
import itertools
import json
import sys
import traceback
from typing import Any

import numpy as np
import pandas as pd

import fedlib as fl
from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.data.federation import Federation
from fedlib.display import as_html
from fedlib.recipe import Recipe

NOT_THE_USERS = ("fedlib", "IPython", "decorator", "pprint")  # between a cell and its display


class Report:
    federation: Federation | None  # none where only its fingerprint was given
    algorithm: FedAvg
    recipe: Recipe
    verdict: str

    @property
    def metric(self) -> str:
        return self.recipe.metric

    def _tables(self) -> dict[str, pd.DataFrame]:
        """What is shown, by title."""
        raise NotImplementedError

    def _details(self) -> dict[str, Any]:
        """What else its JSON holds."""
        raise NotImplementedError

    def _tuned(self) -> dict[str, Any]:
        """The settings of the recipe that were chosen too."""
        return {}

    @property
    def code(self) -> str:
        """It runs where it is shown. What cannot be written out goes by the user's name for it."""
        names = _users_names()
        library = names.get(id(fl), "fl")
        arguments = []
        for part in ("federation", "algorithm", "recipe"):
            value = getattr(self, part)
            attribute = f"{names.get(id(self), '_')}.{part}"  # `_` is the last result shown
            known = _written(value, library) or names.get(id(value), attribute)
            arguments.append(part if value is None else known)
        return f"{library}.train({', '.join(arguments)})"

    @property
    def options(self) -> str:
        """For `fedlib train`."""
        chosen = {"algorithm": algorithms.label(self.algorithm), **self._tuned()}
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items())

    def to_json(self) -> dict[str, Any]:
        whole = {"algorithm": algorithms.label(self.algorithm), **self._tuned()}
        whole |= {"metric": self.metric, "verdict": self.verdict, "code": self.code}
        for name, detail in self._details().items():
            is_table = isinstance(detail, pd.DataFrame)
            whole[name] = json.loads(detail.to_json(orient="records")) if is_table else detail
        return whole

    def findings(self) -> str:
        """The verdict and its tables."""
        tables = [
            f"{title}:\n{table.to_string(index=False, na_rep='')}"
            for title, table in self._tables().items()
        ]
        return "\n\n".join([self.verdict, *tables])

    def _how_to_train(self) -> list[str]:
        return [] if self.federation is None else ["Train with", self.code]

    def __repr__(self) -> str:
        return "\n\n".join([self.findings(), *self._how_to_train()[1:]])

    def _repr_html_(self) -> str:
        tables = itertools.chain.from_iterable(self._tables().items())
        return as_html(self.verdict, *tables, *self._how_to_train(), index=False, na_rep="")


def _written(value: Any, library: str) -> str | None:
    """Code that makes it, if it is a plain value or one of the library's, made of such."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    kind = type(value).__name__
    home = fl.partition if isinstance(value, fl.partition.Partition) else fl
    if not dataclasses.is_dataclass(value) or getattr(home, kind, None) is not type(value):
        return None
    usual = {field.name: field.default for field in dataclasses.fields(value)}
    settings = {name: getattr(value, name) for name in usual}
    settings = {name: v for name, v in settings.items() if repr(v) != repr(usual[name])}
    if isinstance(value, Recipe):
        settings = value.given
    parts = {name: _written(setting, library) for name, setting in settings.items()}
    if None in parts.values():
        return None
    arguments = ", ".join(f"{name}={text}" for name, text in parts.items())
    return f"{home.__name__.replace('fedlib', library)}.{kind}({arguments})"


def _users_names() -> dict[int, str]:
    """The variables of the code that called the library, by the id of what they hold."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in NOT_THE_USERS:
            variables = frame.f_globals | dict(frame.f_locals)
            return {id(value): name for name, value in variables.items() if name[0].isalpha()}
    return {}
