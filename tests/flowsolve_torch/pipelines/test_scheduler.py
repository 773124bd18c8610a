"""Stepping the scheduler by hand, against closed forms and original schedulers."""

import copy
import math
import pickle
import weakref

import diffusers
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flowsolve as fs
from flowsolve_torch import Scheduler
from tests.support import gaussian
from tests.support.tiny_pipelines import SD_BETAS, WAN_FLOW

FLOW = {"shift": 3.0}
COSMOS = {"shift": 1, "prediction_type": "flow_prediction", "solver_order": 2}
SOLVERS = ["default", "euler", "heun", "rk4", "ddim", "unipc"]
BH2 = fs.UniPC(order=2, variant="bh2")


def planned(steps, config=FLOW, **options):
    scheduler = Scheduler.from_config(config, **options)
    scheduler.set_timesteps(steps)
    return scheduler


def network(scheduler):
    """The Gaussian flow, as a diffusers model with this scheduler's config would compute it."""
    ode = scheduler.ode
    model = gaussian.flow(ode.schedule, ode.prediction).model
    sign = -1 if ode.prediction == "velocity" else 1
    offset = 0 if ode.schedule.name == "rf" else 1
    return lambda x, timestep: sign * model(x, 1 - (float(timestep) + offset) / 1000)


def run(scheduler, x=None, net=None, timesteps=None):
    x, net = torch.ones(2) if x is None else x, net or network(scheduler)
    for t in scheduler.timesteps if timesteps is None else timesteps:
        x = scheduler.step(net(x, t), t, x).prev_sample
    return x


def nonlinear(x, timestep):
    return torch.sin(2 * x + timestep / 300) - x


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "config",
    [
        FLOW,
        {**WAN_FLOW, "prediction_type": "sample"},
        {**WAN_FLOW, "prediction_type": "epsilon"},
        SD_BETAS,
        {**SD_BETAS, "prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    ],
)
def test_it_reaches_the_closed_form(config, solver):
    # A model that predicts noise needs a first call after t = 0, so its own timesteps.
    grid = fs.Shifted(3) if config.get("prediction_type") == "epsilon" else None
    scheduler = planned(150, config, solver=solver, grid=grid)
    assert len(scheduler.timesteps) == 150 * scheduler.order == len(scheduler.sigmas) - 1
    assert scheduler.sigmas.isfinite().all()
    assert run(scheduler) == pytest.approx(gaussian.exact(scheduler.ode.schedule), rel=0.03)


@pytest.mark.parametrize("solver", [*SOLVERS, fs.UniPC(4, start="full")])
def test_it_is_solve(solver):
    x = torch.linspace(-1, 1, 5)
    ode = fs.FlowODE(lambda x, t: -nonlinear(x, 1000 * (1 - t)), shift=3)
    solved = fs.solve(ode, x, solver=solver, steps=7, grid="karras").x
    torch.testing.assert_close(run(planned(7, solver=solver, grid="karras"), x, nonlinear), solved)


@pytest.mark.parametrize(
    ("steps", "config", "grid"),
    [(100, {"shift": 12.0}, None), (20, {"beta_schedule": "squaredcos_cap_v2"}, "karras")],
)
def test_crowded_timesteps_take_one_call_each(steps, config, grid):
    scheduler = planned(steps, config, grid=grid)
    result = run(scheduler, timesteps=scheduler.timesteps.tolist())
    assert scheduler.step_index == steps
    assert result == pytest.approx(gaussian.exact(scheduler.ode.schedule), rel=0.2)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    "extra",
    [{}, {"shift_terminal": 0.1}, {"use_karras_sigmas": True, "sigma_min": 0.01, "sigma_max": 200}],
)
def test_bh2_is_diffusers_flow_unipc(order, extra):
    original = diffusers.UniPCMultistepScheduler(solver_order=order, **WAN_FLOW, **extra)
    original.set_timesteps(9)
    scheduler = planned(9, original.config, solver=fs.UniPC(order, "bh2"))
    x = torch.linspace(-1, 1, 6).reshape(2, 3)
    torch.testing.assert_close(run(scheduler, x, nonlinear), run(original, x, nonlinear))


