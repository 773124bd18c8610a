"""What a network remembers of its training."""

import copy
import io
import json
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.equations.metadata import metadata_of
from tests.flowsolve_torch.training.toys import Noisy, points, same_weights, small_mlp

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


def vp_trained(net):
    ft.train(net, points(9), steps=1, schedule="vp", prediction="noise")
    return net


@pytest.mark.parametrize("train", [partial(ft.distill, **TINY), vp_trained])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_state_dict_loads_strictly_and_gives_load_the_metadata(train, compiled):
    net = train(Noisy())
    assert same_weights(filled(Noisy(), net), net)
    assert dict(net.named_buffers()).keys() == dict(Noisy().named_buffers()).keys()
    assert not net._forward_pre_hooks

    file = io.BytesIO()
    torch.save((torch.compile(net) if compiled else copy.deepcopy(net)).state_dict(), file)
    file.seek(0)
    copied = ft.load(torch.load(file, weights_only=True), Noisy())
    assert metadata_of(copied) == metadata_of(net) != {}
    assert same_weights(copied, net)
    assert metadata_of(ft.load(Noisy().state_dict(), copied)) == {}


def test_the_metadata_can_be_carried_by_hand_as_json():
    student = ft.distill(Noisy(), sample_steps=2, **TINY)
    copied = filled(Noisy(), student)
    copied.flowsolve_metadata = json.loads(json.dumps(student.flowsolve_metadata))
    assert fs.solve(ft.wrap(copied), points(3)).calls == 2


def test_a_plain_flow_leaves_only_its_shape_on_a_users_module():
    ft.train(net := Noisy(), points(9), steps=1)
    assert vars(net).keys() - vars(Noisy()).keys() == {"flowsolve_metadata"}
    assert net.flowsolve_metadata == {"shape": [2]}
    assert b"flowsolve_torch.training.checkpoints" not in pickle.dumps(net)


def test_a_users_class_keeps_its_own_keys_where_it_is_sampled_as_any_other():
    ft.train(net := Noisy(), points(9), source=points(9), steps=1)
    assert same_weights(filled(Noisy(), net), net)


def test_a_shells_state_dict_carries_the_metadata_of_its_mlp():
    copied = filled(Shell(small_mlp()), vp_trained(Shell(small_mlp())))
    assert ft.wrap(copied).prediction == ft.wrap(copied.net).prediction == "noise"


def test_a_call_that_fails_leaves_a_student_its_plan():
    student = ft.distill(small_mlp(), **TINY)
    with pytest.raises(ValueError, match="2 values each"):
        ft.train(student, points(9, 3))
    assert fs.solve(ft.wrap(student), points(3)).calls == 1


def test_a_compiled_network_is_taught_stored_and_loaded_as_the_plain_one(tmp_path):
    teacher = small_mlp(classes=2)
    plain = ft.distill(teacher, **TINY)
    with torch.compiler.set_stance("force_eager"):
        ft.distill(torch.compile(teacher, backend="eager"), out=tmp_path, **TINY)
    assert same_weights(ft.load(tmp_path), plain)


@pytest.mark.parametrize("build", [small_mlp, Noisy])
@pytest.mark.parametrize(
    "inputs",
    [
        {"data": points(900), "source": points(50)},
        {"data": ft.Pairs(0.6 * points(900), points(900))},
    ],
)
def test_a_source_is_not_forgotten(build, inputs, tmp_path):
    ft.train(build(), steps=1, out=tmp_path, **inputs)
    net = ft.load(tmp_path, build())
    for teacher in (net, ft.wrap(net), ft.reflow(net, source=points(50), **TINY)):
        with pytest.raises(ValueError, match="same as source="):
            ft.distill(teacher, **TINY)


@pytest.mark.parametrize(
    "inputs",
    [
        {"data": points(9), "source": torch.distributions.Normal(torch.zeros(2), 1)},
        {"data": ft.Pairs(points(900), points(900))},
    ],
)
def test_gaussian_noise_need_not_be_named_again(inputs):
    ft.train(net := small_mlp(), steps=1, **inputs)
    assert len(ft.make_pairs(net, shape=(2,), pairs=3)) == 3


def test_a_student_that_is_trained_inside_a_shell_is_one_no_longer():
    ft.train(shell := Shell(ft.distill(small_mlp(), **TINY)), points(9), steps=1)
    assert fs.solve(ft.wrap(shell), points(3), solver="euler", steps=3).calls == 3


def test_a_students_solve_compiles_to_one_graph():
    flow, noise = ft.wrap(ft.distill(small_mlp(), **TINY)), points(3)
    plan = fs.make_plan(flow)
    sample = torch.compile(
        lambda x: fs.solve(flow, x, solver=plan).x, fullgraph=True, backend="eager"
    )
    assert torch.equal(sample(noise), fs.solve(flow, noise).x)
