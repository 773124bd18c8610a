import io
import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from PIL import Image

import flowsolve_torch as ft
from flowsolve_torch.training import rectify as rectifying
from flowsolve_torch.training.datasets import BUILT_IN, Units, read_samples
from flowsolve_torch.training.plots import plot_samples
from flowsolve_torch.training.rectify import is_rectified, rectify, sample_rectified

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def few_measurements(monkeypatch):
    monkeypatch.setattr(
        rectifying, "_ARRAYS", replace(rectifying._ARRAYS, report_samples=300, report_steps=8)
    )


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(rectifying.Report, "add", lambda *_: None)


def saved(folder, array):
    np.save(folder / "data.npy", array)
    return str(folder / "data.npy")


def test_samples_come_back_in_the_datas_units(tmp_path, capsys, monkeypatch):
    shallow = replace(rectifying._ARRAYS, build_network=lambda _: ft.MLP(3, 32, 2))
    monkeypatch.setattr(rectifying, "_ARRAYS", shallow)
    z = RANDOM.normal(size=(2, 3000))
    table = np.stack([1e6 + 50 * z[0], 1e-6 * (0.8 * z[0] + 0.6 * z[1]), np.full(3000, 0.1)], 1)
    path, out = saved(tmp_path, np.asfortranarray(table.astype(">f8"))), tmp_path / "out"
    assert not is_rectified(out)
    rectify(path, out, steps=240, pairs=2000)
    assert is_rectified(out)
    for steps in (None, 5):
        samples = sample_rectified(out, 3000, steps=steps, seed=0)
        assert samples[:, 0].mean() == pytest.approx(1e6, abs=8)
        assert samples[:, :2].std(0) / [50, 1e-6] == pytest.approx([1, 1], abs=0.1)
        assert np.corrcoef(samples[:, :2].T)[0, 1] == pytest.approx(0.8, abs=0.06)
        assert (samples[:, 2] == 0.1).all()
    assert not np.array_equal(samples, sample_rectified(out, 3000, steps=5, seed=1))

    written = (out / "table.txt").read_text()
    assert written in capsys.readouterr().out
    trained, reflowed, distilled = (line.split() for line in written.splitlines()[1:])
    assert float(reflowed[1]) < float(trained[1]) / 10
    assert float(distilled[-1]) < float(trained[-1]) / 3
    assert all(imread(out / name).std() > 0 for name in ("samples.png", "paths.png"))
    with pytest.raises(ValueError, match="differs in its data"):
        rectify(saved(tmp_path, 2 * table), out, steps=240, pairs=2000)


@pytest.mark.usefixtures("no_report")
def test_later_rounds_remove_their_pairs_and_a_finished_run_needs_none(tmp_path, monkeypatch):
    for _ in range(2):
        rectify("ring", tmp_path, rounds=2, steps=3, pairs=9)
        assert not list(tmp_path.rglob("shard-*"))
        monkeypatch.setattr(rectifying, "make_pairs", None)


