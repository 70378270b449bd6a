"""A copy of a model whose trainable parameters are views of one flat vector."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedlib.algorithms.context import Snapshot, Tensors
from fedlib.engine.fast.internals import copy_each, gradient_hooks
from fedlib.errors import InputError


def copy_of(model: nn.Module) -> nn.Module:
    """deepcopy alone would refuse a tensor that pruning computed, and drop parameters' hooks."""
    held = (value for layer in model.modules() for value in vars(layer).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and t.grad_fn}
    twin = copy.deepcopy(model, computed)  # it takes what is given here as already copied
    for original, parameter in zip(model.parameters(), twin.parameters(), strict=True):
        for register, hook in gradient_hooks(original):
            getattr(parameter, register)(hook)
    return twin


def slices_of(named: Mapping[str, Tensor]) -> dict[str, slice]:
    slices = {}
    start = 0
    for name, tensor in named.items():
        slices[name] = slice(start, start + tensor.numel())
        start += tensor.numel()
    return slices


class Replica:
    """With `packed`, convolutions' weights lie channels-last in `weights`. Snapshots never do."""

    def __init__(self, model: nn.Module, device: torch.device, packed: bool = False) -> None:
        self.model = copy_of(model).to(device).float()
        self.named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.parameters = list(self.named.values())
        self.packed = packed and any(parameter.ndim == 4 for parameter in self.parameters)
        self._weights = torch.empty(sum(p.numel() for p in self.parameters), device=device)
        for parameter, view in zip(self.parameters, self.views(self._weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self._buffers = {name: b for name, b in buffers.items() if not b.is_complex()}
        self._floats = list(self.named_buffers(floats=True).values())
        self._counters = list(self.named_buffers(floats=False).values())
        self._modes = [(layer, layer.training) for layer in self.model.modules()]
        self._training: bool | None = True

    @property
    def weights(self) -> Tensor:
        self.gather()
        return self._weights

    @weights.setter
    def weights(self, values: Tensor) -> None:
        self.weights.copy_(values)

    def gather(self) -> None:
        """Bring back the tensors that the model has moved. Only a user's own code moves any."""

    def train(self, training: bool) -> None:
        """A layer that came in eval mode stays so."""
        if training != self._training:
            self._training = training
            self.model.train(training)
            for layer, mode in self._modes:
                layer.training &= mode

    def views(self, flat: Tensor, packed: bool | None = None) -> list[Tensor]:
        """`flat`, cut along its last axis into the parameters' shapes."""
        packed = self.packed if packed is None else packed
        chunks = flat.split([parameter.numel() for parameter in self.parameters], -1)
        rows = flat.shape[:-1]
        views = []
        for parameter, chunk in zip(self.parameters, chunks, strict=True):
            if packed and parameter.ndim == 4:
                out, channels, height, width = parameter.shape
                views.append(chunk.view(*rows, out, height, width, channels).movedim(-1, -3))
            else:
                views.append(chunk.view((*rows, *parameter.shape)))
        return views

    def named_buffers(self, floats: bool) -> Tensors:
        return {name: b for name, b in self._buffers.items() if b.is_floating_point() == floats}

    def buffers(self) -> list[Tensor]:
        self.gather()
        return list(self._buffers.values())

    def counters(self) -> list[Tensor]:
        """Copies of the integer buffers."""
        self.gather()
        return [counter.clone() for counter in self._counters]

    @torch.no_grad()
    def snapshot(self) -> Snapshot:
        if self.packed:
            weights = torch.empty_like(self.weights)
            copy_each(self.views(weights, packed=False), self.parameters)
        else:
            weights = self.weights.clone()
        return Snapshot(weights, torch.cat([weights[:0], *(b.flatten() for b in self._floats)]))

    @torch.no_grad()
    def load(self, snapshot: Snapshot, counters: list[Tensor] | None = None) -> None:
        self.gather()
        if self.packed:
            copy_each(self.parameters, self.views(snapshot.weights, packed=False))
        else:
            self._weights.copy_(snapshot.weights)
        if self._floats:
            chunks = snapshot.buffers.split([buffer.numel() for buffer in self._floats])
            copy_each(self._floats, list(map(Tensor.view_as, chunks, self._floats)))
        if counters:
            copy_each(self._counters, counters)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo whatever the block does to the weights and buffers."""
        before = [tensor.clone() for tensor in (self.weights, *self.buffers())]
        yield
        copy_each([self.weights, *self.buffers()], before)

    def export(self) -> nn.Module:
        """An ordinary module on the CPU, in eval mode, that shares nothing with this one."""
        model = copy.deepcopy(self.model).cpu().eval()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return model


def check_flat(hook: str, value: object, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"`{hook}` must return a flat tensor of {like.shape[-1]:,}, not {found}")
    return value
