"""Reading a folder of images into one array of 8-bit pixels."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageColor, ImageFile, ImageOps

from flowsolve.checks import one_of, whole_number
from flowsolve_torch.training.checkpoints import SETTINGS

# fmt: off
SUFFIXES = (
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm",
    ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)
# fmt: on
_MAX_KEPT_SIZE = 64  # images of one size, up to this, are not resized
_DEFAULT_SIZE = 32
_MAX_SIZE = 1024
_BYTES_PER_PIXEL = 15  # three channels, each as a byte and as a float32
_MIN_CONTRAST = 32  # of 255; a drawing that is nearer to white than this vanishes on white


@dataclass(frozen=True)
class ImageFormat:
    """How to turn image files into samples. Each field is an option of `flowsolve rectify`.

    Attributes:
        size: The side of the squares that images are cropped and scaled to. By default, small
            images of one size keep it, and others become 32 x 32.
        bit_depth: The bits that the values in 16-bit files use. By default all 16, unless most of
            those images would then be dark.
        background: The colour behind transparent pixels. By default white, unless an image would
            vanish on it.
        pages: "all" or "first", for files with several pages or frames. They have no default.
    """

    size: int | None = None
    bit_depth: int | None = None
    background: str | None = None
    pages: str | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            whole_number("--size", self.size, 1, _MAX_SIZE)
        if self.bit_depth is not None:
            whole_number("--bit-depth", self.bit_depth, 8, 16)
        if self.pages is not None:
            one_of("--pages", self.pages, ("all", "first"))
        if self.background is not None:
            try:
                ImageColor.getrgb(self.background)
            except ValueError:
                raise ValueError(
                    f"--background must be a colour such as black or #808080, not {self.background}"
                ) from None


def read_images(folder: Path, image_format: ImageFormat | None = None) -> np.ndarray:
    """Return the images in a folder and its subfolders, upright and in the order of their paths.

    The result holds bytes, and has the shape (count, channels, height, width). It has one channel
    if all images are grey, and otherwise three.

    Raises:
        ValueError: If a file cannot be read, or needs an option of `ImageFormat`.
    """
    image_format = image_format or ImageFormat()
    pages = [page for file in _find_files(folder) for page in _pages_of(file, image_format)]
    if len(pages) < 2:
        raise ValueError(f"{folder} needs at least two images ({', '.join(SUFFIXES)})")
    if image_format.bit_depth is None:
        _check_all_16_bits_used(pages)

    width, height = _common_size(pages, image_format.size)
    if _BYTES_PER_PIXEL * len(pages) * height * width > psutil.virtual_memory().total:
        raise ValueError(
            f"{len(pages):,} images of {width} x {height} pixels do not fit in memory; lower "
            "--size, or train on a Dataset in Python"
        )

    images = np.empty((len(pages), 3, height, width), np.uint8)
    for index, (page, image) in enumerate(_decode(pages)):
        image = _to_8_bits(image, page, image_format.bit_depth or 16)
        image = _on_background(image, page, image_format.background)
        images[index] = np.asarray(ImageOps.fit(image, (width, height))).transpose(2, 0, 1)

    is_grey = (images == images[:, :1]).all()
    return images[:, :1].copy() if is_grey else images


def _find_files(folder: Path) -> list[Path]:
    """Return the image files below a folder, except hidden ones and those in a run's folder.

    Links to folders are followed. Each folder is read once, however many links lead to it.
    """
    root = folder.resolve()
    files = []
    visited = set()
    pending = deque([root])
    while pending:
        current = pending.popleft()
        target = current.resolve()
        if target in visited or target in root.parents:  # a link back to above the root is a cycle
            continue
        visited.add(target)

        for entry in sorted(current.iterdir()):
            if entry.name.startswith("."):
                continue
            if not entry.exists():
                raise ValueError(
                    f"{entry} is a link to {os.readlink(entry)}, which is missing; repair or "
                    "delete it"
                )
            if not entry.is_dir():
                if entry.suffix.lower() in SUFFIXES:
                    files.append(entry)
            elif _is_run_folder(entry):
                continue
            elif entry.is_symlink():
                pending.append(entry)  # last, so that a folder is found by its own path first
            else:
                pending.appendleft(entry)
    return sorted(files)


def _is_run_folder(folder: Path) -> bool:
    """Return whether a run of flowsolve wrote this folder."""
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(settings, dict) and {"kind", "version"} <= settings.keys()


@dataclass(frozen=True)
class _Page:
    """One image in a file, described without decoding its pixels."""

    file: Path
    number: int
    has_16_bits: bool


def _pages_of(file: Path, image_format: ImageFormat) -> list[_Page]:
    """Return the pages of a file that become samples. One of flowsolve's own plots has none."""
    with _opened(file) as image:
        if _is_own_plot(image, file):
            return []

        # Cameras write JPEG files in the MPO format, whose further pages are previews.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if count > 1 and image_format.pages is None:
            raise ValueError(
                f"{file} has {count} pages or frames; pass --pages all to train on each of them, "
                "or --pages first"
            )

        pages = []
        for number in range(count if image_format.pages == "all" else 1):
            image.seek(number)
            # Pillow reads 16-bit colour as 8-bit, so only the decoder's raw mode tells of it.
            raw_modes = str(image.tile)
            has_16_bits = image.mode.startswith("I;16") or bool(re.search(r";16[BLN]", raw_modes))
            pages.append(_Page(file, number, has_16_bits))
        return pages


