"""Pretrained networks are trained in their own conventions, and fit their pipelines afterwards."""

import copy
import shutil

import diffusers
import diffusers.training_utils
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.files import write_atomically
from flowsolve_torch.training import checkpoints, resume
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)
from tests.support import tiny_pipelines

STD = 0.5
TINY = {"pairs": 8, "steps": 4, "batch_size": 4, "solver_steps": 2}


class Gain(nn.Module):
    """Multiplies x by a function of a timestep from 0 to 1000, as a Gaussian's exact model does."""

    def __init__(self):
        super().__init__()
        self.knots = nn.Parameter(torch.zeros(21))

    def forward(self, x, timestep):
        weights = (1 - (timestep[:, None] / 50 - torch.arange(21)).abs()).clamp(min=0)
        return x * (weights @ self.knots)[:, None]


def noise_gain(alpha, sigma):
    return sigma / (alpha**2 * STD**2 + sigma**2)


def test_train_teaches_the_timestep_and_the_sign_of_a_reversed_clock():
    net = Gain()
    ode = ft.wrap(net, clock="reversed")
    ft.train(ode, STD * points(4000), steps=200, learning_rate=0.1, weight_decay=0)

    # At timestep 1000 the state is the noise, so noise - data is x on average. At 0 it is -x.
    assert net.knots[[20, 0]].tolist() == pytest.approx([1, -1], abs=0.15)
    for flow in (ode, ft.wrap(net)):
        assert fs.solve(flow, torch.ones(1, 2), steps=20).x[0, 0] == pytest.approx(STD, abs=0.04)


def test_a_noise_model_becomes_a_student_of_diffusers_own_ddim():
    ddim = diffusers.DDIMScheduler(beta_end=0.008, clip_sample=False, timestep_spacing="trailing")
    net = Gain()
    alphas = ddim.alphas_cumprod[(50 * torch.arange(21)).clamp(max=999)]
    net.knots.data = noise_gain(alphas.sqrt(), (1 - alphas).sqrt())
    teacher = ft.from_diffusers(net, ddim)
    x = torch.ones(1, 2)

    def two_ddim_steps(network):
        ddim.set_timesteps(2)
        state = x
        for timestep in ddim.timesteps:
            state = ddim.step(network(state, timestep[None]), timestep, state).prev_sample
        return state.detach()

    options = {"shape": (2,), "pairs": 256, "steps": 150, "learning_rate": 0.01, "weight_decay": 0}
    student = ft.distill(teacher, sample_steps=2, **options)
    converged = fs.solve(teacher, x, steps=20).x
    assert (two_ddim_steps(net) - converged).abs().max() > 0.15
    torch.testing.assert_close(two_ddim_steps(student), converged, rtol=0, atol=0.01)
    for flow in (ft.wrap(student), ft.from_diffusers(student, ddim)):
        torch.testing.assert_close(fs.solve(flow, x).x, two_ddim_steps(student), rtol=0, atol=1e-3)


def with_lora(tiny):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "proj_out"])
    tiny.pipe.transformer.add_adapter(config)
    return tiny


def flux_kwargs(tiny):
    ids = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    return {
        "encoder_hidden_states": tiny.inputs["prompt_embeds"],
        "pooled_projections": tiny.inputs["pooled_prompt_embeds"],
        "img_ids": ids,
        "txt_ids": torch.zeros(3, 3),
    }


def test_a_lora_on_flux_is_distilled_and_loaded_into_its_pipeline(tmp_path):
    tiny = with_lora(tiny_pipelines.flux())
    net = tiny.pipe.transformer
    before = copy.deepcopy(net)
    kwargs = flux_kwargs(tiny)
    teacher = ft.from_diffusers(net, tiny.original, mu=0.459375)  # the pipeline's, for 16 tokens

    options = {"pairs": 64, "steps": 60, "batch_size": 16, "solver_steps": 8, "learning_rate": 0.02}
    run = tmp_path / "run"
    student = ft.distill(teacher, sample_steps=2, shape=(16, 16), kwargs=kwargs, out=run, **options)
    assert same_weights(net, before)
    for name, weight in student.named_parameters():
        is_shared = weight is net.get_parameter(name)
        assert is_shared == ("lora" not in name)
    stored = load_file(run / "model.safetensors")
    assert {name for name in stored if "lora" not in name} == {"flowsolve_frozen"}

    noise = points(16, 16)[None]
    converged = fs.solve(teacher, noise, steps=20, kwargs=kwargs).x
    sample = fs.solve(ft.wrap(student), noise, kwargs=kwargs).x
    assert (sample - converged).norm() < 0.8 * (tiny(steps=2, latents=noise) - converged).norm()

    ft.load(run, net)
    torch.testing.assert_close(tiny(steps=2, latents=noise), sample, rtol=0, atol=1e-4)

    student.save_lora_adapter(tmp_path / "lora")
    fresh = tiny_pipelines.flux()
    fresh.pipe.transformer.load_lora_adapter(tmp_path / "lora", prefix=None, use_safetensors=True)
    torch.testing.assert_close(fresh(steps=2, latents=noise), sample, rtol=0, atol=1e-4)


