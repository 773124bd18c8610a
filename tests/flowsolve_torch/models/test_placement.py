"""A wrapped network computes in its own dtype, exactly as when it is called by hand."""

import diffusers
import pytest
import torch
from accelerate.big_modeling import attach_layerwise_casting_hooks
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft


class LargeProduct(nn.Linear):
    """Widens to float32 for a product that overflows float16, as linear attention does."""

    def forward(self, x, t):
        hidden = 1000 * super().forward(x).float()
        return (hidden @ hidden.T / 1e6).to(x.dtype)


def test_a_half_network_keeps_its_own_float32_parts():
    net, x = LargeProduct(2, 2).half(), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    nn.init.eye_(net.weight)
    nn.init.zeros_(net.bias)
    assert ft.wrap(net).velocity(x, 0.5).tolist() == [[5, 11], [11, 25]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sana_in_half_precision_gives_what_its_pipeline_gets(dtype):
    torch.manual_seed(0)
    net = diffusers.SanaTransformer2DModel(
        in_channels=2,
        out_channels=2,
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=4,
        sample_size=8,
    ).to(dtype)
    x, text = torch.randn(1, 2, 8, 8), torch.randn(1, 3, 4).to(dtype)
    expected = net(x.to(dtype), text, timestep=torch.tensor([750.0])).sample

    ours = ft.from_diffusers(net, {"shift": 1.0}).velocity(x, 0.25, encoder_hidden_states=text)
    assert torch.equal(ours, -expected.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "build", [lambda: ft.MLP(16, 8, 2, classes=3), lambda: ft.UNet(1, 8, classes=3)]
)
def test_the_built_in_networks_need_no_autocast(build, dtype):
    torch.manual_seed(0)
    net, x = build(), torch.randn(2, 1, 4, 4)
    nn.init.normal_(net.head.weight, std=0.1)
    ode = ft.wrap(net, guidance=2, uncond={"label": 3})
    full = fs.solve(ode, x, steps=4, kwargs={"label": 1}).x
    net.to(dtype)
    half = fs.solve(ode, x, steps=4, kwargs={"label": 1}).x
    torch.testing.assert_close(half, full, atol=0.05, rtol=0)


class Widening(nn.Module):
    """Stores a matrix in float8, and computes in the dtype of its input."""

    def __init__(self, storage, bias_dtype=None):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4).to(storage), requires_grad=False)
        self.bias = None if bias_dtype is None else nn.Parameter(torch.zeros(4, dtype=bias_dtype))

    def forward(self, x, t):
        return nn.functional.linear(x, self.weight.to(x.dtype), self.bias)


X = torch.tensor([[0.11, 0.23, 0.37, 0.59]])


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("bias_dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("states_its_dtype", [False, True])
def test_the_state_is_not_rounded_to_float8(storage, bias_dtype, states_its_dtype):
    net = Widening(storage, bias_dtype)
    if states_its_dtype:  # as transformers' models do, from their first weight
        net.config, net.dtype = {"width": 4}, storage
    ode, compute = ft.wrap(net), bias_dtype or torch.float32
    assert torch.equal(ode.velocity(X, 0.5), X.to(compute).float())
    assert ode.model.compute_dtype == compute


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.linear.weight)

    def forward(self, x, t):
        return self.linear(x)


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
def test_layerwise_casting_decides_the_dtype(compute):
    net = Layer()
    ode = ft.wrap(net)
    attach_layerwise_casting_hooks(net, torch.float8_e4m3fn, compute)
    assert net.linear.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(ode.velocity(X, 0.5), X.to(compute).float())


class Packed(torch.Tensor):
    """A quantised weight as torchao's are: it reports a float dtype, and serves only `linear`."""

    @staticmethod
    def __new__(cls, integers, dtype):
        tensor = torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=dtype)
        tensor.integers = integers
        return tensor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].integers.to(args[1].dtype))
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].integers, args[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_not_plain_tensors(dtype):
    net = Layer()
    ode = ft.wrap(net)
    weight = Packed(2 * torch.eye(4, dtype=torch.int8), dtype)
    net.linear.weight = nn.Parameter(weight, requires_grad=False)
    for each in (ode, ft.wrap(net)):
        assert torch.equal(each.velocity(X, 0.5), 2 * X.to(dtype).float())
        end = fs.solve(each, X, rtol=1e-3).x
        torch.testing.assert_close(end, X * torch.e**2, rtol=0.02, atol=0)
