"""A wrapped network gets its inputs on the device where it runs, however it was offloaded."""

import accelerate
import diffusers
import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import CPU, Network, normal


class Shell(nn.Module):
    """A user's wrapper, which has no weights and computes with both its input and the output."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, t):
        return self.net(x, t) - x


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.cpu_offload_with_hook])
@pytest.mark.parametrize("shell", [lambda net: net, Shell], ids=["bare", "inside a module"])
@pytest.mark.parametrize("state_on_cpu", [False, True])
def test_an_offloaded_network_runs_on_its_execution_device(offload, shell, state_on_cpu, device):
    net = Network()
    ode = ft.wrap(shell(net))
    expected = fs.solve(ode, normal(4, 2), steps=4).x

    offload(net, device)
    x = normal(4, 2, device=CPU if state_on_cpu else device)
    assert ode.model.device == device
    end = fs.solve(ode, x, steps=4).x
    assert end.device == x.device
    torch.testing.assert_close(end.cpu(), expected)


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_the_network_of_an_offloaded_pipeline(offload, device):
    unet = diffusers.UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=[4],
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
    )
    pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(prediction_type="sample"))
    x = normal(2, 1, 4, 4)
    expected = fs.solve(ft.from_diffusers(unet, pipe.scheduler), x, steps=3).x

    getattr(pipe, offload)(device=device)
    end = fs.solve(ft.from_diffusers(unet, pipe.scheduler), x.to(device), steps=3).x
    torch.testing.assert_close(end.cpu(), expected)
