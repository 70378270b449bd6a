"""Record a small step on a CPU as a list of operators, which runs without Python's cost.

As in a CUDA graph, every tensor keeps its address. So a view is made once and never again, and
each operator writes where it wrote when it was recorded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedlib.engine.fast import internals
from fedlib.engine.fast.internals import Operator, OperatorMode

aten = torch.ops.aten


class Tape(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.bytes = 0
        self.replayable = True

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        given = _pinned(args)
        named = {name: _pinned(value) for name, value in (kwargs or {}).items()}
        result = operator(*args, **kwargs or {})
        made = _pinned(result if isinstance(result, list | tuple) else [result])
        if not self.replayable or _cannot_be_replayed(operator, args, made):
            self.replayable = False
        elif operator is aten.lift_fresh.default:
            self.calls.append(partial(made[0].copy_, result.clone()))
        elif internals.changes_its_input(operator) and _are_views(made, [*given, *named.values()]):
            if torch.Tag.inplace_view not in operator.tags:
                self.calls.append(partial(internals.without_wrapper(operator), *given, **named))
        elif not _are_views(made, given[:1]) or internals.changes_its_input(operator):
            self.bytes += sum(tensor.nbytes for tensor in made if tensor is not None)
            self.calls.append(_writing_into(made, operator, given, named))
        return result


def _pinned(value: Any) -> Any:
    """With its shape and strides as they are now."""
    if isinstance(value, list | tuple):
        return [_pinned(item) for item in value]
    return value.detach() if isinstance(value, Tensor) else value


def _cannot_be_replayed(operator: Operator, args: tuple, made: list) -> bool:
    """As when Python, or a tensor's shape, learns of a value: by `.item()`, or by a mask."""
    if not all(t is None or isinstance(t, Tensor) and t.layout == torch.strided for t in made):
        return True
    if operator is aten.mkldnn_rnn_layer.default:  # it keeps its workspace only under autograd
        return True
    if operator is aten.index.Tensor:
        return not all(index is None or index.dtype == torch.int64 for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags


def _are_views(made: list, arguments: list) -> bool:
    """Judged by their memory: some operators give a view or a copy as the need is."""
    homes = {a.untyped_storage().data_ptr() for a in arguments if isinstance(a, Tensor)}
    return all(t is None or t.untyped_storage().data_ptr() in homes for t in made)


def _writing_into(made: list, operator: Operator, given: list, named: dict) -> Callable[[], object]:
    if operator in (aten._to_copy.default, aten.clone.default):
        return partial(made[0].copy_, given[0])
    twin, outputs = internals.out_variant(operator)
    if len(outputs) == len(made) and all(tensor is not None for tensor in made):
        targets = dict(zip(outputs, made, strict=True))
        return partial(internals.without_wrapper(twin), *given, **named, **targets)
    return partial(_copy_results, internals.without_wrapper(operator), made, *given, **named)


def _copy_results(call: Callable[..., Any], targets: list, /, *args: Any, **kwargs: Any) -> None:
    results = call(*args, **kwargs)
    results = [results] if isinstance(results, Tensor) else results
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target.copy_(result)