def _is_own_plot(image: Image.Image, file: Path) -> bool:
    """Return whether a command of flowsolve drew this image."""
    software = str(image.info.get("Software", ""))
    # flowsolve 0.2 did not sign its plots.
    is_unsigned = software.startswith("Matplotlib") and file.name in ("samples.png", "paths.png")
    return software == "flowsolve" or is_unsigned


@contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image file, and name it in any error that Pillow raises while it is open."""
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {file}: {error}; delete or replace it") from None


def _decode(pages: list[_Page]) -> Iterator[tuple[_Page, Image.Image]]:
    """Yield each page with its pixels, turned upright. A file is opened once for all its pages."""
    for file, pages_in_file in groupby(pages, key=lambda page: page.file):
        with _opened(file) as image:
            for page in pages_in_file:
                image.seek(page.number)
                yield page, ImageOps.exif_transpose(image)


def _common_size(pages: list[_Page], size: int | None) -> tuple[int, int]:
    """Return the width and the height that all samples get."""
    if size is not None:
        return size, size
    _, first = next(_decode(pages))
    is_small = max(first.size) <= _MAX_KEPT_SIZE
    if is_small and all(image.size == first.size for _, image in _decode(pages)):
        return first.size
    return _DEFAULT_SIZE, _DEFAULT_SIZE


def _check_all_16_bits_used(pages: list[_Page]) -> None:
    """Raise if most 16-bit images never reach half brightness, as those of a 12-bit camera."""
    deep_pages = [page for page in pages if page.has_16_bits]
    depths = [_bits_used(image) for _, image in _decode(deep_pages)]
    dark = [page for page, depth in zip(deep_pages, depths, strict=True) if depth < 16]
    if len(dark) > len(deep_pages) / 2:
        raise ValueError(
            f"{dark[0].file} and most other 16-bit images use only a part of their range, and "
            f"would look dark. The largest value needs {max(depths)} bits. Pass the bits that they "
            "were recorded with, as in --bit-depth 12, or --bit-depth 16 to take them as they are"
        )


def _bits_used(image: Image.Image) -> int:
    """Return the number of bits that the largest value in a 16-bit image needs."""
    if image.mode.startswith("I"):
        return int(np.asarray(image).max()).bit_length()
    high_bytes = np.asarray(image.convert("RGB"))
    return 8 + int(high_bytes.max()).bit_length()


def _to_8_bits(image: Image.Image, page: _Page, bit_depth: int) -> Image.Image:
    """Return the image with 8 bits a channel. Pillow's own conversion would clip it at 255."""
    if image.mode in ("I", "F"):
        raise ValueError(
            f"{page.file} has signed, floating-point or 32-bit pixels, whose range is unknown; "
            "save it as a PNG, or all images as one .npy file"
        )
    if not page.has_16_bits:
        return image
    if not image.mode.startswith("I;16"):
        if bit_depth < 16:
            raise ValueError(
                f"{page.file} has 16-bit colour or transparency, of which Pillow reads only the "
                f"top 8 bits; scale its {bit_depth} bits to the full range, and save it again"
            )
        return image

    if _bits_used(image) > bit_depth:
        raise ValueError(
            f"{page.file} has values of {_bits_used(image)} bits; pass a --bit-depth of at least "
            "that, or clip them"
        )
    values = np.asarray(image)
    result = Image.fromarray((values // 2 ** (bit_depth - 8)).astype(np.uint8))
    if "transparency" in image.info:  # the one value that stands for a transparent pixel
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _on_background(image: Image.Image, page: _Page, background: str | None) -> Image.Image:
    """Return the image in RGB, with the background colour where it is transparent."""
    image = image.convert("RGBA")
    if background is None and _vanishes_on_white(image):
        raise ValueError(
            f"{page.file} is nearly white where it is not transparent, so it would be blank on "
            "white; pass --background black or another colour, or --background white to accept that"
        )
    canvas = Image.new("RGBA", image.size, background or "white")
    return Image.alpha_composite(canvas, image).convert("RGB")


def _vanishes_on_white(image: Image.Image) -> bool:
    """Return whether an RGBA image has transparent parts, and its visible parts are near white."""
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    if alpha.min() == 255 or alpha.max() == 0:
        return False
    contrast = 255 - pixels[..., :3].min(axis=2)
    return bool(np.average(contrast, weights=alpha / 255) < _MIN_CONTRAST)
