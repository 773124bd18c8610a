"""The samplers of diffusers and torchdiffeq, in every set-up that might be their best."""

import itertools
import math
import warnings
from functools import partial

import torch
import torchdiffeq
from diffusers import (
    DDIMScheduler,
    DEISMultistepScheduler,
    DPMSolverMultistepScheduler,
    UniPCMultistepScheduler,
)

import flowsolve as fs

DEFAULT = "UniPC-2"
"""The name of diffusers' UniPC with its default options."""

MULTISTEP_SCHEDULERS = {
    "UniPC": UniPCMultistepScheduler,
    "DPM++": DPMSolverMultistepScheduler,
    "DEIS": DEISMultistepScheduler,
}
ORDERS = (2, 3)
RUNGE_KUTTA_STAGES = {"euler": 1, "midpoint": 2, "heun2": 2, "heun3": 3, "rk4": 4}
TRAIN_TIMESTEPS = 1000
FLOW_CONFIG = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}

# Each key is the end of a set-up's name.
VP_SPACINGS = {
    "": {},
    " trailing": {"timestep_spacing": "trailing"},
    " leading": {"timestep_spacing": "leading"},
    " karras": {"use_karras_sigmas": True},
    " exponential": {"use_exponential_sigmas": True},
    " beta": {"use_beta_sigmas": True},
}
FLOW_SPACINGS = {"": FLOW_CONFIG} | {
    f" shift {shift}": FLOW_CONFIG | {"flow_shift": shift} for shift in (0.5, 2, 3, 5, 8)
}


def spacings_for(ode):
    """Return the scheduler options of each timestep spacing that suits the ODE's schedule."""
    return FLOW_SPACINGS if ode.schedule == fs.RF() else VP_SPACINGS


def shifted_unipc(shift):
    """Return the name of diffusers' default UniPC on a flow's shifted grid."""
    return DEFAULT if shift == 1 else f"{DEFAULT} shift {shift}"


def run_scheduler(scheduler, ode, x, calls, kwargs):
    """Sample with a diffusers scheduler.

    The network gets the exact time of each sigma, as rounding it would only hurt the peer.
    """
    with warnings.catch_warnings(action="ignore"):
        scheduler.set_timesteps(calls)
    is_flow = scheduler.config.get("use_flow_sigmas")

    for index, timestep in enumerate(scheduler.timesteps):
        if is_flow:
            t = 1 - scheduler.sigmas[index].item()
        elif hasattr(scheduler, "sigmas"):
            t = ode.schedule.time_at(-scheduler.sigmas[index].log().item())
        else:
            t = 1 - (timestep.item() + 1) / TRAIN_TIMESTEPS

        output = ode.model(x, torch.tensor(t), **kwargs)
        if is_flow:
            output = -output  # diffusers' time runs from data to noise
        x = scheduler.step(output, timestep, x).prev_sample
    return x


def run_torchdiffeq(method, ode, x, calls, kwargs):
    """Sample with as many whole steps of a Runge-Kutta method as fit in the calls."""
    times = torch.linspace(0, 1, calls // RUNGE_KUTTA_STAGES[method] + 1)
    return torchdiffeq.odeint(lambda t, x: ode.model(x, t, **kwargs), x, times, method=method)[-1]


def setups(ode):
    """Return `sampler(x, calls, kwargs)` by name, for a rectified flow or a DDPM noise model."""
    spacings = spacings_for(ode)

    samplers = {}
    for name, order, spacing in itertools.product(MULTISTEP_SCHEDULERS, ORDERS, spacings):
        scheduler = MULTISTEP_SCHEDULERS[name](solver_order=order, **spacings[spacing])
        samplers[f"{name}-{order}{spacing}"] = partial(run_scheduler, scheduler, ode)

    if ode.schedule == fs.RF():
        for method in RUNGE_KUTTA_STAGES:
            samplers[f"torchdiffeq {method}"] = partial(run_torchdiffeq, method, ode)
    else:
        ddim = DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
        samplers["DDIM"] = partial(run_scheduler, ddim, ode)
    return samplers


def distance(x, truth):
    """Return the mean over the samples of their RMS error, or infinity if it is not finite."""
    error = float((x - truth).flatten(1).square().mean(1).sqrt().mean())
    return error if math.isfinite(error) else math.inf
