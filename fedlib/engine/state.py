"""All that a run has come to. A round advances it, and a checkpoint stores it."""

from dataclasses import dataclass, field

import torch

from fedlib.algorithms.context import Server, Tensors

History = list[dict[str, float]]


@dataclass
class State:
    server: Server
    clients: dict[int, Tensors]  # each one's `client.state`
    personal: dict[int, Tensors]  # what each keeps of the model
    history: History = field(default_factory=list)
    # Where validation picks a round: its scored weights, and what each client kept then.
    best_shared: Tensors = field(default_factory=dict)
    best_personal: dict[int, Tensors] = field(default_factory=dict)

    def tensors(self) -> Tensors:
        server = self.server
        named = {"weights": server.weights, "buffers": server.buffers}
        named |= {f"counter/{index}": tensor for index, tensor in enumerate(server.counters)}
        groups = {"state/server": server.state, "best/server": self.best_shared}
        for group, owners in self._of_clients().items():
            groups |= {f"{group}/{client}": own for client, own in owners.items()}
        for group, tensors in groups.items():
            named |= {f"{group}/{name}": torch.as_tensor(t) for name, t in tensors.items()}
        return named

    def restore(self, tensors: Tensors, history: History) -> None:
        self.history = history
        server = self.server
        server.round = len(history)
        server.weights = tensors["weights"]
        server.buffers = tensors["buffers"]
        server.counters = [tensors[f"counter/{index}"] for index in range(len(server.counters))]
        of_server = {"state": server.state, "best": self.best_shared}
        for key, tensor in tensors.items():
            if key.count("/") < 2:
                continue
            group, owner, name = key.split("/", 2)
            if owner == "server":
                of_server[group][name] = tensor
            else:
                self._of_clients()[group].setdefault(int(owner), {})[name] = tensor

    def _of_clients(self) -> dict[str, dict[int, Tensors]]:
        return {"state": self.clients, "personal": self.personal, "best": self.best_personal}
