"""What the round asks of a back end."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from fedlib.engine.step import Lane

Result = TypeVar("Result")
# Work on a lane, which pauses after each step and then returns its result.
Steps = Generator[None, None, Result]


class Backend(Protocol):
    lanes: list[Lane]

    def map(
        self,
        work: Callable[[Any, Any], Steps[Result]],
        items: Iterable[Any],
        cores: Callable[[Any], int] = ...,
    ) -> Iterator[Result]:
        """Each item's result in the items' order, with few waiting at a time.

        `cores` says how many of a CPU's an item may use.
        """

    def close(self) -> None: ...


def to_the_end(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value
