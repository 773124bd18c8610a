import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.rectify import is_rectified, sample_rectified
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    Noisy,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)
from tests.support import gaussian

VERSION_1 = Path(__file__).with_name("version_1")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_student_comes_back_with_its_plan_and_dtype(tmp_path):
    teacher = small_mlp(classes=3).double()
    options = {"shape": (2,), "pairs": 20, "steps": 3, "conditions": {"label": [0, 1, 2]}}
    student = ft.distill(teacher, sample_steps=2, out=tmp_path, **options)
    loaded = ft.load(tmp_path)
    assert same_weights(loaded, student)
    assert fs.solve(loaded, points(3).double(), kwargs={"label": 1}).calls == 2


def test_a_users_class_is_filled_in(tmp_path):
    ft.train(net := Noisy(), points(9), steps=2, out=tmp_path)
    assert same_weights(ft.load(tmp_path / "model.safetensors", Noisy()), net)
    with pytest.raises(ValueError, match=r"load\(path, net\)"):
        ft.load(tmp_path)
    with pytest.raises(ValueError, match="another architecture"):
        ft.load(tmp_path, small_mlp())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"steps": 1}),
        ({}, {"seed": 1}),
        ({}, {"data": points(9, seed=1)}),
        ({}, {"net": Noisy()}),
        ({"data": TensorDataset(points(9))}, {"data": TensorDataset(points(10))}),
        ({"data": TensorDataset(points(9))}, {"data": points(9)}),
        ({}, {"data": TensorDataset(points(9))}),
        ({}, {"times": "early"}),
        ({}, {"times": torch.rand}),
        ({"source": points(5)}, {"source": 2 * points(5)}),
    ],
)
def test_a_folder_of_another_run_raises(first, second, tmp_path):
    options = {"net": small_mlp(), "data": points(9), "steps": 2, "out": tmp_path}
    ft.train(**options | first)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"differs in its {next(iter(second))}"):
        ft.train(**options | second, resume=True)
    assert contents(tmp_path) == before


def test_a_folder_of_another_teacher_raises(tmp_path):
    options = {"student": small_mlp(), "shape": (2,), "pairs": 9, "steps": 1, "out": tmp_path}
    ft.reflow(gaussian.velocity, **options)
    with pytest.raises(ValueError, match="teacher's output"):
        ft.reflow(lambda x, t: 1.1 * gaussian.velocity(x, t), **options)
    with pytest.raises(ValueError, match="differs in its solutions"):
        ft.reflow(gaussian.velocity, solver="euler", **options)
    with pytest.raises(ValueError, match="not written by flowsolve for 'distill'"):
        ft.distill(gaussian.velocity, **options)


def test_a_failed_load_leaves_the_network_as_it_was(tmp_path):
    ft.train(small_mlp(), points(9), steps=2, out=tmp_path)
    with pytest.raises(ValueError, match=r"differs in blocks\.1"):
        ft.load(tmp_path, deeper := small_mlp(depth=2))
    assert same_weights(deeper, small_mlp(depth=2))
    with pytest.raises(ValueError, match=r"differs in head\.bias"):
        ft.load(tmp_path, wider := small_mlp(dim=3))
    assert same_weights(wider, small_mlp(dim=3))


def test_a_call_that_failed_before_any_work_can_be_mended(tmp_path, capsys):
    with pytest.raises(ValueError, match="3 values each"):
        ft.train(small_mlp(dim=3), points(9), steps=2, out=tmp_path)
    ft.train(net := small_mlp(), points(9), steps=2, out=tmp_path)
    assert "finished" not in capsys.readouterr().err
    ft.train(again := small_mlp(), points(9), steps=2, out=tmp_path)
    assert "loaded the finished run" in capsys.readouterr().err
    assert same_weights(again, net)


@pytest.mark.parametrize(
    "stage",
    [
        lambda **options: ft.train(small_mlp(), points(9), **options),
        lambda **options: ft.reflow(small_mlp(), pairs=9, **options),
    ],
)
def test_a_run_resumes_though_its_source_and_times_never_repeat(stage, tmp_path):
    random, steps = np.random.default_rng(), []
    options = {"source": lambda n: random.random((n, 2)), "times": random.random}
    options |= {"steps": 4, "checkpoint_every": 1, "out": tmp_path}
    with pytest.raises(Interrupt):
        stage(callback=interrupt_at(2), **options)
    stage(callback=lambda step, _: steps.append(step), resume=True, **options)
    assert steps == [3, 4]


def test_a_wrong_level_of_a_rectified_folder_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"load one of .*distilled"):
        ft.load(VERSION_1 / "rectified")
    ft.train(small_mlp(), points(9), steps=1, out=tmp_path)
    assert is_rectified(tmp_path)
    with pytest.raises(ValueError, match="given with -o"):
        sample_rectified(tmp_path, 5, steps=None, seed=0)


def test_a_users_files_are_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match="holds other files"):
        ft.train(small_mlp(), points(9), steps=1, out=tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        ft.load(tmp_path)
    assert contents(tmp_path) == {tmp_path / "model.safetensors": b"mine"}


def test_a_newer_format_raises(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"kind": "pairs", "version": 3}))
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        ft.Pairs.open(tmp_path)


def test_version_1_pairs_open():
    pairs = ft.Pairs.open(VERSION_1 / "pairs")  # made by the flow to noise + label
    assert sorted(pairs.conditions["label"].tolist()) == [1, 1, 4, 4]
    torch.testing.assert_close(pairs.data - pairs.noise, 1.0 * pairs.conditions["label"][:, None])


def test_a_version_1_checkpoint_resumes(tmp_path):
    shutil.copytree(VERSION_1 / "interrupted", tmp_path / "run")
    net, steps = ft.MLP(1, width=4, depth=1), []
    options = {"steps": 300, "learning_rate": 0.05, "callback": lambda step, _: steps.append(step)}
    ft.train(net, torch.full((4, 1), 3.0), out=tmp_path / "run", **options)
    assert steps == [299, 300]
    assert fs.solve(ft.wrap(net), points(50, 1), steps=10).x.mean() == pytest.approx(3, abs=0.1)


def test_a_version_1_pipeline_samples():
    samples = sample_rectified(VERSION_1 / "rectified", 500, steps=None, seed=0)  # of N(100, 5^2)
    assert (samples.mean(), samples.std()) == pytest.approx((100, 5), abs=1)