def sd3_request(dtype=torch.float32):
    """Return a guided SD3 with a LoRA in float32, and the options for its pairs."""
    tiny = tiny_pipelines.sd3()
    tiny.pipe.transformer.to(dtype)
    with_lora(tiny)
    diffusers.training_utils.cast_training_params(tiny.pipe.transformer)

    names = {"encoder_hidden_states": "prompt_embeds", "pooled_projections": "pooled_prompt_embeds"}
    uncond = {name: tiny.inputs[f"negative_{key}"] for name, key in names.items()}
    conditions = {name: tiny.inputs[key] for name, key in names.items()}
    ode = ft.from_diffusers(tiny.pipe.transformer, tiny.original, guidance=3, uncond=uncond)
    return ode, {"shape": (16, 4, 4), "conditions": conditions, **TINY}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_guided_rounds_with_a_lora_resume_bit_for_bit(dtype, tmp_path):
    def reflowed(**options):
        teacher, request = sd3_request(dtype)
        return ft.reflow(teacher, rounds=2, checkpoint_every=2, **request, **options)

    with pytest.raises(Interrupt):
        reflowed(out=tmp_path, callback=interrupt_at(7))
    checkpoint = load_file(tmp_path / "checkpoint.safetensors")
    assert not any("to_k" in name for name in checkpoint)
    assert same_weights(reflowed(out=tmp_path), reflowed())


def test_a_pair_ends_at_the_guided_sample_with_kwargs_as_long_as_the_batch():
    tiny = tiny_pipelines.flux()
    kwargs = flux_kwargs(tiny)
    guidance = {"guidance": 3, "uncond": {"encoder_hidden_states": 0}}
    teacher = ft.from_diffusers(tiny.pipe.transformer, tiny.original, **guidance)
    pairs = ft.make_pairs(teacher, shape=(16, 16), pairs=3, solver_steps=2, kwargs=kwargs)
    expected = fs.solve(teacher, pairs.noise[:1], steps=2, kwargs=kwargs).x
    torch.testing.assert_close(pairs.data[:1], expected, rtol=0, atol=1e-4)


def test_an_adapter_loads_only_onto_its_own_base_in_any_precision(tmp_path):
    ode, request = sd3_request()
    data = points(6, 256).reshape(6, 16, 4, 4)
    options = {"kwargs": request["conditions"], "steps": 2, "batch_size": 4, "out": tmp_path}
    ft.train(ode, data, validation=data, **options)
    assert ode.model.net.flowsolve_metadata["shape"] == [16, 4, 4]

    half = ft.load(tmp_path, sd3_request(torch.bfloat16)[0].model.net)
    assert torch.equal(
        half.proj_out.lora_B.default.weight, ode.model.net.proj_out.lora_B.default.weight
    )

    other = sd3_request()[0].model.net
    other.context_embedder.weight.data *= 1.1
    with pytest.raises(ValueError, match="load the same base model"):
        ft.load(tmp_path, other)

    options["kwargs"] = {name: 2 * value for name, value in request["conditions"].items()}
    with pytest.raises(ValueError, match="differs in its kwargs"):
        ft.train(sd3_request()[0], data, **options)


def test_a_few_frozen_weights_are_stored_as_they_may_be_random(tmp_path):
    class Featured(Gain):
        def __init__(self):
            super().__init__()
            self.features = nn.Parameter(torch.randn(3), requires_grad=False)

    ft.train(net := Featured(), points(9), steps=1, out=tmp_path)
    assert same_weights(ft.load(tmp_path, Featured()), net)


def test_an_edm_network_is_its_own_student():
    class Scaled(Gain):
        def forward(self, x, timestep):
            return super().forward(x, 500 + 0 * timestep)

    scheduler = diffusers.EDMEulerScheduler()
    teacher = ft.from_diffusers(Scaled(), scheduler)  # with no output, it is exact for STD
    options = {"shape": (2,), "pairs": 256, "steps": 150, "learning_rate": 0.1, "weight_decay": 0}
    student = ft.distill(teacher, **options)

    assert isinstance(student, Scaled)
    sample = fs.solve(ft.from_diffusers(student, scheduler), torch.ones(1, 2)).x
    assert sample[0, 0] == pytest.approx(STD, abs=0.03)
    with pytest.raises(ValueError, match="from_diffusers"):
        ft.wrap(student)


def test_a_student_asks_for_a_clock_that_was_a_function():
    student = ft.reflow(ft.wrap(Gain(), clock=lambda t: 1000 * t), shape=(2,), **TINY)
    with pytest.raises(ValueError, match="pass that clock="):
        ft.wrap(student)


def test_a_student_takes_the_grid_that_it_is_given():
    student = ft.distill(ft.MLP(2, 4, 1), sample_steps=4, grid=fs.Shifted(3), **TINY)
    times = fs.solve(ft.wrap(student), points(3)).times
    assert times == pytest.approx([0, 0.1, 0.25, 0.5, 1])


@pytest.mark.parametrize("name", ["lora", "flow map"])
def test_a_run_that_is_killed_after_any_write_ends_the_same(name, tmp_path, monkeypatch):
    def run(out):
        options = {"checkpoint_every": 2, "out": out}
        if name == "lora":
            teacher, request = sd3_request()
            return ft.distill(teacher, **request, **options)
        return ft.distill(small_mlp(), sample_steps="any", **TINY, **options)

    snapshots = []

    def write_and_copy(*arguments, **options):
        write_atomically(*arguments, **options)
        snapshots.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        for module in (checkpoints, resume):
            patch.setattr(module, "write_atomically", write_and_copy)
        whole = run(tmp_path / "live")

    assert len(snapshots) >= 7
    for snapshot in snapshots:
        resumed = run(snapshot)
        assert same_weights(resumed, whole)
        assert resumed.flowsolve_metadata == whole.flowsolve_metadata
