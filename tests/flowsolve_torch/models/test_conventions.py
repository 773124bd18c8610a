"""`from_diffusers` against what each network's own pipeline does."""

import diffusers
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.models.conventions import CONVENTIONS
from tests.support import tiny_pipelines

FLOW = {"shift": 1.0}


def first_call(tiny, **arguments):
    """The network's inputs in a run of one Euler step, and that run's result."""
    seen = []
    hook = tiny.pipe.transformer.register_forward_pre_hook(
        lambda net, args, kwargs: seen.append(dict(kwargs)), with_kwargs=True
    )
    result = tiny(ft.Scheduler.from_config(tiny.config, solver="euler"), 1, **arguments)
    hook.remove()
    (kwargs,) = seen
    del kwargs["timestep"], kwargs["return_dict"]
    return kwargs.pop("hidden_states"), kwargs, result


@pytest.mark.parametrize(
    "prepare", [lambda net: net, lambda net: torch.compile(net, backend="eager")]
)
def test_flux_scales_its_own_time(prepare):
    tiny = tiny_pipelines.flux()
    x, kwargs, expected = first_call(tiny)
    ode = ft.from_diffusers(prepare(tiny.pipe.transformer), tiny.config)
    with torch.compiler.set_stance("force_eager"):
        end = fs.solve(ode, x, solver="euler", steps=1, kwargs=kwargs).x
    torch.testing.assert_close(end, expected)


def test_wan_in_bf16_keeps_some_weights_in_float32(tmp_path):
    tiny = tiny_pipelines.wan()
    x, kwargs, expected = first_call(tiny, guidance_scale=1)
    tiny.pipe.transformer.save_pretrained(tmp_path)
    net = diffusers.WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert next(net.parameters()).dtype == torch.float32
    kwargs["encoder_hidden_states"] = kwargs["encoder_hidden_states"].bfloat16()  # as its pipeline
    end = fs.solve(ft.from_diffusers(net, tiny.config), x, solver="euler", steps=1, kwargs=kwargs).x
    torch.testing.assert_close(end, expected, atol=0.05, rtol=0)


def echo(name, **config):
    """A network of this class that returns its time."""

    class Echo(getattr(diffusers, name)):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.register_to_config(**config)

        def forward(self, x, t):
            return t

    return Echo()


@pytest.mark.parametrize(
    ("name", "config", "velocity"),
    [
        ("SD3Transformer2DModel", {}, -750),
        ("QwenImageTransformer2DModel", {}, -0.75),
        ("Lumina2Transformer2DModel", {}, 0.25),
        ("HiDreamImageTransformer2DModel", {}, 750),
        ("SanaTransformer2DModel", {"timestep_scale": 0.001}, -0.75),
        ("GlmImageTransformer2DModel", {}, -749),
    ],
)
def test_time_and_sign_are_the_pipelines(name, config, velocity):
    ode = ft.from_diffusers(echo(name, **config), FLOW)
    assert ode.velocity(torch.zeros(1), 0.25) == pytest.approx(velocity)


def test_an_unknown_network_needs_its_clock():
    net = echo("CosmosTransformer3DModel")
    with pytest.raises(ValueError, match=r"CosmosTransformer3DModel.*clock="):
        ft.from_diffusers(net, FLOW)
    assert ft.from_diffusers(net, FLOW, clock=(1, 0)).velocity(torch.zeros(1), 0.25) == -0.75


def test_every_listed_class_exists():
    assert set(CONVENTIONS) <= set(dir(diffusers))
