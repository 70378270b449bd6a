"""From samples as users hold them to what a network reads. A saved model carries all of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedlib.data.images import decoding
from fedlib.data.labels import to_numpy
from fedlib.data.tables.columns import Table
from fedlib.errors import InputError

STATISTICS_FROM = 2**24  # values: more would not move the mean or deviation
MOST_CHANNELS = 4
NEAR = 3  # a deviation within this factor of 1


def as_array(name: str, values: Any) -> np.ndarray:
    try:
        x = to_numpy(values)
        x = x.astype(float) if x.dtype.kind not in "biuf" else x
    except (ValueError, TypeError) as error:
        raise InputError(f"the samples of {name} differ in shape, or are not numbers") from error
    return x


def as_samples(name: str, values: Any) -> tuple[np.ndarray, bool]:
    """uint8 N×H×W×C, deeper images as float N×C×H×W, or numbers; and whether they are images."""
    x = as_array(name, values)
    if x.ndim < 2 or not x.size:
        raise InputError(f"{name} must hold samples along its first axis, but has shape {x.shape}")
    narrow = x.ndim == 3 and x.dtype.itemsize <= 2
    if x.dtype.kind in "fb" or not (narrow or x.ndim == 4):
        return (x if x.dtype.kind == "f" else x.astype(np.int64)), False
    if x.ndim == 3:
        x = x[..., None]
    elif x.shape[3] > MOST_CHANNELS >= x.shape[1]:
        x = x.transpose(0, 2, 3, 1)
    if x.shape[3] > MOST_CHANNELS:
        raise InputError(
            f"{name} has samples of {x.shape[1:]}, which could be volumes or have many channels; "
            "give volumes as float N×1×D×H×W, and channels as float N×C×H×W"
        )
    if x.dtype.itemsize > 2 and x.min() >= 0 and x.max() < 256:
        x = x.astype(np.uint8)
    return (x if x.dtype == np.uint8 else decoding.as_levels(x).transpose(0, 3, 1, 2)), True


def check_finite(name: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f" and x.size and not np.isfinite([x.min(), x.max()]).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise InputError(f"{name} has a NaN or infinite value in row {row}")
    return x


def shape_of(x: np.ndarray) -> tuple[int, ...]:
    """One sample, as a network reads it: C×H×W for images."""
    return (x.shape[3], *x.shape[1:3]) if x.dtype == np.uint8 else x.shape[1:]


def _check_shape(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if shape_of(x) != shape:
        ours, theirs = ("×".join(map(str, s)) for s in (shape, shape_of(x)))
        unit = " columns" * (len(shape) == 1)
        raise InputError(f"the model reads samples of {ours}{unit}, and these have {theirs}")
    return check_finite("x", x)


@dataclass(frozen=True)
class Numbers:
    shape: tuple[int, ...]

    def __call__(self, given: Any) -> np.ndarray:
        if isinstance(given, str | os.PathLike):
            raise InputError("the model was trained on arrays, and reads no files")
        x = as_array("x", given)
        x = x[None] if x.ndim <= len(self.shape) and x.shape[-1:] == self.shape[-1:] else x
        x = np.atleast_2d(x).astype(np.float32 if x.dtype.kind == "f" else np.int64)
        return _check_shape(x, self.shape)


@dataclass(frozen=True)
class Images:
    """Files are decoded at `read_at`, and that is averaged down to the `shape`."""

    shape: tuple[int, ...]
    read_at: tuple[int, int]
    deep: bool = False

    def __call__(self, given: Any) -> np.ndarray:
        picture = str | os.PathLike | bytes | Image.Image
        given = [given] if isinstance(given, picture) else given
        given = given if isinstance(given, np.ndarray | Tensor) else list(given)
        if len(given) and isinstance(given[0], picture):
            return self._from_files(list(given))
        x = as_array("x", given)
        one = x.ndim == 2 or x.ndim == 3 and x.shape[1:] not in (self.read_at, self.shape[1:])
        x, is_images = as_samples("x", x[None] if one and self.shape[0] in (1, *x.shape) else x)
        if not is_images and not self.deep and np.abs(check_finite("x", x)).max() > 2:
            raise InputError("the model reads uint8 images, or floats of N×C×H×W from 0 to 1")
        x = x[:, None] if x.ndim == 3 else x
        x = decoding.resize(x, self.shape[1:]) if shape_of(x)[1:] == self.read_at else x
        return _check_shape(x, self.shape)

    def _from_files(self, given: list) -> np.ndarray:
        pictures: list[decoding.Picture] = [
            (str(p), Path(p)) if isinstance(p, str | os.PathLike) else (f"image {row}", p)
            for row, p in enumerate(given)
        ]
        x = decoding.decode(pictures, self.read_at)
        axis = 3 if x.dtype == np.uint8 else 1
        if x.shape[axis] < self.shape[0]:
            x = x.repeat(3, axis)
        elif x.shape[axis] > self.shape[0]:
            x = x.mean(axis, keepdims=True).round(0 if axis == 3 else 8).astype(x.dtype)
        return _check_shape(decoding.resize(x, self.shape[1:]), self.shape)


Preparation = Numbers | Images | Table


def to_json(preparation: Preparation) -> dict[str, Any]:
    fields = preparation.to_dict() if isinstance(preparation, Table) else vars(preparation)
    return {"kind": type(preparation).__name__, **fields}


def from_json(stored: dict[str, Any]) -> Preparation:
    if stored["kind"] == "Table":
        return Table.from_dict(stored)
    if stored["kind"] == "Images":
        return Images(tuple(stored["shape"]), tuple(stored["read_at"]), stored["deep"])
    return Numbers(tuple(stored["shape"]))


def to_pixels(x: Tensor) -> Tensor:
    """uint8 N×H×W×C as N×C×H×W in [0, 1]. All else stays as it is."""
    return x.permute(0, 3, 1, 2).float().div_(255) if x.dtype == torch.uint8 else x


class Standardise(nn.Module):
    """Gives each channel or column the training set's zero mean and unit deviation."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    @classmethod
    def fitted_to(cls, x: Tensor, tokens: Tensor | None = None) -> "Standardise | None":
        """None for numbers that are all near that scale already, as after a user's own scaling.

        `tokens` marks the values of a sample that a network looks up, and that must not move.
        """
        if x.dtype == torch.uint8:
            return cls._for_pixels(x)
        if x.ndim == 2:
            return cls.merged([cls.summarise(x)], tokens)
        # Features lie along an image's first axis, or a series' shorter one.
        axis = 2 if x.ndim == 3 and x.shape[2] < x.shape[1] else 1
        others = [a for a in range(x.ndim) if a != axis or x.ndim == 3 and x.shape[1] == x.shape[2]]
        sample = x[:: -(-x.numel() // STATISTICS_FROM)]
        deviation, mean = torch.std_mean(sample.float(), others, correction=0, keepdim=True)
        return cls._unless_near(mean, deviation, tokens)

    @staticmethod
    def summarise(x: Tensor) -> dict[str, Tensor]:
        """What a client says of its rows of a table, for `merged`."""
        deviation, mean = torch.std_mean(x.float(), 0, correction=0)
        is_flag = ((x == 0) | (x == 1)).all(0)
        rows = mean.new_tensor([len(x)], dtype=torch.int64)
        return {"rows": rows, "mean": mean, "deviation": deviation, "is_flag": is_flag}

    @classmethod
    def merged(
        cls, summaries: Sequence[dict[str, Any]], tokens: Tensor | None = None
    ) -> "Standardise | None":
        """As if fitted to all of those clients' rows."""
        said = {k: torch.stack([torch.as_tensor(s[k]) for s in summaries]) for k in summaries[0]}
        shares = said["rows"].double() / said["rows"].sum()
        mean = (shares * said["mean"]).sum(0, keepdim=True)
        squares = said["deviation"].double().square() + (said["mean"] - mean).square()
        deviation = (shares * squares).sum(0, keepdim=True).sqrt()
        deviation[:, said["is_flag"].all(0)] = 1  # scaled, a rare flag would drown the rest
        return cls._unless_near(mean.float(), deviation.float(), tokens)

    @classmethod
    def _unless_near(
        cls, mean: Tensor, deviation: Tensor, tokens: Tensor | None
    ) -> "Standardise | None":
        deviation[deviation <= 1e-6 * mean.abs()] = 1
        if tokens is not None:
            mean, deviation = torch.where(tokens, 0, mean), torch.where(tokens, 1, deviation)
        near = (deviation <= NEAR) & (deviation >= 1 / NEAR) & (mean.abs() <= 2 * deviation)
        return None if near.all() else cls(mean, deviation)

    @classmethod
    def _for_pixels(cls, images: Tensor) -> "Standardise":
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
