"""All that a run has come to. A round advances it, and a checkpoint stores it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedlib.algorithms.context import Server, Tensors
from fedlib.engine.replica import Replica, Snapshot, slices_of
from fedlib.errors import check_choice


@dataclass
class State:
    server: Server
    clients: dict[int, Tensors] = field(default_factory=dict)  # each one's `client.state`
    personal: dict[int, Tensors] = field(default_factory=dict)  # what each keeps of the model
    history: list[dict[str, Any]] = field(default_factory=list)

    def tensors(self) -> Tensors:
        server = self.server
        named = {"weights": server.weights, "buffers": server.buffers}
        named |= {f"counter/{index}": tensor for index, tensor in enumerate(server.counters)}
        groups = {"state/server": server.state}
        groups |= {f"state/{client}": own for client, own in self.clients.items()}
        groups |= {f"personal/{client}": own for client, own in self.personal.items()}
        for group, tensors in groups.items():
            named |= {f"{group}/{name}": torch.as_tensor(t) for name, t in tensors.items()}
        return named

    def restore(self, tensors: Tensors, history: list[dict[str, Any]]) -> None:
        server = self.server
        self.history, server.round = history, len(history)
        server.weights, server.buffers = tensors["weights"], tensors["buffers"]
        server.counters = [tensors[f"counter/{index}"] for index in range(len(server.counters))]
        for key, tensor in tensors.items():
            if key.startswith(("state/", "personal/")):
                group, owner, name = key.split("/", 2)
                owners = self.clients if group == "state" else self.personal
                (server.state if owner == "server" else owners.setdefault(int(owner), {}))[name] = (
                    tensor
                )


class Personal:
    """Which of a model's values stay on the clients."""

    def __init__(self, replica: Replica, chosen: Iterable[str], layers: Iterable[str]) -> None:
        floats, counters = replica.named_buffers(True), replica.named_buffers(False)
        every, layers = [*dict(replica.model.named_parameters()), *floats, *counters], set(layers)
        names: set[str] = set()
        for choice in [chosen] if isinstance(chosen, str) else chosen:
            if choice in layers:
                names |= {name for name in every if name.rpartition(".")[0] == choice}
            elif within := {name for name in every if f"{name}.".startswith(f"{choice}.")}:
                names |= within
            else:
                check_choice("personal layer", choice, sorted(layers))
        self.sizes: dict[str, dict[str, int]] = {}
        self.places: dict[str, Tensor] = {}
        for part, named in (("weights", replica.named), ("buffers", floats)):
            spans = {name: s for name, s in slices_of(named.items()).items() if name in names}
            self.sizes[part] = {name: span.stop - span.start for name, span in spans.items()}
            ranges = [torch.arange(span.start, span.stop) for span in spans.values()]
            self.places[part] = torch.cat([torch.arange(0), *ranges]).to(replica.weights.device)
        self.counters = {name: place for place, name in enumerate(counters) if name in names}
        self.count = sum(map(len, self.places.values()))

    def take(self, model: Snapshot, counters: list[Tensor]) -> Tensors:
        own = {part: getattr(model, part)[places] for part, places in self.places.items()}
        return own | {name: counters[place] for name, place in self.counters.items()}

    def put(
        self, own: Tensors | None, model: Snapshot, counters: list[Tensor]
    ) -> tuple[Snapshot, list[Tensor]]:
        """The shared model and counters, with a client's own values in their places."""
        if own is None:
            return model, counters
        parts = (
            getattr(model, part).index_copy(0, at, own[part]) for part, at in self.places.items()
        )
        kept = {place: own[name] for name, place in self.counters.items()}
        return Snapshot(*parts), [
            kept.get(place, counter) for place, counter in enumerate(counters)
        ]

    def by_name(self, own: Tensors) -> Tensors:
        named = {name: own[name] for name in self.counters}
        for part, sizes in self.sizes.items():
            named |= dict(zip(sizes, own[part].split_with_sizes(list(sizes.values())), strict=True))
        return {name: tensor.cpu() for name, tensor in named.items()}
