"""The names under which a run's record and its checkpoints are found."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from fedlib.algorithms import FedAvg, FedPer
from fedlib.algorithms.authorship import is_built_in
from fedlib.algorithms.base import decides_by_prior, overrides, parts_of
from fedlib.algorithms.personal import is_weight_layer
from fedlib.data import sources
from fedlib.data.dataset import Dataset
from fedlib.data.federation import Federation
from fedlib.engine import REVISION, hardware, networks
from fedlib.engine.fast.convolutions import SafeConvolutions
from fedlib.engine.fast.internals import gradient_hooks
from fedlib.engine.randomness import Generators
from fedlib.engine.replica import copy_of
from fedlib.engine.simulation import keeps_offsets
from fedlib.models import Network
from fedlib.recipe import Recipe
from fedlib.store.identity import describe, digest

Specification = dict[str, Any]


def specification(
    federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int, by_client: bool = False
) -> Specification:
    """Everything that decides a run's result, but for the bytes of built-in data."""
    recipe = federation.resolve(recipe)
    model = recipe.network
    if not isinstance(model, Network):  # known by what it builds, wherever that came from
        model = networks.initial_model(recipe, federation.dataset, seed)
    metric = "auto" if recipe.metric == "accuracy" else recipe.metric
    whole = {
        "revision": [REVISION, *(part.revision for part in parts_of(algorithm))],
        "federation": federation.specification(),
        "algorithm": describe(algorithm),
        "recipe": describe(dataclasses.replace(recipe, model=model, metric=metric)),
        "seed": describe(seed),
    }
    if by_client or overrides(algorithm, "personal") or keeps_offsets(federation, recipe):
        built_in = sources.is_built_in(federation.data)
        whole["test clients"] = built_in or describe(federation.test_owners)
    is_validated = recipe.is_folded or federation.validation
    is_users = not sources.is_built_in(federation.data)
    if is_validated and is_users and federation.source.groups is not None:
        whole["people"] = describe(federation.source.groups)
    return whole | _marks(federation, algorithm, recipe, model)


def _marks(
    federation: Federation, algorithm: FedAvg, recipe: Recipe, model: nn.Module | Network
) -> Specification:
    """Each marks the runs whose results differ from an earlier release's, and no others."""
    marks: Specification = {}
    if recipe.standardise and _holds_numbers(federation) and federation.source.needs_scaling:
        marks["scaled"] = True
    if decides_by_prior(algorithm, recipe):
        marks["decision"] = "by prior"
    if not is_built_in(algorithm):
        marks["hooks"] = 3
    if isinstance(model, nn.Module) and _needs_plain_steps(model, federation.dataset):
        marks["layers"] = 2
    if isinstance(model, nn.Module) and any(map(gradient_hooks, model.parameters())):
        marks["gradient hooks"] = describe(list(map(gradient_hooks, model.parameters())))
    if isinstance(algorithm, FedPer) and _keeps_a_norm(algorithm, model, federation):
        marks["personal"] = 2
    return marks


def synonyms(whole: Specification, federation: Federation) -> list[Specification]:
    """Format 1 never scaled numbers, so its runs with `standardise` equal those without."""
    if whole["recipe"]["standardise"] or not _holds_numbers(federation):
        return [whole]
    return [whole, whole | {"recipe": whole["recipe"] | {"standardise": True}}]


def run_keys(federation: Federation, algorithm: FedAvg, recipe: Recipe, seed: int) -> Iterator[str]:
    """This run's key, and then those of the runs that it can go on from, the longest first."""
    whole = specification(federation, algorithm, recipe, seed)
    if whole["recipe"].get("metric") != "auc":  # a history has both accuracies
        whole["recipe"].pop("metric", None)
    longest = whole["recipe"]["rounds"]
    # A schedule depends on the number of rounds, and so may a user's hooks.
    extends = recipe.schedule == "constant" and is_built_in(algorithm)
    for rounds in range(longest, 0, -1) if extends else [longest]:
        for same in synonyms(whole, federation):
            work = digest(same | {"recipe": same["recipe"] | {"rounds": rounds}})
            yield f"{work}-{federation.source.digest[:8]}"


def _holds_numbers(federation: Federation) -> bool:
    return not sources.is_built_in(federation.data) and federation.source.x_train.dtype != np.uint8


def _needs_plain_steps(model: nn.Module, data: Dataset) -> bool:
    """Whether it pads an embedding, normalises its input, or leaves a parameter unused or moved."""
    pads = any(getattr(layer, "padding_idx", None) is not None for layer in model.modules())
    if pads or networks.normalises(model):
        return True
    with hardware.engine_settings(), Generators():
        twin = copy_of(model)
        trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
        homes = [parameter.detach() for parameter in trained]
        logits = networks.logits_in(
            networks.run_on(twin, data.tensors[0][[0, -1]])[0], data.classes
        )
        with SafeConvolutions():
            logits.sum().backward()
    moved = any(p.data_ptr() != home.data_ptr() for p, home in zip(trained, homes, strict=True))
    return moved or any(parameter.grad is None for parameter in trained)


def _keeps_a_norm(algorithm: FedPer, model: nn.Module | Network, federation: Federation) -> bool:
    if isinstance(model, Network):
        return algorithm.layers > 1 and bool(model.norm or model.name.startswith("resnet"))
    layers = networks.layers_as_called(model, federation.dataset)
    return not all(is_weight_layer(layers[name]) for name in FedPer.personal(algorithm, layers))
