"""A copy of a model whose trainable parameters are views of one flat vector."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Snapshot(NamedTuple):
    """A model's trainable weights and its float buffers (BatchNorm statistics), each flat."""

    weights: Tensor
    buffers: Tensor


class Replica:
    def __init__(self, model: nn.Module, device: torch.device, channels_last: bool) -> None:
        self.model = copy.deepcopy(model).to(device).float()
        self.channels_last = channels_last
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.weights = torch.empty(sum(p.numel() for p in self.parameters), device=device)
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        # Buffers are looked up afresh each time, since a model may rebind them.
        self._buffer_slots = [
            (layer, name)
            for layer in self.model.modules()
            for name, _ in layer.named_buffers(recurse=False)
        ]

    def views(self, flat: Tensor) -> list[Tensor]:
        """`flat`, cut into the parameters' shapes."""
        views = []
        chunks = flat.split([p.numel() for p in self.parameters])
        for parameter, chunk in zip(self.parameters, chunks, strict=True):
            if parameter.ndim == 4 and self.channels_last:
                out, channels, height, width = parameter.shape
                views.append(chunk.view(out, height, width, channels).permute(0, 3, 1, 2))
            else:
                views.append(chunk.view(parameter.shape))
        return views

    def buffers(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._buffer_slots]

    def counters(self) -> list[Tensor]:
        return [buffer for buffer in self.buffers() if not buffer.is_floating_point()]

    def snapshot(self) -> Snapshot:
        """The weights are the live vector: clone them to keep them."""
        floats = [b.detach().flatten() for b in self.buffers() if b.is_floating_point()]
        return Snapshot(self.weights, torch.cat([self.weights[:0], *floats]))

    @torch.no_grad()
    def load(self, snapshot: Snapshot, counters: list[Tensor] | None = None) -> None:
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
