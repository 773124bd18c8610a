"""The simulated device allows what CUDA allows, and raises where CUDA raises."""

import copy

import accelerate
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.simulated_device import count_transfers


def test_tensors_are_plain_and_keep_their_device(device):
    made = [
        torch.tensor([0.0, 1.0, 2.0], device=device),
        torch.arange(3.0, device=device),
        torch.ones(1, device=device).new_tensor([0, 1, 2]),
        torch.linspace(0, 2, 3, device=device),
        torch.as_tensor(np.arange(3.0), device=device),
        torch.arange(3.0).to("sim").to(device, non_blocking=True),
        torch.ones(3, device=device).cumsum(0) - 1,
        torch.eye(3, device=device) @ torch.arange(3.0, device=device),
        (1j * torch.arange(3.0, device=device)).conj().imag.neg(),
    ]
    for x in made:
        assert type(x) is torch.Tensor
        assert x.device == device
        assert x.tolist() == [0, 1, 2]
    assert torch.ones(1, device="sim").device == torch.device("sim:0")


def test_views_share_memory(device):
    x = torch.zeros(2, 3, device=device)
    x.T[1:].add_(1)
    x[0, 0] = 5
    assert x.tolist() == [[5, 1, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(1),
        lambda x: x + x.to("sim:0"),
        lambda x: x * x.sum().to("sim:0"),
        lambda x: torch.ones(3) * x.sum(),
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.where(torch.ones(3, dtype=torch.bool), x, x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: nn.Linear(3, 1)(x),
        lambda x: nn.Embedding(3, 1).to(x.device)(torch.tensor([0])),
    ],
)
def test_mixing_devices_raises(mix, device):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(3, device=device))


def test_cpu_scalars_and_indices_are_allowed(device):
    x = torch.arange(3.0, device=device)
    assert (torch.tensor(2.0) * x).tolist() == [0, 2, 4]
    assert (x % 2).tolist() == [0, 1, 0]
    assert torch.where(x > 0, x, 7.0).tolist() == [7, 1, 2]
    assert x[torch.tensor([2, 0])].tolist() == x[[2, 0]].tolist() == [2, 0]

    x[torch.tensor([True, False, False])] = 9
    assert x.tolist() == [9, 1, 2]


def test_numpy_cannot_read_it(device):
    with pytest.raises(TypeError, match="cpu"):
        np.asarray(torch.ones(3, device=device))


def test_a_generator_draws_only_on_its_own_device(device):
    generator = torch.Generator(device).manual_seed(3)
    on_cpu = torch.Generator().manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert generator.device == device

    drawn = torch.randn(4, generator=generator, device=device)
    assert torch.equal(drawn.cpu(), torch.randn(4, generator=on_cpu))

    with pytest.raises(RuntimeError, match="Expected a 'sim' device type"):
        torch.randn(4, generator=on_cpu, device=device)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type"):
        torch.randint(2, (4,), generator=generator)


def test_each_device_has_its_own_default_generator(device):
    draws = [torch.rand(4, device=where).tolist() for where in ("cpu", "sim:0", device)]
    assert draws[0] == draws[1] == draws[2]

    with torch.random.fork_rng([device], device_type="sim"):
        forked = torch.rand(4, device=device).tolist()
    assert torch.rand(4, device=device).tolist() == forked != draws[2]


def test_transfers_are_counted(device):
    with count_transfers() as transfers:
        x = torch.ones(3).to(device)
        x = (2 * x).sin()[1:]
    assert (transfers.uploads, transfers.reads) == (1, 0)

    with count_transfers() as transfers:
        x.sum().item()
        x.tolist()
        x.to("cpu", non_blocking=True)
        bool(x[0])
        x[x > 0]
    assert (transfers.uploads, transfers.reads) == (0, 5)


def small_network():
    layers = [nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.LayerNorm(16), nn.Linear(16, 1))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_matches_the_cpu(options, device):
    def train(where):
        torch.manual_seed(0)
        net = small_network().to(where)
        optimizer = torch.optim.AdamW(net.parameters(), **options)
        torch.manual_seed(1)
        for _ in range(2):
            optimizer.zero_grad()
            net(torch.randn(5, 1, 4, 4, device=where)).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        return copy.deepcopy(net).cpu().state_dict()

    torch.testing.assert_close(train(device), train("cpu"))


def test_moving_a_module_keeps_its_parameters(device):
    net = nn.Linear(2, 2)
    weight = net.weight
    assert net.to(device).weight is weight
    assert weight.device == device


def test_gradients_cross_devices(device):
    x = torch.ones(2, requires_grad=True)
    y = x.to(device)
    (y * y).to("sim:0").sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_an_error_in_a_backward_pass_is_raised(device):
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.sum()

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.ones(2)

    x = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        Faulty.apply(2 * x).backward()


def test_autocast_and_loss_scaling(device):
    net = nn.Linear(2, 2).to(device)
    x = torch.ones(1, 2, device=device)
    with torch.autocast("cpu", torch.bfloat16):
        assert net(x).dtype is torch.float32
    with torch.autocast("sim", torch.float16):
        output = net(x)
    assert output.dtype is torch.float16

    scaler = torch.amp.GradScaler("sim", init_scale=8.0)
    scaler.scale(output.float().sum()).backward()
    scaler.step(torch.optim.SGD(net.parameters()))
    scaler.update()
    assert net.bias.grad.tolist() == [1, 1]


def test_it_can_be_the_default_device(device):
    with torch.device(device):
        assert nn.Linear(2, 2)(torch.randn(2)).device == device


def test_safetensors_saves_from_it(device, tmp_path):
    save_file({"x": torch.arange(3, device=device)}, tmp_path / "x.safetensors")
    assert load_file(tmp_path / "x.safetensors")["x"].tolist() == [0, 1, 2]


def test_accelerate_finds_it_and_offloads_from_it(device):
    assert accelerate.PartialState().device.type == "sim"

    net = nn.Linear(2, 2)
    expected = net(torch.ones(2))
    for offloaded in (
        accelerate.cpu_offload(copy.deepcopy(net), device),
        accelerate.cpu_offload_with_hook(copy.deepcopy(net), device)[0],
    ):
        output = offloaded(torch.ones(2, device=device))
        assert output.device == device
        assert torch.equal(output.cpu(), expected)
