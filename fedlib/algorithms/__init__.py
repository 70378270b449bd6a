"""The algorithms, a file to a family. Each states only its difference from FedAvg."""

import dataclasses
from numbers import Real

from fedlib.algorithms.authorship import check_spelling
from fedlib.algorithms.base import FedAvg
from fedlib.algorithms.drift import FedNova, Scaffold
from fedlib.algorithms.harmofl import HarmoFL
from fedlib.algorithms.logits import FedLC, FedRS
from fedlib.algorithms.moon import Moon
from fedlib.algorithms.personal import Alone, FedBN, FedPer
from fedlib.algorithms.regularised import FedDyn, FedProx
from fedlib.algorithms.server import FedAdam, FedAvgM, FedYogi
from fedlib.errors import InputError
from fedlib.specs import build
from fedlib.store.identity import describe

ALL = (
    *(FedAvg, FedDyn, FedRS, Scaffold, FedLC, FedAvgM),
    *(FedProx, Moon, HarmoFL, FedNova, FedAdam, FedYogi),
    *(FedBN, FedPer, Alone),
)
BY_NAME = {kind().name: kind for kind in ALL}


def resolve(algorithm: FedAvg | str) -> FedAvg:
    """An algorithm, or its name with any settings: "feddyn:alpha=0.1"."""
    if isinstance(algorithm, str):
        return build(algorithm, BY_NAME, "algorithm")
    if not isinstance(algorithm, FedAvg):
        raise InputError(f"algorithm must be an instance, like fl.FedAvg(), not {algorithm!r}")
    check_spelling(algorithm)
    return algorithm


def label(algorithm: FedAvg) -> str:
    """Its name with the settings that are not its defaults: what `resolve` reads."""
    defaults = {field.name: field.default for field in dataclasses.fields(algorithm)}
    plain = {k: v for k, v in vars(algorithm).items() if v is None or isinstance(v, Real | str)}
    changed = [f"{k}={describe(v)}" for k, v in plain.items() if v != defaults.get(k)]
    return f"{algorithm.name}:{','.join(changed)}".rstrip(":")
