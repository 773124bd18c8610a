"""A wrapped network computes in its own dtype, exactly as when it is called by hand."""

import diffusers
import pytest
import torch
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
