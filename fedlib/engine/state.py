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

    def restore(self, tensors: Tensors, history: History) -> None:
        self.history = history
        server = self.server
        server.round = len(history)
        server.weights = tensors["weights"]
        server.buffers = tensors["buffers"]
        server.counters = [tensors[f"counter/{index}"] for index in range(len(server.counters))]
        for key, tensor in tensors.items():
            if key.startswith("state/server/"):
                server.state[key.removeprefix("state/server/")] = tensor
            elif key.startswith(("state/", "personal/")):
                group, client, name = key.split("/", 2)
                owners = self.clients if group == "state" else self.personal
                owners.setdefault(int(client), {})[name] = tensor
