"""Clients' training samples on the device, and the seeded draws that turn them into batches."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedlib.data.preparation import Standardise, to_pixels
from fedlib.recipe import Recipe


class Batches(NamedTuple):
    """A client's round of training."""

    table: np.ndarray  # a line a sample: its row and, with augmentation, its crop
    sizes: list[int]  # of the batches


class Feed:
    """`rows` says which of the samples each client holds. A real site has only its own.

    `noise` is the deviation of what is added to each sample whenever it is read.
    """

    members = 1  # of the model, each of which gets its own samples in a batch

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        rows: Mapping[int, np.ndarray],
        classes: int,
        recipe: Recipe,
        device: torch.device,
        standardise: Standardise | None = None,
        noise: Tensor | None = None,
    ) -> None:
        self.x = x.to(device)
        self.y = y.to(device)
        self.rows = rows
        self.classes = classes
        self.recipe = recipe
        self.device = device
        self.shape = tuple(to_pixels(x[:1]).shape[1:])
        self.standardise = standardise.to(device) if standardise else None
        self.noise = None if noise is None else noise.view(-1, *[1] * len(self.shape)).to(device)
        labels = y.numpy()
        counts = np.array([np.bincount(labels[own], minlength=classes) for own in rows.values()])
        self.label_counts = dict(zip(rows, torch.tensor(counts).float().to(device), strict=True))
        if recipe.augment:
            self._prepare_crops()

    def epoch(self, client: int, least_batch: int = 1) -> list[int]:
        """The sizes of a client's batches in one pass over its samples."""
        size = self.recipe.batch_size
        full, rest = divmod(max(len(self.rows[client]), least_batch), size)
        if rest >= least_batch:
            return [size] * full + [rest]
        return [size] * (full - 1) + [size + rest]

    def steps(self, client: int, least_batch: int = 1) -> int:
        recipe = self.recipe
        return recipe.local_steps or recipe.local_epochs * len(self.epoch(client, least_batch))

    def draw(
        self, rng: np.random.Generator, client: int, steps: int, least_batch: int = 1
    ) -> Batches:
        rows = self.rows[client]
        if len(rows) < least_batch:
            rows = rows.repeat(least_batch)
        sizes = self.epoch(client, least_batch)
        epochs = math.ceil(steps / len(sizes))
        table = rng.permuted(rows[None].repeat(epochs, 0), axis=1).reshape(-1, 1)
        if self.recipe.augment:
            crops = [
                rng.integers(len(m), size=len(table)) for m in (self.row_maps, self.column_maps)
            ]
            table = np.column_stack([table, *crops])
        sizes = (sizes * epochs)[:steps]
        return Batches(table[: sum(sizes)], sizes)

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.x.is_cuda else tensor

    def read(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The samples and labels that some lines of a table name."""
        rows = batch[:, 0]
        x = self._crops(batch) if self.recipe.augment else self.x.index_select(0, rows)
        return to_pixels(x), self.y.index_select(0, rows)

    def add_noise(self, x: Tensor, batch: Tensor, normal: Tensor) -> None:
        """`normal` holds a standard draw for each value of `x`, in the order of its memory."""
        if self.noise is not None:
            x.addcmul_(normal.as_strided(x.shape, x.stride()), self.noise[batch[:, 0]])

    def scaled(self, x: Tensor) -> Tensor:
        return self.standardise.forward(x) if self.standardise else x

    def _prepare_crops(self) -> None:
        """A crop or a flip is a choice of lines, and of values within a line."""
        if self.x.dtype != torch.uint8:
            self.x = self.x.permute(0, 2, 3, 1).contiguous()
        channels, height, width = self.shape
        columns = _shifts(width)
        columns = torch.cat([columns, columns.flip(1)])
        values = columns[..., None] * channels + torch.arange(channels)
        self.row_maps = _shifts(height).to(self.device)
        self.column_maps = values.flatten(1).to(self.device)

    def _crops(self, batch: Tensor) -> Tensor:
        channels, height, width = self.shape
        rows, vertical, horizontal = batch[:, :3].unbind(1)
        lines = (rows[:, None] * height + self.row_maps[vertical]).flatten()
        x = self.x.view(-1, width * channels).index_select(0, lines).view(len(rows), height, -1)
        x = x.gather(2, self.column_maps[horizontal, None].expand_as(x))
        x = x.view(-1, height, width, channels)
        return x if x.dtype == torch.uint8 else x.permute(0, 3, 1, 2)


def _shifts(length: int) -> Tensor:
    """Every window of a line padded by reflection with an eighth of its length."""
    pad = min(max(1, length // 8), length - 1)
    return torch.from_numpy(np.pad(np.arange(length), pad, "reflect")).unfold(0, length, 1)
