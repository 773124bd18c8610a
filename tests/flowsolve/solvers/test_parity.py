"""The published updates, against diffusers and against Cosmos-Predict2.5's figures."""

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler

import flowsolve as fs
from tests.support.gaussian import velocity


def nonlinear(x, t):
    return torch.sin(2 * x + 3 * t) - x


def run_peer(scheduler, steps):
    scheduler.set_timesteps(steps)
    scheduler.sigmas = scheduler.sigmas.double()
    x = start = torch.linspace(-1, 1, 6, dtype=torch.float64).reshape(2, 3)
    for sigma, timestep in zip(scheduler.sigmas, scheduler.timesteps, strict=False):
        x = scheduler.step(-nonlinear(x, 1 - sigma), timestep, x).prev_sample
    return start, 1 - scheduler.sigmas, x


FLOW = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("steps", [3, 12])
def test_bh2_is_diffusers_unipc(order, steps):
    x, times, theirs = run_peer(UniPCMultistepScheduler(solver_order=order, **FLOW), steps)
    ours = fs.solve(fs.FlowODE(nonlinear), x, solver=fs.UniPC(order, "bh2"), times=times).x
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("variant", ["bh1", "bh2"])
@pytest.mark.parametrize("form", ["data", "noise"])
def test_both_forms_match_on_a_vp_grid(variant, form):
    scheduler = UniPCMultistepScheduler(
        solver_order=3, solver_type=variant, predict_x0=form == "data"
    )
    scheduler.set_timesteps(10)
    scheduler.sigmas = scheduler.sigmas.double()
    scheduler.sigmas[-1] = 0.05  # the peer returns NaN at 0
    schedule = fs.VP(betas=scheduler.betas)
    times = [schedule.time_at(-np.log(r)) for r in scheduler.sigmas.tolist()]
    x = start = torch.linspace(-1, 1, 6, dtype=torch.float64).reshape(2, 3)

    def noise(x, t):
        return schedule.sigma(t) * x + 0.2 * schedule.alpha(t) * torch.sin(x)

    for t, timestep in zip(times, scheduler.timesteps, strict=False):
        x = scheduler.step(noise(x, t), timestep, x).prev_sample
    ode = fs.FlowODE(noise, schedule, "noise")
    ours = fs.solve(ode, start, solver=fs.UniPC(3, variant, form), times=times).x
    torch.testing.assert_close(ours, x, atol=1e-5, rtol=0)


def test_dpmpp_is_diffusers_dpm_solver():
    x, times, theirs = run_peer(DPMSolverMultistepScheduler(**FLOW), 12)
    ours = fs.solve(fs.FlowODE(nonlinear), x, solver="dpmpp", times=times).x
    torch.testing.assert_close(ours, theirs.double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("order", "steps", "shift", "end"),
    [(1, 8, 1, 0.4414617), (2, 10, 5, 0.3273821), (2, 35, 5, 0.4893234), (3, 12, 3, 0.4400780)],
)
def test_cosmos(order, steps, shift, end):
    sigmas = np.linspace(0.999, 0, steps + 1)
    times = 1 - shift * sigmas / (1 + (shift - 1) * sigmas)
    solution = fs.solve(fs.FlowODE(velocity), 1.0, solver=fs.UniPC(order, "bh2"), times=times)
    assert solution.x == pytest.approx(end, abs=1e-6)


def test_ddim_is_euler_under_rf():
    ddim, euler = (
        fs.solve(fs.FlowODE(velocity), 1.0, solver=s, steps=7).x for s in ("ddim", "euler")
    )
    assert ddim == pytest.approx(euler, rel=1e-14)


def test_ipndm_is_adams_bashforth_on_equal_steps():
    x, outputs = 1.0, []
    table = [
        [1],
        [3 / 2, -1 / 2],
        [23 / 12, -16 / 12, 5 / 12],
        [55 / 24, -59 / 24, 37 / 24, -9 / 24],
    ]
    for i in range(8):
        outputs.insert(0, velocity(x, i / 8))
        x += sum(w * v for w, v in zip(table[min(i, 3)], outputs, strict=False)) / 8
    assert fs.solve(velocity, 1.0, solver="ipndm", steps=8).x == pytest.approx(x, rel=1e-14)


def phi(z):
    """Return phi_1(z) and phi_2(z) of the exponential integrators."""
    first = np.expm1(z) / z
    return first, (first - 1) / z


@pytest.mark.parametrize("solver", ["res_2m", "res_2s"])
def test_res_follows_its_paper(solver):
    """The paper's variables are y = x / alpha and the noise level r = sigma / alpha."""

    def data(x, t):
        return np.sin(2 * x + 3 * t)

    def denoise(y, r):
        return data(y / (1 + r), 1 / (1 + r))

    levels = np.array([9.0, 4.0, 1.0, 0.6, 0.1])
    lengths = -np.diff(np.log(levels))
    y = 0.7 * (1 + levels[0])
    outputs = []
    for step, (r, h) in enumerate(zip(levels, lengths, strict=False)):
        outputs.append(denoise(y, r))
        if solver == "res_2s":
            c2 = 0.5
            middle = np.exp(-c2 * h) * y + c2 * h * phi(-c2 * h)[0] * outputs[-1]
            other = denoise(middle, r * np.exp(-c2 * h))
        else:
            c2 = -lengths[step - 1] / h
            other = outputs[max(step - 1, 0)]
        phi1, phi2 = phi(-h)
        y = np.exp(-h) * y + h * ((phi1 - phi2 / c2) * outputs[-1] + phi2 / c2 * other)

    ode = fs.FlowODE(data, prediction="data")
    ours = fs.solve(ode, 0.7, solver=solver, times=1 / (1 + levels)).x
    assert ours == pytest.approx(y / (1 + levels[-1]), rel=1e-12)
