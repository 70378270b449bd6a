"""The names under which a run's record and its checkpoints are found."""

import dataclasses
import dis
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedlib.algorithms.base import FedAvg, overrides
from fedlib.data import sources
from fedlib.data.federation import Federation
from fedlib.engine import REVISION
from fedlib.engine.networks import initial_model
from fedlib.models import Network
from fedlib.recipe import Recipe
from fedlib.store.identity import describe, digest

Specification = dict[str, Any]


def specification(
    federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int, by_client: bool = False
) -> Specification:
    """Everything that decides a run's result, but for the bytes of built-in data."""
    recipe = federation.resolve(recipe)
    # A user's model is known by what it builds, wherever its code and weights came from.
    own = not isinstance(recipe.network, Network)
    model = initial_model(recipe, federation.dataset, seed) if own else recipe.network
    metric = "auto" if recipe.metric == "accuracy" else recipe.metric
    whole = {
        "revision": [REVISION, algorithm.revision],
        "federation": federation.specification(),
        "algorithm": describe(algorithm),
        "recipe": describe(dataclasses.replace(recipe, model=model, metric=metric)),
        "seed": describe(seed),
    }
    # Each of these revisions is of the runs that it touches, and of no others.
    if recipe.standardise and _holds_numbers(federation) and federation.source.needs_scaling:
        whole["scaled"] = True
    if _relies_on_revised_hooks(algorithm):
        whole["hooks"] = 2
    if by_client or overrides(algorithm, "personal"):
        whole["test clients"] = sources.is_built_in(federation.data) or describe(
            federation.test_owners
        )
    return whole


def _holds_numbers(federation: Federation) -> bool:
    return not sources.is_built_in(federation.data) and federation.source.x_train.dtype != np.uint8


def _relies_on_revised_hooks(algorithm: FedAvg) -> bool:
    """Whether its own code does something that once had no effect, or a wrong one."""
    for hook in ("begin", "loss", "gradient", "correct", "aggregate"):
        function = getattr(algorithm, hook)
        if not hasattr(function, "__code__") or str(function.__module__).startswith("fedlib."):
            continue
        for before, step in itertools.pairwise(dis.get_instructions(function)):
            sets = step.opname == "STORE_ATTR" and step.argval in ("steps", "buffers")
            returns = step.opname == "RETURN_VALUE" and before.argrepr != "None"
            flattens = hook == "loss" and "parameters" in step.argrepr
            if hook == "gradient" or sets or flattens or hook == "correct" and returns:
                return True
    return False


def synonyms(whole: Specification, federation: Federation) -> list[Specification]:
    """With those under which the same work was stored before `standardise` scaled numbers."""
    if whole["recipe"]["standardise"] or not _holds_numbers(federation):
        return [whole]
    return [whole, whole | {"recipe": whole["recipe"] | {"standardise": True}}]


def run_keys(federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int) -> Iterator[str]:
    """This run's key, and then those of the runs that it can go on from, the longest first."""
    whole = specification(federation, algorithm, recipe, seed)
    if whole["recipe"].get("metric") != "auc":  # a history has both accuracies
        whole["recipe"].pop("metric", None)
    for rounds in range(
        recipe.rounds, 0 if recipe.schedule == "constant" else recipe.rounds - 1, -1
    ):
        for same in synonyms(whole, federation):
            work = digest(same | {"recipe": same["recipe"] | {"rounds": rounds}})
            yield f"{work}-{federation.source.digest[:8]}"
