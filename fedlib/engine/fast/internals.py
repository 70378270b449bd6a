"""Every private call of torch that the engine makes. A new release of torch may need work here."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Operator = Any  # one overload of one of torch's operators
__all__ = ["tree_leaves"]


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_each(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def hooks_on(layer: nn.Module) -> bool:
    """Whether calling it runs any hook: its own, its parameters', or one for all modules."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = torch.nn.modules.module
    if any(gradient_hooks(parameter) for parameter in layer.parameters(recurse=False)):
        return True
    return any(getattr(layer, kind) or getattr(everywhere, f"_global{kind}") for kind in kinds)


def gradient_hooks(parameter: Tensor) -> list[tuple[str, Callable]]:
    """Each with the name of the method that registered it."""
    registered = {
        "register_hook": parameter._backward_hooks,
        "register_post_accumulate_grad_hook": parameter._post_accumulate_grad_hooks,
    }
    return [(way, hook) for way, hooks in registered.items() for hook in (hooks or {}).values()]


@contextmanager
def with_parameters(model: nn.Module, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """The model, with other tensors in place of these parameters, wherever they are held."""
    slots: list[tuple[dict[str, Any], str, Tensor]] = [
        (layer._parameters, name, parameter)
        for layer in model.modules()
        for name, parameter in layer._parameters.items()
        if parameter is not None and parameter in values
    ]
    for holder, name, parameter in slots:
        holder[name] = values[parameter]
    try:
        yield
    finally:
        for holder, name, parameter in slots:
            holder[name] = parameter


@contextmanager
def without_vmap_warnings() -> Iterator[None]:
    """vmap loops over an operator that it has no rule for, which is right and no news."""
    switch = getattr(torch._C._functorch, "_set_vmap_fallback_warning_enabled", lambda _: None)
    switch(False)
    yield
    switch(True)


class OperatorMode(TorchDispatchMode):
    """Sees this thread's operators alone. torch's own sets global flags, and is slow to load."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def changes_its_input(operator: Operator) -> bool:
    return operator._schema.is_mutable


def without_wrapper(operator: Operator) -> Callable[..., Any]:
    return operator._op


@functools.cache
def out_variant(operator: Operator) -> tuple[Operator, list[str]]:
    """The operator's twin that writes into given tensors, and what it calls them; if it has one."""

    def inputs(overload: Operator) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for name in operator.overloadpacket.overloads():
        twin = getattr(operator.overloadpacket, name)
        outputs = [argument.name for argument in twin._schema.arguments if argument.is_out]
        if outputs and inputs(twin) == inputs(operator) and torch.Tag.generated not in twin.tags:
            return twin, outputs
    return operator, []
