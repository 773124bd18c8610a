"""What a network remembers of its training."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import Noisy, points, small_mlp

TINY = {"shape": (2,), "pairs": 8, "steps": 2, "solver_steps": 1}


class Shell(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, t):
        return self.net(x, t)


def filled(net, student):
    net.load_state_dict(safetensors.torch.load(safetensors.torch.save(student.state_dict())))
    return net


@pytest.mark.parametrize("build", [small_mlp, Noisy])
@pytest.mark.parametrize(
    "passed_on",
    [copy.deepcopy, partial, Shell, lambda net: net.forward, lambda net: ft.wrap(Shell(net))],
)
def test_a_students_plan_goes_where_the_student_goes(build, passed_on):
    student = ft.distill(build(), sample_steps=2, **TINY)
    assert fs.make_plan(passed_on(student)).times == (0, 0.5, 1)


def test_an_mlps_weights_bring_their_plan_or_its_absence():
    student, noise = ft.distill(small_mlp(), **TINY), points(5)
    flow = ft.wrap(net := small_mlp())
    filled(net, student)
    assert torch.equal(fs.solve(flow, noise).x, noise + student(noise, 0.0))
    filled(net, small_mlp())
    assert fs.solve(flow, noise, solver="euler", steps=3).calls == 3


def test_a_users_class_keeps_its_own_keys_and_attributes():
    student = ft.distill(Noisy(), **TINY)
    assert student.state_dict().keys() == Noisy().state_dict().keys()
    assert vars(student).keys() == vars(Noisy()).keys()
