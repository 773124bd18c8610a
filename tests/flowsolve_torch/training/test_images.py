"""Folders of images, as people save them."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import flowsolve_torch as ft
from flowsolve.cli import main
from flowsolve_torch.training import rectify as rectifying
from flowsolve_torch.training.images import ImageFormat, read_images
from flowsolve_torch.training.plots import plot_samples
from flowsolve_torch.training.rectify import rectify, sample_rectified

RAMP = np.arange(0, 240, 10, dtype="u1").reshape(4, 6)


def read(folder, **options):
    return read_images(folder, ImageFormat(**options))


def save_twice(image, folder, suffix=".png", **options):
    for name in "ab":
        image.save(folder / f"{name}{suffix}", **options)


def save_grey(level, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(file)


def levels(images):
    return images[:, 0, 0, 0].tolist()


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    ramp = np.arange(0, 240, 10, dtype="u1").reshape(4, 6)
    (tmp_path / "cats").mkdir()
    Image.fromarray(ramp).save(tmp_path / "a.PNG")
    Image.fromarray(ramp.astype("u2") * 257).save(tmp_path / "cats" / "b.png")
    Image.fromarray(np.stack([0 * ramp, 255 - ramp], axis=2)).save(tmp_path / "c.png")
    (turned := Image.Exif())[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(ramp)).save(tmp_path / "d.png", exif=turned)
    for name in ("._a.png", "labels.txt"):
        (tmp_path / name).write_text("no image")
    assert np.array_equal(read_images(tmp_path), np.broadcast_to(ramp, (4, 1, 4, 6)))

    Image.new("RGB", (90, 70), (255, 0, 0)).save(tmp_path / "e.bmp")
    assert read_images(tmp_path).shape == (5, 3, 32, 32)
    assert read_images(tmp_path, ImageFormat(size=8))[-1, :, 0, 0].tolist() == [255, 0, 0]
    (tmp_path / "f.jpg").write_text("no image")
    with pytest.raises(ValueError, match=r"cannot read the image .*f\.jpg"):
        read_images(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 15])
def test_fewer_bits_in_a_16_bit_file_need_their_depth(bits, suffix, tmp_path):
    save_twice(Image.fromarray(RAMP.astype("u2") * 2 ** (bits - 8)), tmp_path, suffix)
    with pytest.raises(ValueError, match=f"needs {bits} bits.*--bit-depth"):
        read(tmp_path)
    assert (read(tmp_path, bit_depth=bits) == RAMP).all()
    assert (read(tmp_path, bit_depth=16) == RAMP.astype(int) // 2 ** (16 - bits)).all()


def test_one_saturated_pixel_does_not_hide_the_depth(tmp_path):
    values = RAMP.astype("u2") * 16
    save_twice(Image.fromarray(values), tmp_path)
    values[0, 0] = 65535
    Image.fromarray(values).save(tmp_path / "c.png")
    with pytest.raises(ValueError, match="--bit-depth"):
        read(tmp_path)
    with pytest.raises(ValueError, match=r"c\.png has values of 16 bits"):
        read(tmp_path, bit_depth=12)


def save_16_bit_colour(values, folder):
    """Pillow cannot write such a PNG."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")
    for name in ("a.png", "b.png"):
        (folder / name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def test_16_bit_colour_is_read_only_if_it_fills_its_range(tmp_path):
    colours = np.stack([RAMP, RAMP // 2, RAMP // 3], axis=2).astype(int)
    save_16_bit_colour(colours * 257, tmp_path)
    assert (read(tmp_path) == colours.transpose(2, 0, 1)).all()

    save_16_bit_colour(colours * 16, tmp_path)
    with pytest.raises(ValueError, match="needs 12 bits"):
        read(tmp_path)
    with pytest.raises(ValueError, match="scale its 12 bits"):
        read(tmp_path, bit_depth=12)


def test_floating_point_pixels_raise(tmp_path):
    save_twice(Image.fromarray(RAMP.astype("f4") / 255), tmp_path, ".tif")
    with pytest.raises(ValueError, match="range is unknown"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["LA", "RGBA", "palette", "16 bits"])
def test_a_white_drawing_on_transparency_needs_a_background(kind, tmp_path):
    drawing = np.where(RAMP > 150, 255, 0).astype("u1")
    if kind == "palette":
        image = Image.fromarray(drawing // 255).convert("P")
        image.putpalette([9, 9, 9, 255, 255, 255])
        save_twice(image, tmp_path, transparency=0)
    elif kind == "16 bits":
        save_twice(Image.fromarray(drawing.astype("u2") * 257), tmp_path, transparency=0)
    else:
        image = Image.new(kind, (6, 4), "white")
        image.putalpha(Image.fromarray(drawing))
        save_twice(image, tmp_path)

    with pytest.raises(ValueError, match="--background black"):
        read(tmp_path)
    assert (read(tmp_path, background="black") == drawing).all()
    assert (read(tmp_path, background="white") == 255).all()


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_a_file_of_several_pages_needs_a_choice(suffix, tmp_path):
    first, *others = (Image.new("L", (4, 4), level) for level in (10, 90, 200))
    save_twice(first, tmp_path, suffix, save_all=True, append_images=others, lossless=True)
    with pytest.raises(ValueError, match=r"has 3 pages.*--pages all"):
        read(tmp_path)
    assert levels(read(tmp_path, pages="all")) == [10, 90, 200] * 2
    assert levels(read(tmp_path, pages="first")) == [10, 10]


def test_a_cameras_preview_is_not_a_page(tmp_path):
    photo, preview = (Image.new("RGB", (8, 8), (level,) * 3) for level in (40, 200))
    save_twice(photo, tmp_path, ".jpg", format="MPO", save_all=True, append_images=[preview])
    assert levels(read(tmp_path)) == [40, 40]


def test_linked_folders_are_read_once_despite_cycles(tmp_path):
    data = tmp_path / "data"
    save_grey(1, data / "own" / "image.png")
    save_grey(2, tmp_path / "elsewhere" / "deep" / "image.png")
    save_grey(3, tmp_path / "unrelated.png")
    (data / "a-second-name").symlink_to(data / "own")
    (data / "to-elsewhere").symlink_to(tmp_path / "elsewhere")
    (data / "own" / "above").symlink_to(tmp_path)
    (tmp_path / "elsewhere" / "back").symlink_to(data)
    (tmp_path / "elsewhere" / "deep" / "loop").symlink_to(tmp_path / "elsewhere")
    assert levels(read(data)) == [1, 2]

    (data / "unmounted").symlink_to(tmp_path / "missing")
    with pytest.raises(ValueError, match="unmounted is a link"):
        read(data)


def test_the_output_of_earlier_commands_is_left_out(tmp_path):
    save_grey(1, tmp_path / "mine" / "samples.png")
    (tmp_path / "mine" / "run.json").write_text('{"camera": "left"}')
    save_grey(2, tmp_path / "paths.png")

    save_grey(3, tmp_path / "runs" / "first" / "samples.png")
    (tmp_path / "runs" / "first" / "run.json").write_text('{"kind": "rectify", "version": 2}')
    Figure().savefig(tmp_path / "samples.png")  # as flowsolve 0.2 wrote it
    (tmp_path / "points.png").write_bytes(plot_samples(np.zeros((3, 2)), ""))
    model = ["tests.support.gaussian:velocity", "--shape", "1", "4", "4"]
    assert main(["sample", *model, "-o", str(tmp_path / "grid.png")]) == 0
    assert main(["compare", *model, "--solvers=euler", f"--plot={tmp_path / 'errors.png'}"]) == 0
    assert levels(read(tmp_path)) == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--pages all"),
        (["--pages=all"], "--bit-depth 12"),
        (["--pages=all", "--bit-depth=9"], "has values of 12 bits"),
        (["--background=nocolour"], "--background must be a colour"),
        (["--size=0"], "--size must be"),
    ],
)
def test_the_command_passes_its_options_to_the_reader(options, message, tmp_path, capsys):
    page = Image.fromarray(RAMP.astype("u2") * 16)
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    assert main(["rectify", str(tmp_path), "-o", str(tmp_path / "out"), *options]) == 1
    assert message in capsys.readouterr().err


def test_a_folder_of_images_becomes_a_unet_whose_pairs_are_removed(tmp_path, capsys, monkeypatch):
    small = replace(rectifying._IMAGES, batch_size=8, report_samples=8, report_steps=4)
    monkeypatch.setattr(rectifying, "_IMAGES", small)
    stripes = np.tile(np.array([[40], [200], [40], [200], [40]], "u1"), (1, 3))
    for index in range(3):
        Image.fromarray(stripes).save(tmp_path / f"{index}.png")
    out = tmp_path / "run"
    rectify(str(tmp_path), out, rounds=0, steps=110, pairs=32)
    assert capsys.readouterr().out.splitlines()[1].startswith("275 steps and their pairs will")
    assert isinstance(ft.load(out / "distilled"), ft.UNet)
    assert not list(out.rglob("shard-*"))
    samples = sample_rectified(out, 20, steps=None, seed=0)
    assert samples.dtype == np.uint8
    assert np.abs(samples[:, 0].astype(int) - stripes).mean() < 30


def test_a_picture_shows_the_images_that_do_not_fill_a_row():
    images = np.ones((9, 1, 8, 8))
    images[0] = 0
    changed = images.copy()
    changed[8] = 0
    assert plot_samples(images, "") != plot_samples(changed, "")


@pytest.mark.parametrize("suffix", [".jp2", ".jpe", ".tga"])
def test_rarer_formats_are_not_skipped(suffix, tmp_path):
    for name, level in (("a.png", 10), ("b.png", 20), (f"c{suffix}", 128)):
        save_grey(level, tmp_path / name)
    assert levels(read(tmp_path)) == [10, 20, 128]
