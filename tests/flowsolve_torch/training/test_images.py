"""Folders of images, as people save them."""

import numpy as np
import pytest
from PIL import Image

import flowsolve_torch as ft
from flowsolve_torch.training.images import read_images
from flowsolve_torch.training.plots import plot_samples
from flowsolve_torch.training.rectify import rectify, sample_rectified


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
    assert np.array_equal(read_images(tmp_path, None), np.broadcast_to(ramp, (4, 1, 4, 6)))

    Image.new("RGB", (90, 70), (255, 0, 0)).save(tmp_path / "e.bmp")
    assert read_images(tmp_path, None).shape == (5, 3, 32, 32)
    assert read_images(tmp_path, 8)[-1, :, 0, 0].tolist() == [255, 0, 0]
    (tmp_path / "f.jpg").write_text("no image")
    with pytest.raises(ValueError, match=r"cannot read the image .*f\.jpg"):
        read_images(tmp_path, None)


def test_a_folder_of_images_becomes_a_unet_whose_pairs_are_removed(tmp_path, capsys):
    stripes = np.tile(np.array([[40], [200], [40], [200], [40]], "u1"), (1, 3))
    for index in range(3):
        Image.fromarray(stripes).save(tmp_path / f"{index}.png")
    out = tmp_path / "run"
    rectify(str(tmp_path), out, rounds=0, steps=25, pairs=32)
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
