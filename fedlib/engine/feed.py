"""The data on the device, and the seeded draws that turn it into batches."""

from enum import IntEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedlib.data.federation import Federation
from fedlib.data.preparation import Standardise, to_pixels
from fedlib.errors import InputError
from fedlib.recipe import Recipe


class Draw(IntEnum):
    """Each purpose has its own random stream, so none depends on another or on the lanes."""

    MODEL = 1
    COHORT = 2
    BATCHES = 3
    STEP = 4
    SUBSETS = 5
    SERVER = 6


def random_stream(
    seed: int, purpose: Draw, round_: int = 0, client: int = 0
) -> np.random.Generator:
    # What SeedSequence(seed, spawn_key=(purpose, round_, client)) mixes, at half its cost.
    words = np.frombuffer(int(seed).to_bytes(16, "little"), np.uint32).tolist()
    return np.random.default_rng(np.array([*words, purpose, round_, client], np.uint32))


def torch_seed(seed: int, purpose: Draw, round_: int = 0, client: int = 0) -> int:
    return int(random_stream(seed, purpose, round_, client).integers(2**63))


class Feed:
    """The model may take `integers` alone, or look up the values that `tokens` marks."""

    def __init__(
        self,
        federation: Federation,
        recipe: Recipe,
        device: torch.device,
        integers: bool = False,
        tokens: Tensor | None = None,
    ) -> None:
        data = federation.dataset
        if recipe.augment and not data.is_images:
            raise InputError("augment=True crops and flips images, and this data is other numbers")
        self.federation, self.recipe, self.device = federation, recipe, device
        self.indices, self.classes, self.shape = federation.indices, data.classes, data.shape
        x, y, x_test, y_test = data.tensors
        if x.dtype == torch.int64 and not integers:
            x, x_test = x.float(), x_test.float()
        self.standardise = None
        if recipe.standardise and not integers:
            fitted = Standardise.fitted_to(x, tokens)
            self.standardise = fitted.to(device) if fitted else None
        self.x, self.y, self.y_test = x.to(device), y.to(device), y_test.to(device)
        counts = federation.label_counts.to_numpy(np.float32)
        counts = counts.sum(0, keepdims=True) if federation.pooled else counts
        self.label_counts = torch.tensor(counts, device=device).unbind()

        levels, self._clean = federation.noise_levels, x_test
        self.noisy = bool(levels.any())
        if self.noisy and (integers or tokens is not None):
            raise InputError("Noise cannot be added to tokens")
        if self.noisy:
            own = torch.from_numpy(levels[federation.assignment[1]]).float()
            self.noise_levels = own.view(-1, *[1] * len(self.shape)).to(device)
        self.x_test = self._with_noise(np.resize(levels, len(x_test)))
        if recipe.augment:
            if x.dtype != torch.uint8:
                self.x = self.x.permute(0, 2, 3, 1).contiguous()
            _, height, width, channels = self.x.shape
            rows, columns = _shifts(height), _shifts(width)
            columns = torch.cat([columns, columns.flip(1)])
            values = (columns[..., None] * channels + torch.arange(channels)).flatten(1)
            self.row_maps, self.column_maps = rows.to(device), values.to(device)

    def _with_noise(self, levels: np.ndarray) -> Tensor:
        if not self.noisy:
            return self._clean.to(self.device)
        clean, generator = (
            to_pixels(self._clean),
            torch.Generator().manual_seed(int(self.federation.seed)),
        )
        deviation = torch.from_numpy(levels).float().view(-1, *[1] * len(self.shape))
        return (clean + torch.randn(clean.shape, generator=generator) * deviation).to(self.device)

    @cached_property
    def x_test_of_clients(self) -> Tensor:
        """The test samples, each at its own client's level of noise."""
        levels = self.federation.noise_levels
        return self._with_noise(levels[self.federation.test_owners]) if self.noisy else self.x_test

    def epoch(self, client: int, lone_ok: bool = True) -> list[int]:
        """The sizes of a client's batches in one pass over its samples."""
        full, rest = divmod(max(len(self.indices[client]), 2 - lone_ok), self.recipe.batch_size)
        sizes = [self.recipe.batch_size] * full + [rest] * (rest > 0)
        if sizes[-1] == 1 and not lone_ok:  # BatchNorm cannot train on a single value
            sizes[-2:] = [sizes[-2] + 1]
        return sizes

    def steps(self, client: int, lone_ok: bool = True) -> int:
        return self.recipe.local_steps or self.recipe.local_epochs * len(
            self.epoch(client, lone_ok)
        )

    def draw(
        self, seed: int, round_: int, client: int, steps: int, lone_ok: bool = True
    ) -> tuple[np.ndarray, list[int]]:
        """A table of each sample's row and, with augmentation, its crop; and the batches' sizes."""
        rng, rows = random_stream(seed, Draw.BATCHES, round_, client), self.indices[client]
        if len(rows) == 1 and not lone_ok:
            rows = rows.repeat(2)
        sizes = self.epoch(client, lone_ok)
        epochs = -(-steps // len(sizes))
        order = rng.permuted(rows[None].repeat(epochs, 0), axis=1).reshape(-1, 1)
        if self.recipe.augment:
            maps = (self.row_maps, self.column_maps)
            order = np.column_stack([order, *(rng.integers(len(m), size=len(order)) for m in maps)])
        sizes = (sizes * epochs)[:steps]
        return order[: sum(sizes)], sizes

    def batches(self, table: np.ndarray, sizes: list[int]) -> list[Tensor]:
        return list(self.send(table).split_with_sizes(sizes))

    def send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.x.is_cuda else tensor

    def read(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        rows = batch[:, 0]
        y = self.y.index_select(0, rows)
        if not self.recipe.augment:
            return to_pixels(self.x.index_select(0, rows)), y
        _, height, width, channels = self.x.shape
        lines = (rows[:, None] * height + self.row_maps[batch[:, 1]]).flatten()
        x = self.x.view(-1, width * channels).index_select(0, lines).view(len(rows), height, -1)
        x = x.gather(2, self.column_maps[batch[:, 2], None].expand_as(x))
        x = x.view(-1, height, width, channels)
        return to_pixels(x) if x.dtype == torch.uint8 else x.permute(0, 3, 1, 2), y


def _shifts(length: int) -> Tensor:
    """Every window of a line padded by reflection with an eighth of its length."""
    pad = min(max(1, length // 8), length - 1)
    return torch.from_numpy(np.pad(np.arange(length), pad, "reflect")).unfold(0, length, 1)
