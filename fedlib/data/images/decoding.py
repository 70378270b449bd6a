"""Decode image files, however they were saved, into one array."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from PIL.ExifTags import Base as Tag

from fedlib.display import bar
from fedlib.errors import InputError
from fedlib.memory import check_data_fits

# What to call an image in an error, and the image: a file, its bytes, or already opened.
Picture = tuple[str, Path | bytes | Image.Image]
SIZES_SAMPLED = 500
SEPARATE_PLANES = 2  # a TIFF that stores its channels one after another
LONGEST_SIDE = 256  # a round on full-size photographs would take hours


class Pictures(Protocol):
    """A list, or anything else that can be counted and gone through twice."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Picture]: ...


def decode(pictures: Pictures, size: int | tuple[int, int] | None) -> np.ndarray:
    """uint8 N×H×W×C, or float N×C×H×W if any has over 8 bits. C is 1 if none has colour."""
    height, width = (size, size) if isinstance(size, int) else size or _default_size(pictures)
    shape = (len(pictures), height, width, 3)
    what = f"decoding {len(pictures):,} images of {width}×{height}"
    check_data_fits(what, np.prod(shape, dtype=float))
    pixels: np.ndarray = np.empty(shape, np.uint8)
    shallow = None
    for row, picture in enumerate(bar(pictures, "Decoding", len(pictures) > 1000)):
        image = _read(picture, width, height)
        if image.dtype == np.uint8:
            shallow = picture[0]
        elif pixels.dtype == np.uint8:
            check_data_fits(what, 8 * np.prod(shape, dtype=float))
            pixels = pixels / np.float32(255)
        pixels[row] = image if image.dtype == pixels.dtype else image / np.float32(255)
    if all((image == image[..., :1]).all() for image in pixels):
        pixels = pixels[..., :1].copy()
    if pixels.dtype == np.uint8:
        return pixels
    if all(map(_has_8_bit_levels, pixels)):
        return (255 * pixels).round().astype(np.uint8)
    if shallow and np.abs(pixels).max() > 2:
        raise InputError(f"{shallow} has 8 bits, but other images hold values in their own units")
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def _has_8_bit_levels(image: np.ndarray) -> bool:
    return np.abs(255 * image - (255 * image).round().clip(0, 255)).max() < 1e-4


def _read(picture: Picture, width: int, height: int) -> np.ndarray:
    """H×W×C. 16-bit white becomes 1, and floats and 32-bit integers keep their units."""
    with _opened(picture) as stored:
        if stored.format == "TIFF" and getattr(stored, "n_frames", 1) > 1:
            raise InputError(f"{picture[0]} is a stack of images; give volumes as float arrays")
        if stored.mode[0] in "IF":
            grey = np.asarray(ImageOps.exif_transpose(stored))
            # Pillow widens a 16-bit PGM to 32 bits.
            is_pgm = stored.format == "PPM" and stored.mode == "I"
            planes = [Image.fromarray(as_levels(grey.astype(np.uint16) if is_pgm else grey))]
        elif isinstance(stored, ImageFile.ImageFile) and _has_16_bit_channels(stored):
            planes = _16_bit_planes(stored)
        else:
            image = ImageOps.exif_transpose(stored)
            if image.has_transparency_data:
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            return np.asarray(image.convert("RGB").resize((width, height)))
    return np.stack([np.asarray(plane.resize((width, height))) for plane in planes], -1)


def _has_16_bit_channels(image: ImageFile.ImageFile) -> bool:
    if not image.tile:  # Pillow has decoded it already
        return False
    if image.format == "TIFF":
        return np.max(image.getexif().get(Tag.BitsPerSample, 1)) > 8
    return image.format == "PNG" and ";16" in str(image.tile)


def _16_bit_planes(image: ImageFile.ImageFile) -> list[Image.Image]:
    """The channels, upright and laid on white. Pillow would keep only their upper bytes."""
    import imagecodecs

    if image.mode not in ("RGB", "RGBA"):
        raise ValueError(f"16-bit {image.mode} is not read; save it as RGB")
    assert image.fp is not None
    image.fp.seek(0)
    content = image.fp.read()
    tags = Image.Image.getexif(image)  # PNG's own method would decode the image
    is_tiff = image.format == "TIFF"
    codec = imagecodecs.tiff_decode if is_tiff else imagecodecs.png_decode
    try:
        levels = as_levels(codec(content))
    except (imagecodecs.TiffError, imagecodecs.PngError) as error:
        raise ValueError(error) from error
    if not is_tiff or tags.get(Tag.PlanarConfiguration) != SEPARATE_PLANES:
        levels = levels.transpose(2, 0, 1)
    if image.has_transparency_data:
        colour, alpha = levels[:-1], levels[-1]
        premultiplied = is_tiff and tags.get(Tag.ExtraSamples) in (1, (1,))
        levels = (colour if premultiplied else colour * alpha) + (1 - alpha)
    planes = [Image.fromarray(plane) for plane in levels[:3]]
    for plane in planes:
        plane.getexif()[Tag.Orientation] = tags.get(Tag.Orientation, 1)
        ImageOps.exif_transpose(plane, in_place=True)
    return planes


def as_levels(pixels: np.ndarray) -> np.ndarray:
    sixteen_bits = (pixels.dtype.kind, pixels.dtype.itemsize) == ("u", 2)
    return pixels.astype(np.float32) / np.float32(65535 if sixteen_bits else 1)


def resize(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Arrays in either form that `decode` gives, by averaging areas."""
    deep = images.dtype != np.uint8
    channels, *sides = images.shape[1:] if deep else np.roll(images.shape[1:], 1)
    if tuple(sides) == size:
        return images
    values = float(channels) * size[0] * size[1]
    what = f"resizing {len(images):,} images to {size[1]}×{size[0]}"
    check_data_fits(what, values * (2 * len(images) * images.itemsize + 8))
    resized = []
    step = max(1, int(2**24 // values))
    for start in range(0, len(images), step):
        chunk = torch.tensor(images[start : start + step])
        chunk = chunk if deep else chunk.permute(0, 3, 1, 2).float()
        pooled = torch.nn.functional.adaptive_avg_pool2d(chunk, (size[0], size[1]))
        # Sums of whole numbers are exact, so every machine gets the same pixels and digest.
        resized.append(pooled if deep else (pooled + 0.501).byte().permute(0, 2, 3, 1))
    return torch.cat(resized).contiguous().numpy()


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, source = picture
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is not a readable image: {error}") from error


def _default_size(pictures: Pictures) -> tuple[int, int]:
    """The commonest height and width, scaled down if they are large."""
    sizes: Counter[tuple[int, int]] = Counter()
    for picture in islice(pictures, 0, None, math.ceil(len(pictures) / SIZES_SAMPLED)):
        with _opened(picture) as image:
            tags = Image.Image.getexif(image)  # PNG's own method would decode the image
            width, height = image.size
            if tags.get(Tag.Orientation, 1) > 4:  # on its side
                if image.format == "TIFF":  # whose size Pillow may have turned already
                    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
                width, height = height, width
            sizes[width, height] += 1
    commonest = [size for size, count in sizes.items() if count == max(sizes.values())]
    width, height = sorted(commonest)[(len(commonest) - 1) // 2]
    scale = min(1, LONGEST_SIDE / max(width, height))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    if scale < 1:
        change = f"{width}×{height} are read at {size[1]}×{size[0]}"
        warnings.warn(f"images of {change}; image_size chooses another size", stacklevel=2)
    return size
