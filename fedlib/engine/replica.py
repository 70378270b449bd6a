"""A copy of a model whose trainable parameters are views of one flat vector."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedlib.errors import InputError


class Snapshot(NamedTuple):
    """A model's values.

    weights: its trainable parameters, flat, in the order of `model.parameters()`.
    buffers: its float buffers, such as BatchNorm's statistics, flat, in the model's order.
    """

    weights: Tensor
    buffers: Tensor


def slices_of(named: Iterable[tuple[str, Tensor]]) -> dict[str, slice]:
    slices, start = {}, 0
    for name, tensor in named:
        slices[name] = slice(start, start := start + tensor.numel())
    return slices


class Replica:
    """With `packed`, convolutions' weights lie channels-last in `weights`. Snapshots never do."""

    def __init__(self, model: nn.Module, device: torch.device, packed: bool = False) -> None:
        self.model = copy.deepcopy(model).to(device).float()
        self.named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.parameters = list(self.named.values())
        self.packed = packed and any(parameter.ndim == 4 for parameter in self.parameters)
        self.weights = torch.empty(sum(p.numel() for p in self.parameters), device=device)
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self._held_in_eval = [layer for layer in self.model.modules() if not layer.training]
        self._training = True
        # Buffers are looked up afresh each time, since a model may rebind them.
        self._buffer_slots = {
            f"{path}.{name}".lstrip("."): (layer, name)
            for path, layer in self.model.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if not buffer.is_complex()
        }

    def train(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            self.model.train(training)
            for layer in self._held_in_eval:
                layer.training = False

    def views(self, flat: Tensor, packed: bool | None = None) -> list[Tensor]:
        """`flat`, cut along its last axis into the parameters' shapes."""
        views, before = [], flat.shape[:-1]
        chunks = flat.split([p.numel() for p in self.parameters], -1)
        for parameter, chunk in zip(self.parameters, chunks, strict=True):
            if parameter.ndim == 4 and (self.packed if packed is None else packed):
                out, channels, height, width = parameter.shape
                views.append(chunk.view(*before, out, height, width, channels).movedim(-1, -3))
            else:
                views.append(chunk.view((*before, *parameter.shape)))
        return views

    def named_buffers(self, floats: bool) -> dict[str, Tensor]:
        named = zip(self._buffer_slots, self.buffers(), strict=True)
        return {name: buffer for name, buffer in named if buffer.is_floating_point() == floats}

    def buffers(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._buffer_slots.values()]

    def counters(self) -> list[Tensor]:
        return [buffer for buffer in self.buffers() if not buffer.is_floating_point()]

    @torch.no_grad()
    def snapshot(self) -> Snapshot:
        weights = torch.empty_like(self.weights) if self.packed else self.weights.clone()
        if self.packed:
            torch._foreach_copy_(self.views(weights, False), [*self.parameters])
        floats = [buffer.flatten() for buffer in self.buffers() if buffer.is_floating_point()]
        return Snapshot(weights, torch.cat([self.weights[:0], *floats]))

    @torch.no_grad()
    def load(self, snapshot: Snapshot, counters: list[Tensor] | None = None) -> None:
        if self.packed:
            torch._foreach_copy_([*self.parameters], self.views(snapshot.weights, False))
        else:
            self.weights.copy_(snapshot.weights)
        if floats := [buffer for buffer in self.buffers() if buffer.is_floating_point()]:
            chunks = snapshot.buffers.split([buffer.numel() for buffer in floats])
            shaped = [chunk.view(b.shape) for chunk, b in zip(chunks, floats, strict=True)]
            torch._foreach_copy_(floats, shaped)
        if counters:
            torch._foreach_copy_(self.counters(), counters)

    def export(self) -> nn.Module:
        """An ordinary module on the CPU, in eval mode, that shares nothing with this one."""
        model = copy.deepcopy(self.model).cpu().eval()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return model


def check_flat(hook: str, value: Any, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"`{hook}` must return a flat tensor of {like.shape[-1]:,}, not {found}")
    return value
