"""The data on the device, and the seeded draws that turn it into batches."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.data.federation import Federation
from fedlib.errors import InputError
from fedlib.recipe import Recipe

STATISTICS_FROM = 2**24  # pixel values: more would not move the mean or deviation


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
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, round_, client)))


def torch_seed(seed: int, purpose: Draw, round_: int = 0, client: int = 0) -> int:
    return int(random_stream(seed, purpose, round_, client).integers(2**63))


def to_pixels(x: Tensor) -> Tensor:
    """uint8 N×H×W×C as N×C×H×W in [0, 1]. Floats stay as they are."""
    return x.permute(0, 3, 1, 2).float().div_(255) if x.dtype == torch.uint8 else x


class Standardise(nn.Module):
    """Gives each channel of [0, 1] pixels the training set's zero mean and unit deviation."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    @classmethod
    def fitted_to(cls, images: Tensor) -> "Standardise":
        sample = images[:: -(-images.numel() // STATISTICS_FROM)].flatten(0, 2)
        counts = torch.stack([channel.bincount(minlength=256) for channel in sample.T]).double()
        shares, levels = counts / len(sample), torch.arange(256).double() / 255
        mean = shares @ levels
        deviation = (shares * (levels - mean[:, None]).square()).sum(1).sqrt()
        deviation[deviation < 1e-6] = 1
        # Whole images in the batches' own layout: broadcasting over three channels is slow.
        whole = (v.float().expand(1, *images.shape[1:]).contiguous() for v in (mean, deviation))
        return cls(*(image.permute(0, 3, 1, 2) for image in whole))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.deviation)


class Feed:
    def __init__(self, federation: Federation, recipe: Recipe, device: torch.device) -> None:
        data = federation.dataset
        if recipe.augment and not data.is_images:
            raise InputError("augment=True crops and flips uint8 images, but the data is floats")
        self.recipe, self.device, self.indices = recipe, device, federation.indices
        self.labels, self.classes = data.y_train, data.classes
        self.x, self.y, self.x_test, self.y_test = (tensor.to(device) for tensor in data.tensors)
        scaled = data.is_images and recipe.standardise
        self.standardise = Standardise.fitted_to(data.tensors[0]).to(device) if scaled else None

        self.noise_levels = federation.noise_levels
        self.noisy = bool(self.noise_levels.any())
        if self.noisy:
            clean = to_pixels(data.tensors[2])
            levels = torch.from_numpy(np.resize(self.noise_levels, len(clean))).float()
            noise = torch.randn(
                clean.shape, generator=torch.Generator().manual_seed(federation.seed)
            )
            self.x_test = (clean + noise * levels.view(-1, *[1] * (clean.ndim - 1))).to(device)
        if recipe.augment:
            _, height, width, channels = self.x.shape
            rows, columns = _shifts(height), _shifts(width)
            columns = torch.cat([columns, columns.flip(1)])
            values = (columns[..., None] * channels + torch.arange(channels)).flatten(1)
            self.row_maps, self.column_maps = rows.to(device), values.to(device)

    def label_counts(self, client: int) -> Tensor:
        counts = np.bincount(self.labels[self.indices[client]], minlength=self.classes)
        return torch.from_numpy(counts).float().to(self.device)

    def batches(self, seed: int, round_: int, client: int, lone_ok: bool = True) -> list[Tensor]:
        """A client's steps. Each is a table: a sample's row and, with augmentation, its crop."""
        rng, rows = random_stream(seed, Draw.BATCHES, round_, client), self.indices[client]
        if len(rows) == 1 and not lone_ok:
            rows = rows.repeat(2)
        full, rest = divmod(len(rows), self.recipe.batch_size)
        sizes = [self.recipe.batch_size] * full + [rest] * (rest > 0)
        if sizes[-1] == 1 and not lone_ok:  # BatchNorm cannot train on a single value
            sizes[-2:] = [sizes[-2] + 1]
        columns = [np.concatenate([rng.permutation(rows) for _ in range(self.recipe.local_epochs)])]
        if self.recipe.augment:
            maps = (self.row_maps, self.column_maps)
            columns += [rng.integers(len(choices), size=len(columns[0])) for choices in maps]
        table = torch.from_numpy(np.stack(columns, axis=1)).to(self.device)
        return list(table.split(sizes * self.recipe.local_epochs))

    def read(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        rows = batch[:, 0]
        if not self.recipe.augment:
            return to_pixels(self.x.index_select(0, rows)), self.y[rows]
        _, height, width, channels = self.x.shape
        lines = (rows[:, None] * height + self.row_maps[batch[:, 1]]).flatten()
        x = self.x.view(-1, width * channels).index_select(0, lines).view(len(rows), height, -1)
        x = x.gather(2, self.column_maps[batch[:, 2], None].expand_as(x))
        return to_pixels(x.view(-1, height, width, channels)), self.y[rows]


def _shifts(length: int) -> Tensor:
    """Every window of a line padded by reflection with an eighth of its length."""
    pad = min(max(1, length // 8), length - 1)
    return torch.from_numpy(np.pad(np.arange(length), pad, "reflect")).unfold(0, length, 1)
