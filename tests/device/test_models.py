"""A wrapped network runs where it is, or where Accelerate runs it, and gives the CPU's result."""

import accelerate
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import CPU, NULL_LABEL, Network, assert_matches_cpu, normal
from tests.support.simulated_device import count_transfers

LABELS = [0, 1, 2, 0]
GUIDANCE = {
    "number": {"guidance": 3.0},
    "list": {"guidance": [1.0, 2.0, 3.0, 4.0]},
    "CPU tensor": {"guidance": torch.tensor([1.0, 2.0, 3.0, 4.0])},
    "function": {"guidance": lambda t: 1 + 4 * t},
    "interval": {"guidance": 3.0, "interval": (0.2, 0.8)},
    "rescaled": {"guidance": 3.0, "rescale": 0.7},
    "null label on the CPU": {"guidance": 3.0, "uncond": {"label": torch.tensor([NULL_LABEL])}},
}


def sample(net, x, label, steps=5, **options):
    ode = ft.wrap(net, **{"uncond": {"label": NULL_LABEL}, "guidance": 3.0, **options})
    return fs.solve(ode, x, steps=steps, kwargs={"label": label}).x


@pytest.mark.parametrize("kind", GUIDANCE)
def test_guidance(kind, device):
    def run(where):
        label = torch.tensor(LABELS, device=where)
        return sample(Network().to(where), normal(4, 2, device=where), label, **GUIDANCE[kind])

    assert_matches_cpu(run, device)


def test_guidance_with_a_label_that_is_a_python_number(device):
    assert_matches_cpu(
        lambda where: sample(Network().to(where), normal(4, 2, device=where), label=1), device
    )


@pytest.mark.parametrize("kind", ["number", "list", "function", "interval", "rescaled"])
def test_guidance_transfers_nothing_inside_the_loop(kind, device):
    net = Network().to(device)
    x = normal(4, 2, device=device)
    label = torch.tensor(LABELS, device=device)

    def transfers(steps):
        with count_transfers() as counted:
            sample(net, x, label, steps, **GUIDANCE[kind])
        return counted

    assert transfers(steps=5) == transfers(steps=11)


def test_a_state_on_the_cpu_comes_back_to_the_cpu(device, layer_devices):
    label = torch.tensor(LABELS)
    end = sample(Network().to(device), normal(4, 2), label.to(device))
    assert layer_devices == {device}
    torch.testing.assert_close(end, sample(Network(), normal(4, 2), label))


def test_a_network_that_moves_after_it_was_wrapped(device):
    net = Network()
    ode = ft.wrap(net)

    def run(where):
        net.to(where)
        return fs.solve(ode, normal(4, 2, device=where), steps=5).x

    assert_matches_cpu(run, device)


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.cpu_offload_with_hook])
def test_an_offloaded_network(offload, device):
    def run(where):
        net = Network()
        if where != CPU:
            offload(net, where)
        return sample(net, normal(4, 2, device=where), torch.tensor(LABELS, device=where))

    assert_matches_cpu(run, device)


def test_autocast_is_on_only_where_the_caller_turned_it_on(device):
    net = Network().to(device, torch.float16)
    seen = set()
    net.register_forward_hook(lambda *_: seen.add(torch.is_autocast_enabled(device.type)))
    x = normal(4, 2, device=device)

    fs.solve(ft.wrap(net), x, steps=3)
    assert seen == {False}

    seen.clear()
    with torch.autocast(device.type, torch.float16):
        fs.solve(ft.wrap(net), x, steps=3)
    assert seen == {True}


@pytest.mark.parametrize(
    "build", [lambda: ft.MLP(16, 8, 2, classes=3), lambda: ft.UNet(1, 8, classes=3)]
)
@pytest.mark.parametrize("label", [1, torch.tensor(LABELS)], ids=["number", "CPU tensor"])
def test_the_built_in_networks(build, label, device):
    net = build()
    for weight in net.parameters():  # their last layers start at zero
        torch.nn.init.normal_(weight, std=0.2)

    assert_matches_cpu(
        lambda where: sample(net.to(where), normal(4, 1, 4, 4, device=where), label, steps=2),
        device,
    )


@pytest.mark.parametrize(
    "make_options",
    [
        pytest.param(lambda where: {"divergence": "exact"}, id="exact"),
        pytest.param(lambda where: {"divergence": "hutchinson", "rng": 0}, id="seed"),
        pytest.param(
            lambda where: {
                "divergence": "hutchinson",
                "rng": torch.Generator(where).manual_seed(0),
            },
            id="generator",
        ),
    ],
)
def test_the_likelihood(make_options, device):
    def run(where):
        data = 0.5 * normal(4, 2, device=where)
        kwargs = {"label": torch.tensor(LABELS, device=where)}
        return ft.log_likelihood(Network().to(where), data, kwargs=kwargs, **make_options(where))

    assert_matches_cpu(run, device, rtol=1e-3, atol=1e-3)
