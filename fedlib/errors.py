"""What can go wrong, and the checks that say so in one line."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


class InputError(ValueError):
    """A file or setting that the user can mend. The message names it."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback, since no code is at fault."""
        return [f"{type(self).__name__}: {self}"]


class Diverged(RuntimeError):
    """Training produced a value that is not finite."""


def check_number(name: str, value: object, interval: str) -> None:
    """Require a finite number inside an interval written as in mathematics: "(0, 1]"."""
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) else math.nan
    on_closed_end = (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")
    if not (low < number < high or on_closed_end):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InputError(f"unknown {name} {value!r}{hint}; choose from {', '.join(choices)}")
