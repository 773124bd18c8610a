"""A folder of images as one array."""

from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

from flowsolve.checks import whole_number

_LONGEST_KEPT, _DEFAULT_SIZE, _MAX_SIZE = 64, 32, 1024
_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_WHITE = 255


def read_images(folder: Path, size: int | None, skip: Path | None = None) -> np.ndarray:
    """Bytes of the shape (count, 1 or 3, height, width), from the folder and those in it.

    Small images of one size keep it. Others are cropped to their middle square, of `size` pixels.
    """
    files = _image_files(folder, skip)
    if len(files) < 2:
        raise ValueError(f"{folder} needs at least two images ({', '.join(_SUFFIXES)})")
    if size is None:
        width, height = _read(files[0]).size
        is_small = max(width, height) <= _LONGEST_KEPT
        if not (is_small and all(_read(file).size == (width, height) for file in files)):
            width = height = _DEFAULT_SIZE
    else:
        width = height = whole_number("size", size, 1, _MAX_SIZE)
    if 15 * len(files) * height * width > psutil.virtual_memory().total:  # as bytes and floats
        raise ValueError(
            f"{len(files):,} images of {width} x {height} pixels do not fit in memory; lower "
            "--size, or train on a Dataset in Python"
        )
    images = np.empty((len(files), 3, height, width), np.uint8)
    for index, file in enumerate(files):
        images[index] = np.asarray(ImageOps.fit(_read(file), (width, height))).transpose(2, 0, 1)
    return images[:, :1].copy() if (images == images[:, :1]).all() else images


def _image_files(folder: Path, skip: Path | None) -> list[Path]:
    """Without hidden files, and without the pictures that a run leaves in `skip`."""
    folder, skip = folder.resolve(), skip and skip.resolve()
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not (skip and skip in file.parents and folder in skip.parents)
    )


def _read(file: Path) -> Image.Image:
    """Upright, in 8-bit colour, and on white where it is transparent."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {file}: {error}; delete or replace it") from None
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"{file} has 32-bit pixels, whose range is unknown; save it as a PNG")
    background = Image.new("RGBA", image.size, (_WHITE,) * 4)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
