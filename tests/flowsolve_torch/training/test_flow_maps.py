"""Students for any number of steps."""

from functools import cache

import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.flow_maps import PATH_TIMES, draw_steps, states_at
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    Noisy,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)
from tests.support import gaussian

TINY = {"sample_steps": "any", "shape": (2,), "pairs": 9, "steps": 4, "batch_size": 8}


def rotation(x, t):
    """A flow whose paths turn through two radians, which a few steps of a solver cannot follow."""
    return 2 * torch.stack([-x[:, 1], x[:, 0]], dim=1)


class Gain(nn.Module):
    """Can learn the flow map of any Gaussian. Its second time has another name."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, x, t, r):
        return x * self.layers(3 * torch.stack([t, r], dim=1))


@cache
def rotating_student():
    options = {"shape": (2,), "pairs": 2000, "steps": 300, "learning_rate": 0.02}
    return ft.distill(rotation, student=small_mlp(width=32, depth=2), sample_steps="any", **options)


def test_a_student_beats_its_teachers_solver():
    noise = points(500)
    exact = noise @ torch.linalg.matrix_exp(torch.tensor([[0.0, 2.0], [-2.0, 0.0]]))

    def error(model, steps):
        return (fs.solve(model, noise, steps=steps).x - exact).square().mean().sqrt()

    for steps in (1, 2):
        assert error(ft.wrap(rotating_student()), steps) < error(rotation, steps) / 3
    assert error(ft.wrap(rotating_student()), 7) < 0.2


def test_a_users_network_learns_each_step_in_its_own_convention():
    student = ft.wrap(Gain(), flow_map=True, clock=(1, 0))
    options = {"shape": (2,), "pairs": 500, "steps": 300, "learning_rate": 0.03}
    student = ft.distill(gaussian.velocity, student=student, sample_steps="any", **options)

    x = torch.ones(1, 2)
    for times in ([0, 1], [0, 0.5], [0.3, 0.77]):
        expected = gaussian.exact(start=times[0], end=times[1])
        assert fs.solve(ft.wrap(student), x, times=times).x[0, 0] == pytest.approx(
            expected, abs=0.02
        )
    assert student(x, torch.ones(1), torch.zeros(1))[0, 0].item() == pytest.approx(0.5, abs=0.02)


def test_a_student_comes_back_by_every_way_of_loading(tmp_path):
    student = ft.distill(small_mlp(), out=tmp_path, **TINY)
    fresh = small_mlp()
    fresh.load_state_dict(student.state_dict())

    expected = fs.solve(ft.wrap(student), points(3), steps=3).x
    for loaded in (ft.load(tmp_path), ft.load(tmp_path, small_mlp()), fresh):
        assert torch.equal(fs.solve(ft.wrap(loaded), points(3), steps=3).x, expected)

    fresh.load_state_dict(small_mlp().state_dict())
    assert same_weights(fresh, small_mlp())


def test_a_guided_unet_resumes_bit_for_bit(tmp_path):
    def distilled(**options):
        torch.manual_seed(0)
        net = ft.UNet(1, width=4, classes=2)
        nn.init.normal_(net.head.weight)
        request = {"shape": (1, 4, 4), "conditions": {"label": [0, 1]}, "solver_steps": 3}
        teacher = ft.wrap(net, guidance=2, uncond={"label": 2})
        return ft.distill(teacher, checkpoint_every=2, **TINY | request | {"steps": 6}, **options)

    with pytest.raises(Interrupt):
        distilled(out=tmp_path, callback=interrupt_at(3))
    student = distilled(out=tmp_path)
    assert same_weights(student, distilled())
    guided = ft.wrap(student, guidance=1.5)
    assert fs.solve(guided, torch.ones(2, 1, 4, 4), steps=2, kwargs={"label": 1}).calls == 2


def test_states_between_the_stored_ones_are_exact_for_a_cubic():
    t = torch.linspace(0, 1, 50)
    paths = (torch.tensor(PATH_TIMES) ** 3).expand(50, -1)
    torch.testing.assert_close(states_at(paths, t), t**3)


def test_steps_lie_inside_the_span_and_have_a_length():
    t, t_next = draw_steps(10_000)
    assert t.min() == 0
    assert t_next.max() == 1
    assert (t_next - t).min() > 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.distill(Noisy(), **TINY), "no argument t_next"),
        (lambda: ft.distill(small_mlp(), **TINY | {"sample_steps": "2"}), 'number or "any"'),
        (lambda: ft.distill(small_mlp(), grid="karras", **TINY), "has no grid"),
        (
            lambda: ft.distill(small_mlp(), **TINY | {"pairs": ft.Pairs(points(9), points(9))}),
            "whole paths",
        ),
        (lambda: ft.reflow(rotating_student()), "takes two times"),
        (lambda: ft.train(rotating_student(), points(9)), "two times"),
        (lambda: fs.solve(rotating_student(), points(9), steps=2), r"ft\.wrap"),
        (lambda: small_mlp()(points(2), 0.0, t_next=1.0), "takes no t_next"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