@pytest.mark.usefixtures("no_report")
def test_a_run_that_version_1_began_is_finished_with_its_network(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1") / "rectifying", out := tmp_path / "out")
    rectify(saved(tmp_path, np.arange(9.0)), out, steps=3, pairs=9)
    assert ft.load(out / "distilled").width == 128
    assert not list(out.rglob("shard-*"))


def test_a_flat_file_holds_single_numbers(tmp_path):
    rectify(saved(tmp_path, np.arange(9, dtype="u1")), tmp_path / "out", rounds=0, steps=3, pairs=9)
    assert sample_rectified(tmp_path / "out", 4, steps=2, seed=0).shape == (4,)


@pytest.mark.parametrize(
    "array",
    [
        RANDOM.integers(0, 256, (50, 4, 4), dtype="u1"),
        RANDOM.integers(-128, 128, 50).astype(">i2"),
        RANDOM.random((50, 2)) > 0.5,
        RANDOM.uniform(-6e4, 6e4, (50, 2)).astype("f2"),
        RANDOM.normal(size=(50, 2)) * [1e300, 1e-300],
        RANDOM.normal(size=(50, 2)).astype(np.longdouble),
    ],
    ids=lambda array: str(array.dtype),
)
def test_any_numeric_file_is_standardised_and_restored(array, tmp_path):
    samples = read_samples(saved(tmp_path, array))
    units = Units.of(samples)
    standard = units.standardise(samples)
    np.testing.assert_allclose(standard.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(standard.std(0), 1, atol=1e-5)
    error = (units.restore(standard) - array.astype(float)) / units.scale
    assert np.abs(error).max() < 1e-5


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [3, np.nan]]), "row 1 .* NaN"),
        (np.array([{}, {}]), "Python objects"),
        (np.array(["a", "b"]), "real numbers"),
        (np.ones(3, complex), "real numbers"),
        (np.zeros(3, "f4,i4"), "real numbers"),
        (np.ones((1, 5)), "one row for each sample"),
        (np.ones((0, 5)), "one row a sample"),
        (np.float64(3), "one row a sample"),
    ],
)
def test_an_unusable_file_is_named_before_anything_is_written(array, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rectify(saved(tmp_path, array), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_other_names_and_files_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match="ring, moons"):
        read_samples("rings")
    (tmp_path / "data.json").write_text("[[1, 2], [3, 4], [5, 6]]")
    with pytest.raises(ValueError, match=r"numpy\.save"):
        read_samples(str(tmp_path / "data.json"))


def test_a_file_of_several_arrays_is_not_read_in_part(tmp_path):
    with (tmp_path / "data.npy").open("wb") as file:
        for _ in range(3):
            np.save(file, RANDOM.normal(size=(5, 2)))
    with pytest.raises(ValueError, match="concatenate"):
        read_samples(file.name)
    np.savez(tmp_path / "data.npz", x=np.ones((5, 2)))
    with pytest.raises(ValueError, match="is an archive"):
        read_samples(str(tmp_path / "data.npz"))


@pytest.mark.parametrize("missing", [slice(7, 8), slice(7, 300)])
@pytest.mark.parametrize("code", [-9999, 1e30])
@pytest.mark.parametrize("is_flag", [False, True])
def test_an_outlier_that_would_blur_its_column_raises(missing, code, is_flag, tmp_path):
    table = RANDOM.normal(size=(500, 3))
    table[:, 2] = table[:, 2] > 0 if is_flag else table[:, 2]
    table[missing, 2] = code
    with pytest.raises(ValueError, match=r"row 7 of .* in column 2"):
        rectify(saved(tmp_path, table), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_report")
def test_rare_spikes_and_long_tails_are_no_outliers(tmp_path):
    table = RANDOM.normal(size=(2000, 4))
    table[:, 0], table[:, 1], table[:, 2] = table[:, 0] > 2, np.exp(table[:, 1]), 0
    table[:3, 2] = 1, 2, 255  # as in a pixel at an image's edge
    rectify(saved(tmp_path, table), tmp_path / "out", rounds=0, steps=1, pairs=4)
    assert is_rectified(tmp_path / "out")


def test_built_in_sets():
    assert all(read_samples(name).shape == (20_000, 2) for name in BUILT_IN)
    assert np.linalg.norm(read_samples("ring"), axis=1).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("shape", [(9,), (9, 5), (70, 8, 8), (1, 3, 8, 8), (9, 8, 8, 3), (9, 2, 2)])
def test_samples_of_any_shape_are_drawn_under_any_title(shape):
    png = plot_samples(RANDOM.normal(size=shape), r"$\nosuchsymbol{$")
    assert imread(io.BytesIO(png)).std() > 0


def test_the_unet_example_runs(tmp_path, monkeypatch):
    example = Path(__file__).parents[3] / "docs" / "examples" / "train_unet.py"
    images = saved(tmp_path, RANDOM.integers(0, 256, (6, 1, 8, 8), dtype="u1"))
    sizes = ["--steps=3", "--pairs=4", "--batch-size=4", "--channels=8"]
    monkeypatch.setattr(sys, "argv", ["train_unet.py", images, str(tmp_path / "out"), *sizes])
    runpy.run_path(str(example), run_name="__main__")
    assert np.load(tmp_path / "out" / "samples.npy").shape == (64, 1, 8, 8)


@pytest.mark.usefixtures("no_report")
def test_a_run_that_0_2_began_keeps_its_defaults_in_the_stages_that_it_had_not_reached(tmp_path):
    def stored(stage, name):
        return json.loads((stage / "run.json").read_text())[name]

    images, new, old = tmp_path / "images", tmp_path / "new", tmp_path / "old"
    images.mkdir()
    old.mkdir()
    for index in range(2):
        Image.new("L", (4, 4), 100 * index).save(images / f"{index}.png")
    rectify(str(images), new, steps=1, pairs=2)
    assert stored(new / "distilled", "optimizer") == "muon"

    settings = json.loads((new / "run.json").read_text())
    del settings["defaults"]
    (old / "run.json").write_text(json.dumps(settings))
    rectify(str(images), old, steps=1, pairs=2)
    for stage in ("trained", "reflow-1", "distilled"):
        assert stored(old / stage, "optimizer") is None
    assert stored(old / "trained", "times") != stored(new / "trained", "times")
    assert ft.load(old / "distilled").width == 24
