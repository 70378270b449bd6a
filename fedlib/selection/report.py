"""How a choice of algorithm is shown: as text, as HTML, as JSON and as the code that trains it."""

import itertools
import json
from typing import Any

import pandas as pd

from fedlib import algorithms
from fedlib.algorithms import FedAvg
from fedlib.display import as_html
from fedlib.recipe import Recipe


class Report:
    algorithm: FedAvg
    recipe: Recipe

    @property
    def metric(self) -> str:
        return self.recipe.metric

    @property
    def verdict(self) -> str:
        raise NotImplementedError

    def _tables(self) -> dict[str, pd.DataFrame]:
        """What is shown, by title."""
        raise NotImplementedError

    def _details(self) -> dict[str, Any]:
        """What else its JSON holds."""
        raise NotImplementedError

    def _tuned(self) -> dict[str, float]:
        """The settings of the recipe that were chosen too."""
        return {}

    @property
    def code(self) -> str:
        recipe = f"fl.{self.recipe!r}"
        if callable(self.recipe.model):  # the user's own, which only their recipe can name
            changes = "".join(f", {name}={value}" for name, value in self._tuned().items())
            recipe = f"dataclasses.replace(recipe{changes})" if changes else "recipe"
        prefix = "fl." if type(self.algorithm) in algorithms.ALL else ""
        return f"fl.train(federation, {prefix}{self.algorithm!r}, {recipe})"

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

    def __repr__(self) -> str:
        tables = [f"{title}:\n{t.to_string(index=False)}" for title, t in self._tables().items()]
        return "\n\n".join([self.verdict, *tables, self.code])

    def _repr_html_(self) -> str:
        tables = itertools.chain.from_iterable(self._tables().items())
        return as_html(self.verdict, *tables, f"Train with {self.code}", index=False)
