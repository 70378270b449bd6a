"""Which of a model's values stay on the clients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedlib.algorithms.context import Snapshot, Tensors
from fedlib.engine.replica import Replica, slices_of
from fedlib.errors import check_choice

OFFSET_PRECISION = 4  # a site of few rows stays near the others


class Personal:
    """`chosen` names layers, which `layers` lists, or parts of the model, or single tensors.

    `offsets` are personal too, but only add to a shared model that can do without them.
    """

    def __init__(
        self,
        replica: Replica,
        chosen: Iterable[str],
        layers: Iterable[str],
        offsets: Iterable[str] = (),
    ) -> None:
        floats = replica.named_buffers(floats=True)
        counters = replica.named_buffers(floats=False)
        every = [*dict(replica.model.named_parameters()), *floats, *counters]
        choices = [chosen] if isinstance(chosen, str) else chosen
        names = {name for choice in choices for name in _tensors_of(choice, every, set(layers))}
        self.only_offsets = not names
        names |= set(offsets)
        self.sizes: dict[str, dict[str, int]] = {}
        self.places: dict[str, Tensor] = {}
        for part, named in (("weights", replica.named), ("buffers", floats)):
            spans = {name: span for name, span in slices_of(named).items() if name in names}
            ranges = [torch.arange(span.start, span.stop) for span in spans.values()]
            self.sizes[part] = dict(zip(spans, map(len, ranges), strict=True))
            self.places[part] = torch.cat([torch.arange(0), *ranges]).to(replica.weights.device)
        self.counters = {name: place for place, name in enumerate(counters) if name in names}
        self.count = sum(map(len, self.places.values()))

    def take(self, model: Snapshot, counters: list[Tensor]) -> Tensors:
        own = {part: getattr(model, part)[places] for part, places in self.places.items()}
        return own | {name: counters[place] for name, place in self.counters.items()}

    def put(
        self, own: Tensors, model: Snapshot, counters: list[Tensor]
    ) -> tuple[Snapshot, list[Tensor]]:
        """The model and the counters, with these values in the personal places."""
        weights = model.weights.index_copy(0, self.places["weights"], own["weights"])
        buffers = model.buffers.index_copy(0, self.places["buffers"], own["buffers"])
        counters = list(counters)
        for name, place in self.counters.items():
            counters[place] = own[name]
        return Snapshot(weights, buffers), counters

    def shrink(self, own: Tensors, distance: float, samples: int) -> None:
        """Let a Gaussian prior pull on a site's offsets, for this sum of learning rates."""
        own["weights"] /= 1 + OFFSET_PRECISION * distance / samples

    def by_name(self, own: Tensors) -> Tensors:
        named = {name: own[name] for name in self.counters}
        for part, sizes in self.sizes.items():
            named |= dict(zip(sizes, own[part].split_with_sizes(list(sizes.values())), strict=True))
        return {name: tensor.cpu() for name, tensor in named.items()}


def _tensors_of(choice: str, every: list[str], layers: set[str]) -> list[str]:
    if choice in layers:
        return [name for name in every if name.rpartition(".")[0] == choice]
    within = [name for name in every if f"{name}.".startswith(f"{choice}.")]
    if not within:
        check_choice("personal layer", choice, sorted(layers))
    return within
