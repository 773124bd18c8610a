"""A wrapped network gets its inputs on the device where it runs, however it was offloaded."""

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import CPU, Network, normal
from tests.support.simulated_device import count_transfers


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


class Gain(nn.Linear):
    def forward(self, x, t, gain):
        return super().forward(x * gain[:, None])


def identity_with_gain():
    net = Gain(2, 2, bias=False)
    nn.init.eye_(net.weight)
    return net


@pytest.mark.parametrize(
    ("gain", "dtype"),
    [
        (2, torch.float32),
        (2.0, torch.bfloat16),
        (np.float64(2), torch.float32),
        (np.int64(2), torch.float32),
        ([2, 2, 2], torch.float32),
        ((2.0, 2, 2), torch.float16),
        (np.full(3, 2, np.float32), torch.float32),
        (torch.tensor(2.0), torch.float32),
    ],
)
def test_conditions_that_are_not_on_a_device_join_the_state(gain, dtype, device):
    ode = ft.wrap(identity_with_gain().to(device, dtype), guidance=3, uncond={"gain": 1})
    velocity = ode.velocity(torch.ones(3, 2, device=device), 0.5, gain=gain)
    assert velocity.tolist() == [[4, 4]] * 3


def test_a_condition_that_the_user_left_on_the_cpu_stays_there(device):
    class Lengths(nn.Linear):
        def forward(self, x, t, lengths):
            assert lengths.is_cpu
            return 0 * x + lengths.to(x)[:, None]

    ode = ft.wrap(Lengths(1, 1).to(device), guidance=3, uncond={"lengths": torch.tensor([1])})
    velocity = ode.velocity(torch.ones(2, 1, device=device), 0.5, lengths=torch.tensor([2, 3]))
    assert velocity.tolist() == [[4], [7]]


@pytest.mark.parametrize("scale", [[1.0, 2.0, 3.0], torch.tensor([1.0, 2.0, 3.0])])
def test_scales_and_null_conditions_go_to_the_device_once(scale, device):
    ode = ft.wrap(identity_with_gain().to(device), guidance=scale, uncond={"gain": torch.ones(1)})
    x, gain = torch.ones(3, 2, device=device), torch.full((3,), 2.0, device=device)

    def uploads(steps):
        with count_transfers() as counted:
            fs.solve(ode, x, steps=steps, kwargs={"gain": gain})
        return counted.uploads

    assert uploads(3) == uploads(7)
