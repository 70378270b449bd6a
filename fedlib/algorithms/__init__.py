"""The algorithms, a file to a family. Each states only its difference from FedAvg."""

import dataclasses
import functools
import re
from collections.abc import Callable
from numbers import Real

from fedlib.algorithms.authorship import check_spelling, check_upgrade
from fedlib.algorithms.base import FedAvg, Wrapper, parts_of
from fedlib.algorithms.compressed import Compressed
from fedlib.algorithms.drift import FedNova, Scaffold
from fedlib.algorithms.harmofl import HarmoFL
from fedlib.algorithms.logits import FedLC, FedRS
from fedlib.algorithms.moon import Moon
from fedlib.algorithms.personal import Alone, FedBN, FedPer
from fedlib.algorithms.private import Private
from fedlib.algorithms.regularised import FedDyn, FedProx
from fedlib.algorithms.robust import Robust
from fedlib.algorithms.server import FedAdam, FedAvgM, FedYogi
from fedlib.data.federation import Federation
from fedlib.errors import InputError
from fedlib.recipe import Recipe
from fedlib.specs import build
from fedlib.store.identity import describe

ALL = (
    *(FedAvg, FedDyn, FedRS, Scaffold, FedLC, FedAvgM),
    *(FedProx, Moon, HarmoFL, FedNova, FedAdam, FedYogi),
    *(FedBN, FedPer, Alone),
)
BY_NAME = {kind().name: kind for kind in ALL}
WRAPPERS = {"compressed": Compressed, "private": Private, "robust": Robust}


def resolve(algorithm: FedAvg | str) -> FedAvg:
    """An algorithm, or its name with any settings: "feddyn:alpha=0.1", "robust:rule=krum+moon"."""
    if isinstance(algorithm, str):
        return _parse(algorithm)
    if not isinstance(algorithm, FedAvg):
        raise InputError(f"algorithm must be an instance, like fl.FedAvg(), not {algorithm!r}")
    for part in parts_of(algorithm):
        check_spelling(part)
        check_upgrade(part)
    return algorithm


def _parse(text: str) -> FedAvg:
    outer, *inner = re.split(r"\+(?!\d)", text, maxsplit=1)  # but not the plus of 1e+16
    wrapped = _parse(inner[0]) if inner else FedAvg()
    wrappers = {name: functools.partial(kind, wrapped) for name, kind in WRAPPERS.items()}
    if inner:
        return build(outer, wrappers, "wrapper")
    makers: dict[str, Callable[..., FedAvg]] = {**BY_NAME, **wrappers}
    return build(outer, makers, "algorithm")


def default_for(federation: Federation, recipe: Recipe | None = None) -> FedAvg:
    """The algorithm where none is named.

    Adam moves a column of noise as fast as one that matters, which a table of few rows cannot bear.
    """
    if federation.resolve(recipe).is_folded and not federation.is_short_of_rows:
        return FedAdam(server_rate=0.02, beta1=0.7, tau=1e-4, averaging=0.7)
    return FedAvg()


def label(algorithm: FedAvg) -> str:
    """Its name with the settings that are not its defaults: what `resolve` reads."""
    return "+".join(map(_own_label, parts_of(algorithm)))


def _own_label(algorithm: FedAvg) -> str:
    name = algorithm.name
    if isinstance(algorithm, Wrapper):
        name = name.removesuffix(f"+{algorithm.algorithm.name}")
    defaults = {field.name: field.default for field in dataclasses.fields(algorithm)}
    plain = {k: v for k, v in vars(algorithm).items() if v is None or isinstance(v, Real | str)}
    changed = [f"{k}={describe(v)}" for k, v in plain.items() if v != defaults.get(k)]
    return f"{name}:{','.join(changed)}".rstrip(":")
