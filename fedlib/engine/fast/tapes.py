"""Replay a small step on a CPU as a list of operators, without Python's, autograd's or vmap's cost.

As in a CUDA graph, every tensor keeps its address. So a view is made once and never again, and
each operator writes where it wrote when it was recorded.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fedlib.engine.fast.internals import Watch, aten

MOST_BYTES = 2**28  # for one lane's tapes; further kinds of step run unrecorded


@functools.cache
def _writing(operator: Any) -> tuple[Any, list[str]] | None:
    """The operator's twin that writes into given tensors, and what it calls them."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for name in operator.overloadpacket.overloads():
        twin = getattr(operator.overloadpacket, name)
        outputs = [a.name for a in twin._schema.arguments if a.is_out]
        if outputs and inputs(twin) == inputs(operator) and torch.Tag.generated not in twin.tags:
            return twin._op, outputs
    return None


def _fixed(value: Any) -> Any:
    """With its shape and strides as they are now."""
    if isinstance(value, list | tuple):
        return [_fixed(item) for item in value]
    return value.detach() if isinstance(value, Tensor) else value


def _are_views(results: list, arguments: list) -> bool:
    """Judged by their memory: some operators give a view or a copy as the need is."""
    homes = {a.untyped_storage().data_ptr() for a in arguments[:1] if isinstance(a, Tensor)}
    return all(t is not None and t.untyped_storage().data_ptr() in homes for t in results)


def _copy_results(operator: Any, targets: list, *args: Any, **kwargs: Any) -> None:
    results = operator(*args, **kwargs)
    for target, result in zip(
        targets, [results] if isinstance(results, Tensor) else results, strict=True
    ):
        if target is not None:
            target.copy_(result)


class Tape(Watch):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.bytes, self.replayable = 0, True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, named = _fixed(args), {name: _fixed(v) for name, v in (kwargs or {}).items()}
        result = operator(*args, **kwargs or {})
        made, tags = _fixed(result if isinstance(result, list | tuple) else [result]), operator.tags
        by_position = operator is aten.index.Tensor and all(
            i is None or i.dtype == torch.int64 for i in args[1]
        )
        if not all(t is None or isinstance(t, Tensor) and t.layout == torch.strided for t in made):
            self.replayable = False  # it read a value, such as by .item()
        elif torch.Tag.dynamic_output_shape in tags and not by_position:
            self.replayable = False
        elif operator is aten.lift_fresh.default:
            self.calls.append(functools.partial(made[0].copy_, result.clone()))
        elif operator._schema.is_mutable:
            if torch.Tag.inplace_view not in tags:
                self.calls.append(functools.partial(operator._op, *given, **named))
        elif _are_views(made, given):
            pass
        else:
            self.bytes += sum(t.nbytes for t in made if t is not None)
            self.calls.append(self._into(made, operator, given, named))
        return result

    @staticmethod
    def _into(made: list, operator: Any, given: list, named: dict) -> Callable[[], Any]:
        if operator in (aten._to_copy.default, aten.clone.default):
            return functools.partial(made[0].copy_, given[0])
        if (
            (twin := _writing(operator))
            and len(twin[1]) == len(made)
            and all(t is not None for t in made)
        ):
            return functools.partial(
                twin[0], *given, **named, **dict(zip(twin[1], made, strict=True))
            )
        return functools.partial(_copy_results, operator._op, made, *given, **named)

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()


class Tapes:
    """One lane's tapes: one for each shape of batch and set of terms that has come back."""

    def __init__(self, randomness: Callable[[], AbstractContextManager]) -> None:
        self.randomness, self.bytes = randomness, 0
        self.seen: Counter[Hashable] = Counter()
        self.captured: dict[Hashable, tuple[Tape, Tensor]] = {}

    def run(self, step: Callable[[Tensor], None], batch: Tensor, terms: Hashable) -> None:
        if found := self.captured.get(kind := (batch.shape, terms)):
            found[1].copy_(batch)
            with self.randomness():
                found[0].replay()
            return
        self.seen[kind] += 1
        if self.seen[kind] != 2 or self.bytes > MOST_BYTES:
            step(batch)
            return
        table = batch.clone()
        with Tape() as tape:
            step(table)
        if tape.replayable:
            self.captured[kind], self.bytes = (tape, table), self.bytes + tape.bytes
