"""Tables and folders of images, as people save them."""

import numpy as np
import pytest
from PIL import Image

import flowsolve_torch as ft
from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.images import read_images
from flowsolve_torch.training.plots import plot_samples
from flowsolve_torch.training.rectify import rectify, sample_rectified

TABLE = [[1.5, -2.0], [0.25, 3000.0], [7.0, 1e-3]]
CLEAN = "a,b\n1.5,-2\n0.25,3000\n7,1e-3\n"


def read(folder, text, encoding="utf-8"):
    (folder / "table.csv").write_bytes(text.encode(encoding))
    return read_samples(str(folder / "table.csv"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN[4:],
        "\ufeff" + CLEAN[4:].replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ";").replace(".", ","),
        "Results; run 2 of 2024\n,\n" + CLEAN.replace("\n0", "\n,\n\n0") + ",\n",
        'sep=,\n"width, in cm","b\nc"\n"1.5","-2"\n"0.25","3000"\n"7","1e-3"',
        ",a,b,\n,1.5,-2,\n,0.25,3000,\n,7,1e-3,\n",
        ",a,b\n0,1.5,-2\n1,0.25,3000\n2,7,1e-3\n",
        ",0,1\n0,1.5,-2\n1,0.25,3000\n2,7,1e-3\n",
        "0,1" + CLEAN[3:],
        "# " + CLEAN.replace(",", " "),
        "Unnamed: 0,a,b\n0,1.5,-2\n1,0.25,3000\n2,7,1e-3\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    assert read(tmp_path, text).tolist() == TABLE


def test_a_first_row_of_0_and_1_is_a_header_unless_it_recurs(tmp_path):
    assert read(tmp_path, "0,1\n1,1\n0,1\n").tolist() == [[0, 1], [1, 1], [0, 1]]
    assert read(tmp_path, ",0\n0,2.5\n1,3\n").tolist() == [[2.5], [3]]


def test_a_single_column_and_a_header_in_another_encoding(tmp_path):
    assert read(tmp_path, "Größe in m\n1.5\n2\n", "cp1252").tolist() == [[1.5], [2]]
    with pytest.raises(ValueError, match="CSV UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", ""), "line 2, column 1 is empty"),
        (CLEAN.replace("1.5", "NA"), "line 2, column 1 holds 'NA'"),
        (CLEAN + "Total,9\n", "line 5, column 1 holds 'Total'"),
        (CLEAN + "1,2,3\n", "line 1 has fewer cells"),
        ("a\n1,5\n2,25\n", "commas mark decimals"),
        ('a,b\n"1,250",3\n"2,500",4\n', "line 2 holds 1,250"),
        ("a;b\n1.250;3\n980;4\n", "line 2 holds 1.250"),
        ("a;b\n1,5;3.5\n2,5;4\n", "line 2, column 2 holds '3.5'"),
        ("a,b\n5%,6%\n7%,8%\n", "no row holds plain numbers"),
        ("\n", "it is empty"),
        ("a,b,c\n1,,2\n3,,4\n", "line 2, column 2 is empty"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_place(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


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
