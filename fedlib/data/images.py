"""Decode image files, however they were saved, into one uint8 array."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedlib.data.dataset import check_fits
from fedlib.display import bar
from fedlib.errors import InputError

# What to call an image in an error, and the image: a file, its bytes, or already opened.
Picture = tuple[str, Path | bytes | Image.Image]
SIZES_SAMPLED = 500
LONGEST_SIDE = 256  # a round on full-size photographs would take hours


def decode(pictures: Sequence[Picture], image_size: int | None) -> np.ndarray:
    """N×H×W×C at `image_size`, if that is given; C is 1 if no image has colour."""
    width, height = (image_size, image_size) if image_size else _default_size(pictures)
    shape = (len(pictures), height, width, 3)
    check_fits(
        f"decoding {len(pictures):,} images of {width}×{height}", np.prod(shape, dtype=float)
    )
    pixels = np.empty(shape, np.uint8)
    for row, picture in enumerate(bar(pictures, "Decoding", len(pictures) > 1000)):
        pixels[row] = read_rgb(picture, width, height)
    grey = all((image == image[..., :1]).all() for image in pixels)
    return pixels[..., :1].copy() if grey else pixels


def read_rgb(picture: Picture, width: int, height: int) -> np.ndarray:
    with _opened(picture) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize((width, height)))


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, source = picture
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is not a readable image: {error}") from error


def _default_size(pictures: Sequence[Picture]) -> tuple[int, int]:
    """The commonest size, scaled down if it is large."""
    sizes: Counter[tuple[int, int]] = Counter()
    for picture in pictures[:: -(-len(pictures) // SIZES_SAMPLED)]:
        with _opened(picture) as image:
            # The base method reads the header only; PNG's own would decode the whole image.
            on_its_side = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
            sizes[(image.height, image.width) if on_its_side else image.size] += 1
    commonest = [size for size, count in sizes.items() if count == max(sizes.values())]
    width, height = sorted(commonest)[(len(commonest) - 1) // 2]
    scale = min(1, LONGEST_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if scale < 1:
        change = f"{width}×{height} are read at {size[0]}×{size[1]}"
        warnings.warn(f"images of {change}; image_size chooses another size", stacklevel=2)
    return size
