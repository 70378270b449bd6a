"""Successive halving: train many settings a little, and go on with those that lead."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedlib import metrics
from fedlib.selection.trials import Curve, Trial

REVISION = 2  # raise it when a search would come to choose otherwise
RUNGS = (1 / 9, 1 / 3, 1)  # shares of a full run
RISE = 0.5
RATE_STEP = 3


@dataclasses.dataclass
class Halving:
    """`train` gives each trial's curve up to a round, going on from where it stopped.

    The first trial always finishes, and so does the best of each of the `kinds`, as far as there
    are places in the final. `expected` is what a trial should yet gain after a share of the rounds.
    """

    train: Callable[[Sequence[Trial], int], list[Curve]]
    rounds: int
    budget: float  # in full runs
    spent: int = 0  # rounds of the budget that went on something else
    kinds: Sequence[Callable[[Trial], bool]] = ()
    expected: Callable[[Trial, float], float] = lambda *_: 0.0
    given: dict[Trial, int] = dataclasses.field(default_factory=dict)  # rounds, so far

    def run(self, trials: Sequence[Trial]) -> None:
        """`trials` come in order of promise. The leaders' variants join them on the way."""
        first, second, last = (max(1, round(share * self.rounds)) for share in RUNGS)
        finalists = int(self.budget / 2) + 1
        spare = self._left() - finalists * last
        leaders = [*trials, *(variant for trial in trials for variant in trial.variants())]
        if self.budget < len(leaders) and spare >= first:
            early = self._rung(trials, first, finalists * first + spare / 2)
            leaders = self._ranked(self._widened(early, first, finalists * (last - first)))
            varied = [trial for trial in leaders if trial.variants()][:2]
            newcomers = [v for trial in varied for v in trial.variants()][: int(self.budget / 3)]
            listed = leaders[:finalists] + newcomers + leaders[finalists:]
            reserve = finalists * (last - second)
            middle = self._rung(listed, second, self._left() - reserve)
            leaders = self._ranked(self._widened(middle, second, reserve)) + leaders
        else:
            leaders = [trials[0], *self._favoured(leaders)]
        self.finish(leaders)

    def finish(self, trials: Sequence[Trial]) -> None:
        """Train to the end as many as the budget pays for. A better rate may then overspend it."""
        self._widened(self._rung(trials, self.rounds, self._left()), self.rounds, -math.inf)

    def _left(self) -> int:
        return math.floor(self.budget * self.rounds + 1e-9) - self.spent - sum(self.given.values())

    def _rung(self, listed: Sequence[Trial], until: int, spend: float) -> dict[Trial, Curve]:
        """Train as many of these, in order, as so many rounds pay for."""
        chosen = []
        for trial in dict.fromkeys(listed):
            cost = until - self.given.get(trial, 0)
            if cost <= spend:
                chosen.append(trial)
                self.given[trial] = until
                spend -= cost
        return dict(zip(chosen, self.train(chosen, until), strict=True))

    def _widened(self, curves: dict[Trial, Curve], until: int, keep: float) -> dict[Trial, Curve]:
        """While the leader's rate is the highest or lowest tried, try the next one beyond it."""
        while (promise := self._promise(curves)) and self._left() - until >= keep:
            leader = max(promise, key=promise.__getitem__)
            rates = sorted({trial.learning_rate for trial in self.given})
            if len(rates) == 1 or leader.learning_rate in rates[1:-1]:
                break
            factor = RATE_STEP if leader.learning_rate == rates[-1] else 1 / RATE_STEP
            curves = curves | self._rung([leader.scaled(factor)], until, until)
        return curves

    def _promise(self, curves: Mapping[Trial, Curve]) -> dict[Trial, float]:
        promise = {}
        for trial, curve in curves.items():
            if curve and self.given[trial] == self.rounds:
                promise[trial] = metrics.score(curve)
            elif curve:
                promise[trial] = _projected(curve) + self.expected(trial, len(curve) / self.rounds)
        return promise

    def _ranked(self, curves: Mapping[Trial, Curve]) -> list[Trial]:
        promise = self._promise(curves)
        own = next(iter(self.given))
        best = sorted(promise, key=promise.__getitem__, reverse=True)
        return list(dict.fromkeys([own, *self._favoured(best)]))

    def _favoured(self, order: Sequence[Trial]) -> list[Trial]:
        firsts = [next(filter(kind, order), None) for kind in self.kinds]
        return [*filter(None, firsts), *order]


def _projected(curve: list[float]) -> float:
    """The latest level, with some of its recent rise: a low rate starts slowly and goes far."""
    span = max(1, len(curve) // 4)
    level = float(np.mean(curve[-span:]))
    return level + RISE * (level - float(np.mean(curve[-2 * span : -span] or [level])))
