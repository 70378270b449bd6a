"""A second worker, on which a client's hooks train again or pass over its samples."""

import copy
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedlib.algorithms.context import Client, Snapshot, Terms
from fedlib.engine.plan import Setup
from fedlib.engine.randomness import Draw, random_stream
from fedlib.engine.step import Trained, Worker
from fedlib.errors import InputError


class Spare(Worker):
    """It takes plain steps in float32, whatever the lane's own worker does."""

    def __init__(self, setup: Setup) -> None:
        plan = dataclasses.replace(setup.plan, compiled=False, mixed=False)
        super().__init__(setup._replace(plan=plan))

    def train_again(self, client: Client, start: Snapshot, terms: Terms) -> Snapshot:
        twin = copy.copy(client)
        vars(twin).update(start=start, terms=terms)
        found: list[Trained] = []
        with torch.enable_grad():
            for _ in self.train([twin], client.round, lambda _, trained: found.append(trained)):
                pass
        return found[0].model

    def one_pass(self, client: Client) -> Iterator[tuple[Tensor, Tensor]]:
        if self.recipe.is_folded:
            raise InputError(
                "client.batches() passes once over the samples, and this model's members each draw "
                "their own; name another model, such as 'mlp'"
            )
        rng = random_stream(self.seed, Draw.BATCHES, client.round, client.index)
        table, sizes = self.feed.draw(rng, client.index, len(self.feed.epoch(client.index)))
        for batch in self.feed.to_device(table).split_with_sizes(sizes):
            x, y = self.feed.read(batch)
            if self.feed.noise is not None:
                self.feed.add_noise(x, batch, torch.randn(x.numel(), device=self.device))
            yield self.as_input(x), y

    def network(self, model: Snapshot) -> nn.Module:
        replica = self._new_replica()
        replica.load(model)
        return replica.model.eval().requires_grad_(False)
