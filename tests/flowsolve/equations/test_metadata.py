"""A network whose metadata says otherwise is never solved as a rectified flow."""

import json

import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.equations.metadata import BUFFER, metadata_of
from tests.support.gaussian import exact, flow


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.forward = flow(fs.VP(), "noise").model
        self.flowsolve_metadata = {"schedule": "vp", "prediction": "noise"}


def test_a_flow_reads_the_metadata_unless_it_is_told():
    end = fs.solve(fs.FlowODE(Diffusion()), torch.ones(1), steps=50).x
    assert end.item() == pytest.approx(exact(fs.VP()), rel=1e-2)
    told = fs.FlowODE(Diffusion(), "rf", "data")
    assert (told.schedule.name, told.prediction) == ("rf", "data")


@pytest.mark.parametrize("options", [{"steps": 5}, {"rtol": 1e-3}])
def test_the_bare_network_raises(options):
    with pytest.raises(ValueError, match=r"'noise' on the schedule 'vp linear'.*ft\.wrap\(net\)"):
        fs.solve(Diffusion(), torch.ones(1), **options)


@pytest.mark.parametrize("make", [fs.FlowODE, ft.wrap])
def test_an_ode_that_was_made_before_training_raises(make):
    net = Diffusion()
    metadata = net.flowsolve_metadata
    del net.flowsolve_metadata
    early, told = make(net), make(net, schedule="vp", prediction="noise")
    net.flowsolve_metadata = metadata
    with pytest.raises(ValueError, match="another schedule after this ODE was made"):
        fs.solve(early, torch.ones(1), steps=5)
    assert fs.solve(told, torch.ones(1), steps=20).x == pytest.approx(exact(fs.VP()), rel=1e-2)


def test_the_buffer_of_a_module_that_was_saved_whole_is_read():
    net = nn.Linear(1, 1)
    text = json.dumps({"sample_steps": 4}).encode()
    net.register_buffer(BUFFER, torch.tensor(list(text), dtype=torch.uint8))
    assert metadata_of(net) == {"sample_steps": 4}
