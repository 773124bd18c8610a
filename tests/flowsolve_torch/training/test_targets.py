"""Schedules and prediction types, against Gaussian data's closed forms."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.equations.coordinates import DATA
from tests.flowsolve_torch.training.toys import Noisy, points, small_mlp

BENT = fs.Schedule(lambda t: t * t, lambda t: math.sqrt(1 - t), name="bent")
TABLE = fs.VP(betas=np.linspace(1e-4, 0.02, 1000))
TINY = {"shape": (2,), "pairs": 8, "steps": 2, "solver_steps": 1}


@pytest.mark.parametrize("schedule", [fs.RF(), fs.VP(), fs.VP("cosine"), TABLE, BENT], ids=str)
@pytest.mark.parametrize("prediction", ["velocity", "data", "noise", "v", "score"])
def test_the_target_is_the_predictions_definition(schedule, prediction):
    data, noise, seen = points(4).double(), points(4, seed=1).double(), []
    t = torch.tensor([0.001, 0.3, 0.6, 0.99], dtype=torch.float64)

    def scales(t):
        return torch.tensor([schedule.scales(each) for each in t.tolist()], dtype=t.dtype).T[
            ..., None
        ]

    (alpha, sigma), rates = scales(t), (scales(t + 1e-7) - scales(t)) / 1e-7
    expected = {
        "velocity": rates[0] * data + rates[1] * noise,
        "data": data,
        "noise": noise,
        "v": alpha * noise - sigma * data,
        "score": -noise / sigma,
    }[prediction]

    def net(x, t):
        seen.append(x)
        return expected + 1

    loss = ft.flow_loss(net, data, noise, times=t, schedule=schedule, prediction=prediction)
    torch.testing.assert_close(seen[0], alpha * data + sigma * noise)
    assert loss.item() == pytest.approx(
        sigma.square().mean().item() if prediction == "score" else 1, abs=1e-4
    )


@pytest.mark.parametrize("prediction", ["velocity", "score"])
def test_a_target_that_is_unbounded_at_an_end_has_a_finite_loss(prediction):
    options = {
        "times": torch.tensor([0.0, 1, 1]),
        "schedule": "vp-cosine",
        "prediction": prediction,
    }
    assert ft.flow_loss(lambda x, t: x, points(3), **options).isfinite()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, x, t):
        return self.layers(torch.cat([x, 4 * t[:, None] - 2], dim=1))


@pytest.mark.parametrize("build", [Plain, lambda: small_mlp(1, width=32)])
def test_no_later_stage_is_told_the_schedule_again(build, tmp_path):
    options = {"schedule": "vp-cosine", "prediction": "v", "learning_rate": 0.03}
    ft.train(build(), 1 + 0.5 * points(2000, 1), steps=200, out=tmp_path, **options)
    net, noise = ft.load(tmp_path, build()), points(500, 1, seed=1)
    student = ft.distill(net, shape=(1,), pairs=1000, steps=100, learning_rate=0.03)
    for samples in (fs.solve(ft.wrap(net), noise, steps=20).x, fs.solve(ft.wrap(student), noise).x):
        assert (samples - (1 + 0.5 * noise)).abs().mean() < 0.06


@pytest.mark.parametrize(
    ("schedule", "prediction"),
    [("vp", "noise"), ("vp-cosine", "v"), ("rf", "data"), (TABLE, "score"), (BENT, "velocity")],
    ids=str,
)
@pytest.mark.parametrize("build", [lambda: small_mlp(4), lambda: ft.UNet(1, width=4)])
def test_a_built_in_network_is_the_same_flow_under_any_prediction(build, schedule, prediction):
    net, x, t = build().double(), points(3, 4).reshape(3, 1, 2, 2).double(), 0.4
    nn.init.normal_(net.head.weight, std=0.1)
    plain, frozen = copy.deepcopy(net), partial(torch.optim.SGD, lr=0)
    ft.train(
        net, x, steps=1, batch_size=3, schedule=schedule, prediction=prediction, optimizer=frozen
    )
    flow = ft.wrap(pickle.loads(pickle.dumps(net)))
    alpha, sigma = flow.schedule.scales(t)
    s = alpha / (alpha + sigma)
    c, d = flow.conversion(DATA, t)
    data = c * (state := (alpha + sigma) * x) + d * flow.model(state, t)
    torch.testing.assert_close(data, x + (1 - s) * plain(x, s), atol=1e-5, rtol=0)


def test_an_mlp_learns_noise_in_more_dimensions_than_its_width(tmp_path):
    net, data = small_mlp(32), 0.5 + 0.1 * points(500, 32)
    options = {"schedule": "vp", "prediction": "noise", "batch_size": 32, "out": tmp_path}
    for steps in (1, 150):
        ft.train(net, data, steps=steps, learning_rate=0.03, **options)
    samples = fs.solve(ft.wrap(net), points(100, 32, seed=1), steps=10).x
    assert (samples - 0.5).square().mean().sqrt() < 0.2


def test_flow_loss_asks_no_mlp_for_an_output_that_it_does_not_give():
    options = {"schedule": BENT, "prediction": "noise"}
    with pytest.raises(ValueError, match="output that it remembers"):
        ft.flow_loss(net := small_mlp(), points(3), **options)
    ft.train(net, points(3), steps=1, **options)
    assert ft.flow_loss(net, points(3), **options).isfinite()


@pytest.mark.parametrize("schedule", [BENT, TABLE, fs.VP(beta_max=10)], ids=str)
def test_a_schedule_without_a_name_comes_back_from_the_file(schedule, tmp_path):
    ft.train(small_mlp(), points(9), steps=1, schedule=schedule, prediction="data", out=tmp_path)
    flow = ft.wrap(ft.load(tmp_path))
    assert (flow.prediction, flow.schedule.last_time) == ("data", schedule.last_time)
    for t in (0, 0.123, 0.77, 0.9993, 1):
        assert flow.schedule.scales(t) == pytest.approx(schedule.scales(t), abs=1e-4)
    assert flow.schedule.rates(0.4) == pytest.approx(schedule.rates(0.4), rel=1e-4)


def test_further_training_keeps_the_schedule_and_a_student_is_a_rectified_flow():
    ft.train(net := Noisy(), points(9), steps=1, schedule="vp", prediction="noise")
    ft.train(net, points(9), steps=1)
    assert (ft.wrap(net).schedule, ft.wrap(net).prediction) == (fs.VP(), "noise")
    flow = ft.wrap(ft.reflow(net, **TINY))
    assert (flow.schedule, flow.prediction) == (fs.RF(), "velocity")


def test_a_teacher_behind_partial_keeps_its_schedule():
    ft.train(net := small_mlp(), points(9), steps=2, schedule="vp-cosine", prediction="v")
    pairs = ft.make_pairs(partial(net), shape=(2,), pairs=5, solver_steps=3)
    torch.testing.assert_close(pairs.data, fs.solve(ft.wrap(net), pairs.noise, steps=3).x)