def test_it_is_finite_where_diffusers_unipc_is_not():
    original = diffusers.UniPCMultistepScheduler(**WAN_FLOW, solver_type="bh1")
    original.set_timesteps(30)
    scheduler = planned(30, original.config, solver=fs.UniPC(2, "bh1"))
    assert run(original, torch.ones(1, 1), network(scheduler)).isnan()
    assert run(scheduler) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("order", "steps", "shift", "end"),
    [(1, 8, 1, 0.4414617), (2, 10, 5, 0.3273821), (2, 35, 5, 0.4893234), (3, 12, 3, 0.4400780)],
)
def test_cosmos_calls_it_in_its_own_way(order, steps, shift, end):
    scheduler = Scheduler.from_config(COSMOS, solver=fs.UniPC(order, "bh2"))
    scheduler.set_timesteps(steps, device="cpu", shift=shift, use_kerras_sigma=False)
    latents, net = torch.ones(1, 2, 3), network(scheduler)
    for t in scheduler.timesteps:
        output = net(latents, t).unsqueeze(0)
        result = scheduler.step(output, t, latents, return_dict=False, generator=torch.Generator())
        latents = result[0].squeeze(0)
    torch.testing.assert_close(latents, torch.full((1, 2, 3), end), atol=2e-6, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("how", ["set_begin_index", "view", "number"])
def test_a_late_start_is_a_new_plan(solver, how):
    scheduler = planned(8, solver=solver)
    nodes, first = scheduler.plan.times[3:], 3 * scheduler.order
    if how == "set_begin_index":
        scheduler.set_begin_index(first)
    timesteps = scheduler.timesteps[first:]
    result = run(scheduler, timesteps=timesteps.tolist() if how == "number" else timesteps)
    solved = fs.solve(fs.FlowODE(gaussian.velocity, shift=3), 1.0, solver=solver, times=nodes).x
    assert result == pytest.approx(solved, rel=1e-5)
    assert scheduler.plan.times == nodes


@pytest.mark.parametrize(
    ("solver", "first", "start"),
    [("heun", 21, 0.55), ("midpoint", 21, 0.525), ("rk4", 41, 0.525), ("heun", 39, 1.0)],
)
def test_a_start_inside_a_step(solver, first, start):
    scheduler = planned(20, {"shift": 1.0}, solver=solver)
    scheduler.set_begin_index(first)
    result = run(scheduler, timesteps=scheduler.timesteps[first:])
    assert result == pytest.approx(gaussian.exact(start=start), rel=3e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("solver", ["unipc", "heun"])
def test_edits_between_steps_are_kept(dtype, in_place, solver):
    scheduler, x = planned(300, solver=solver), torch.ones(2, dtype=dtype)
    for call, t in enumerate(scheduler.timesteps):
        if call == 100:
            x = x.add_(0.5) if in_place else x + 0.5
        x = scheduler.step(-torch.ones_like(x), t, x)[0]
    assert x.dtype == dtype
    assert x.tolist() == pytest.approx([2.5, 2.5], abs=2e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("config", [FLOW, SD_BETAS, {**SD_BETAS, "prediction_type": "sample"}])
def test_reused_buffers_harm_neither_the_run_nor_the_predicted_data(solver, config):
    scheduler = planned(5, config, solver=solver)
    expected, net, schedule = run(scheduler), network(scheduler), scheduler.ode.schedule
    x, output, results, truths = torch.ones(2), torch.empty(2), [], []
    for t in scheduler.timesteps:
        time = 1 - (float(t) + (config is not FLOW)) / 1000
        truths.append(gaussian.flow(schedule, "data").model(x, time))
        results.append(scheduler.step(output.copy_(net(x, t)), t, x))
        x.copy_(results[-1].prev_sample)
    assert torch.equal(x, expected)
    # A VP model is never told less than 0, so the last stage of a Runge-Kutta step is left out.
    for result, truth in zip(results[:-1], truths, strict=False):
        torch.testing.assert_close(result.pred_original_sample, truth, atol=1e-4, rtol=0)


def test_the_result_is_a_record_and_a_tuple():
    scheduler = planned(2, {"shift": 1.0}, solver="euler")
    result = scheduler.step(torch.ones(1), 1000, torch.zeros(1), return_dict=False)
    sample, data = result
    assert isinstance(result, tuple)
    assert (sample, data) == result[:] == (-0.5, -1)
    assert result["prev_sample"] is result[0] is result.prev_sample
    assert result["pred_original_sample"] is result[-1] is result.pred_original_sample


def test_a_learned_variance_is_ignored():
    scheduler = planned(4, {**SD_BETAS, "variance_type": "learned_range"})
    net, x = network(scheduler), torch.ones(1, 2)
    result = run(scheduler, x, lambda x, t: torch.cat([net(x, t), 9 * x], 1))
    assert torch.equal(result, run(scheduler, x))


def test_one_object_serves_many_runs():
    scheduler = planned(6, solver="default")
    first = run(scheduler)
    scheduler.set_timesteps(9)
    scheduler.set_begin_index(4)
    run(scheduler, torch.ones(5, 7), timesteps=scheduler.timesteps[4:6])
    scheduler.set_timesteps(6)
    assert torch.equal(run(scheduler), first)
    assert torch.equal(run(scheduler), first)  # without set_timesteps, as DDIM allows


@pytest.mark.parametrize("fork", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_in_mid_run_goes_its_own_way(fork):
    scheduler = planned(6, solver="unipc")
    x = run(scheduler, timesteps=scheduler.timesteps[:3])
    twin = fork(scheduler)
    results = [run(each, x, timesteps=each.timesteps[3:]) for each in (scheduler, twin)]
    assert torch.equal(*results)
    assert torch.equal(results[0], run(planned(6, solver="unipc")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first", [0, 2])
def test_step_reads_nothing_from_the_device(dtype, first):
    scheduler = Scheduler.from_config(FLOW, solver="default")
    with torch.inference_mode():
        scheduler.set_timesteps(5, device="meta")
        scheduler.set_begin_index(first)
        x = torch.ones(2, device="meta", dtype=dtype)
        assert run(scheduler, x, lambda x, t: x, scheduler.timesteps[first:]).is_meta
    assert scheduler.plan.calls == 5 - first


def test_gradients_pass_through():
    a = torch.tensor(0.5, requires_grad=True)
    run(planned(40, solver="heun"), torch.ones(()), lambda x, t: -a * x).backward()
    assert a.grad == pytest.approx(math.exp(0.5), rel=1e-3)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("solver", ["default", BH2])
def test_it_needs_no_more_memory_than_diffusers_unipc(solver):
    original = diffusers.UniPCMultistepScheduler(**WAN_FLOW)
    original.set_timesteps(20)
    peaks = []
    for scheduler in (planned(20, original.config, solver=solver), original):
        with PeakMemory() as memory:
            run(scheduler, torch.ones(1, 10_000), lambda x, t: -x)
        peaks.append(memory.peak)
    assert 0 < peaks[0] <= peaks[1]


def test_add_noise_is_the_original_one_at_any_timestep():
    original = diffusers.DDPMScheduler(**SD_BETAS)
    data, noise = torch.ones(3, 2), torch.arange(6.0).reshape(3, 2)
    timesteps = torch.tensor([0, 417, 999])
    for scheduler in (Scheduler.from_config(original.config), planned(7, original.config)):
        torch.testing.assert_close(
            scheduler.add_noise(data, noise, timesteps), original.add_noise(data, noise, timesteps)
        )


def test_noise_follows_the_node_and_sigmas_follow_the_told_time():
    plan = fs.make_plan(gaussian.flow(), solver="euler", times=[0, 0.5, 1])
    plan = fs.Plan(plan.times, (0.125, 0.75), plan.coefficients, 1)
    scheduler = planned(2, solver=plan)
    assert scheduler.timesteps.tolist() == [875, 250]
    assert scheduler.sigmas.tolist() == [0.875, 0.25, 0]
    data, noise = torch.zeros(2).bfloat16(), torch.ones(2).bfloat16()
    noisy = scheduler.scale_noise(data, scheduler.timesteps, noise)
    assert (noisy.tolist(), noisy.dtype) == ([1, 0.5], torch.bfloat16)


def test_misuse_is_named():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="call set_timesteps first"):
        Scheduler.from_config(FLOW).step(x, 1000, x)
    scheduler = planned(2, solver="euler")
    with pytest.raises(ValueError, match="cannot add noise"):
        planned(2, solver="heun").step(x, 1000, x, eta=0.5)
    with pytest.raises(ValueError, match=r"not one of scheduler\.timesteps"):
        scheduler.step(x, 0, x)
    with pytest.raises(ValueError, match=r"shape \(1,\) for a state of shape \(2,\)"):
        scheduler.step(x[:1], 1000, x)
    with pytest.raises(TypeError, match="returned a tuple"):
        scheduler.step((x,), 1000, x)
    scheduler.step(x, 1000, x)
    scheduler.step(x, 750, x)
    with pytest.raises(ValueError, match="the run is over"):
        scheduler.step(x, 750, x)
    with pytest.raises(ValueError, match="between 1000 and 0"):
        scheduler.add_noise(x, x, np.array([1500]))


@pytest.mark.parametrize("read", [lambda each: each, torch.Tensor.tolist])
@pytest.mark.parametrize("order", [slice(None, None, 2), slice(None)])
def test_a_timestep_that_is_skipped_to_or_repeated_raises(order, read):
    with torch.inference_mode():
        scheduler = planned(20, SD_BETAS)
        timesteps = list(read(scheduler.timesteps))[order]
        with pytest.raises(ValueError, match="in order"):
            run(scheduler, timesteps=[*timesteps[:2], *timesteps[1:]])


def test_what_step_would_misread_raises():
    x = torch.ones(1)
    with pytest.raises(TypeError, match="by name"):
        planned(4).step(x, 1000, x, 0.5)
    with pytest.raises(TypeError, match="the same noise"):
        planned(4, eta=1.0).step(x, 1000, x, generator=0)


@pytest.mark.parametrize(
    "solver", [fs.make_plan(gaussian.flow(), steps=6), fs.UniPC(5, start="full")]
)
def test_whole_run_solvers_raise_for_a_late_start(solver):
    scheduler = planned(6, solver=solver)
    with pytest.raises(ValueError, match="whole runs only"):
        run(scheduler, timesteps=scheduler.timesteps[2:])


def test_a_used_scheduler_can_be_sent_to_another_process():
    def run(scheduler):  # x' = x
        x = torch.ones(1, 1)
        for t in scheduler.timesteps:
            x = scheduler.step(-x, t, x).prev_sample
        return x.item()

    scheduler = planned(4, {"shift": 1.0}, solver="euler")
    assert run(scheduler) == run(pickle.loads(pickle.dumps(scheduler))) == 2.44140625


def test_a_pipeline_may_divide_by_each_calls_sigma():
    """As LTX2 does, which guides the predicted data and then turns it back into a velocity."""
    scheduler = planned(6, solver="heun")
    net, x = network(scheduler), torch.ones(2)
    for sigma, t in zip(scheduler.sigmas, scheduler.timesteps, strict=False):
        data = x - sigma * net(x, t)
        x = scheduler.step((x - data) / sigma, t, x).prev_sample
    torch.testing.assert_close(x, run(planned(6, solver="heun")), atol=1e-4, rtol=0)
    assert scheduler.sigmas[-1] == 0


@pytest.mark.parametrize("solver", ["default", "heun", "rk4"])
def test_a_latent_that_is_cropped_in_mid_run_goes_on(solver):
    """ChronoEdit drops frames after its first steps."""
    scheduler, x = planned(12, solver=solver), torch.zeros(1, 5)
    for call, t in enumerate(scheduler.timesteps):
        x = x[:, :2] if call == 5 else x
        x = scheduler.step(-torch.ones_like(x), t, x).prev_sample
    torch.testing.assert_close(x, torch.ones(1, 2))


def test_a_loop_that_forgets_to_scale_the_input_is_told():
    scheduler = planned(12, diffusers.EulerDiscreteScheduler().config)
    with pytest.warns(UserWarning, match="scale_model_input"):
        run(scheduler)
