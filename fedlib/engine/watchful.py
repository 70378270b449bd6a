"""A replica for users' code, which may move tensors, and keep things in attributes."""

import copy

import torch
from torch import Tensor, nn

from fedlib.algorithms.context import Snapshot
from fedlib.engine.replica import Replica
from fedlib.errors import InputError

MODULE_FIELDS = frozenset(vars(nn.Module()))


class WatchfulReplica(Replica):
    """Each client finds it as a fresh copy would be. A `recorded` step relies on its attributes."""

    def __init__(
        self, model: nn.Module, device: torch.device, packed: bool, recorded: bool
    ) -> None:
        super().__init__(model, device, packed)
        layers = dict(self.model.named_modules(remove_duplicate=False))
        self._homes = []
        for path, tensor in (self.named | self._buffers).items():
            layer, _, name = path.rpartition(".")
            self._homes.append((layers[layer], name, tensor, tensor.detach()))
        self._frozen = {n: p for n, p in self.model.named_parameters() if n not in self.named}
        self._frozen_sums = self._sums_of_frozen()
        held = [value for layer in layers.values() for value in _attributes(layer).values()]
        self._tensors = [(t, t.clone()) for t in held if type(t) is Tensor and not t.requires_grad]
        fields = [
            vars(layer)[name]
            for layer in layers.values()
            for name in vars(layer).keys() & MODULE_FIELDS
        ]
        parts = [*layers.values(), *fields, *self.model.parameters(), *self.model.buffers()]
        self._uncopied = {id(part): part for part in parts + [t for t, _ in self._tensors]}
        self._layers = [] if recorded else list(self.model.modules())
        self._attributes = self._copied(list(map(_attributes, self._layers)))

    @torch.no_grad()
    def gather(self) -> None:
        for layer, name, tensor, home in self._homes:
            now = getattr(layer, name)
            if now is tensor and now.data_ptr() == home.data_ptr():
                continue
            replaced = now is not tensor and isinstance(tensor, nn.Parameter)
            if replaced or getattr(now, "shape", None) != home.shape:
                raise InputError(
                    f"{type(layer).__name__}.{name} was replaced or resized in training, so it "
                    "cannot be averaged; change its values only"
                )
            tensor.data = home.copy_(now)
            setattr(layer, name, tensor)

    def snapshot(self) -> Snapshot:
        sums = zip(self._frozen.items(), self._frozen_sums, self._sums_of_frozen(), strict=True)
        for (name, parameter), before, now in sums:
            if parameter.requires_grad or now != before:
                raise InputError(
                    f"the frozen parameter {name} was changed or unfrozen in training, and would "
                    "not be averaged; make it a buffer, or leave it unfrozen and freeze it in loss"
                )
        return super().snapshot()

    def load(self, snapshot: Snapshot, counters: list[Tensor] | None = None) -> None:
        super().load(snapshot, counters)
        self._training = None
        for parameter in self.parameters:
            parameter.requires_grad_()
        for tensor, start in self._tensors:
            if tensor.is_contiguous():  # one that is expanded could not have been written to
                tensor.detach().copy_(start)
        for layer, fresh in zip(self._layers, self._copied(self._attributes), strict=True):
            for name in _attributes(layer):
                del vars(layer)[name]
            vars(layer).update(fresh)

    def _sums_of_frozen(self) -> list[float]:
        return [
            float(p.detach().nan_to_num().sum(dtype=torch.float64)) for p in self._frozen.values()
        ]

    def _copied(self, attributes: list[dict[str, object]]) -> list[dict[str, object]]:
        return copy.deepcopy(attributes, dict(self._uncopied))


def _attributes(layer: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(layer).items() if name not in MODULE_FIELDS}
