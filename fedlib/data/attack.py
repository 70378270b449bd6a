"""Clients that work against the federation."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fedlib.errors import InputError, check_choice, check_number
from fedlib.specs import build

KINDS = ("sign", "labels")


@dataclass(frozen=True)
class Attack:
    """This `share` of the clients, rounded down, attack in every round that they join.

    "sign" sends w + factor·(u − w) in place of the trained weights u. "labels" trains on class
    C − 1 − y in place of class y.
    """

    kind: str = "sign"
    share: float = 0.2
    factor: float = -5.0

    def __post_init__(self) -> None:
        check_choice("attack", self.kind, KINDS)
        check_number("share", self.share, "[0, 1]")
        check_number("factor", self.factor, "(-inf, 0)")
        if self.kind == "labels" and self.factor != Attack.factor:
            raise InputError("factor scales the updates of a 'sign' attack; 'labels' has none")

    @classmethod
    def parse(cls, text: str) -> "Attack":
        """From text such as "sign:share=0.2"."""
        return build(text, {kind: functools.partial(cls, kind) for kind in KINDS}, "attack")

    def attackers(self, clients: int, seed: int) -> np.ndarray:
        """Their positions. A larger share has all the attackers of a smaller one."""
        count = math.floor(self.share * clients + 1e-9)
        if self.share and not count:
            raise InputError(f"share={self.share} of {clients} clients is no attacker; raise it")
        stream = np.random.SeedSequence(seed, spawn_key=[1])  # not the one that splits the data
        return np.sort(np.random.default_rng(stream).permutation(clients)[:count])

    def __str__(self) -> str:
        factor = "" if self.factor == Attack.factor else f",factor={self.factor:g}"
        return f"{self.kind}:share={self.share:g}{factor}"
