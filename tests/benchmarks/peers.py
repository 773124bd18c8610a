"""diffusers' and torchdiffeq's samplers, in every set-up that might be their best."""

import itertools
import math
import warnings

import diffusers
import torch
import torchdiffeq
from diffusers import (
    DDIMScheduler,
    DEISMultistepScheduler,
    DPMSolverMultistepScheduler,
    UniPCMultistepScheduler,
)

import flowsolve as fs
from tests.benchmarks.networks import cached

DEFAULT = "UniPC-2"
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
FAMILIES = {
    "UniPC": UniPCMultistepScheduler,
    "DPM++": DPMSolverMultistepScheduler,
    "DEIS": DEISMultistepScheduler,
}
VP_SPACINGS = {
    "": {},
    " trailing": {"timestep_spacing": "trailing"},
    " leading": {"timestep_spacing": "leading"},
    " karras": {"use_karras_sigmas": True},
    " exponential": {"use_exponential_sigmas": True},
    " beta": {"use_beta_sigmas": True},
}
FLOW_SPACINGS = {"": FLOW} | {f" shift {k}": {**FLOW, "flow_shift": k} for k in (0.5, 2, 3, 5, 8)}
STAGES = {"euler": 1, "midpoint": 2, "heun2": 2, "heun3": 3, "rk4": 4}


def unipc(shift):
    """The name of diffusers' default UniPC on a flow's shifted grid."""
    return DEFAULT if shift == 1 else f"{DEFAULT} shift {shift}"


def run_scheduler(scheduler, ode, x, calls, kwargs):
    """The network gets the exact time of each sigma, as rounding it would only hurt the peer."""
    with warnings.catch_warnings(action="ignore"):
        scheduler.set_timesteps(calls)
    is_flow = scheduler.config.get("use_flow_sigmas")
    for i, timestep in enumerate(scheduler.timesteps):
        if is_flow:
            t = 1 - scheduler.sigmas[i].item()
        elif hasattr(scheduler, "sigmas"):
            t = ode.schedule.time_at(-scheduler.sigmas[i].log().item())
        else:
            t = 1 - (timestep.item() + 1) / 1000
        output = ode.model(x, torch.tensor(t), **kwargs)
        x = scheduler.step(-output if is_flow else output, timestep, x).prev_sample
    return x


def run_torchdiffeq(method, ode, x, calls, kwargs):
    """As many whole steps as fit in the calls."""
    times = torch.linspace(0, 1, calls // STAGES[method] + 1)
    return torchdiffeq.odeint(lambda t, x: ode.model(x, t, **kwargs), x, times, method=method)[-1]


def setups(ode):
    """name -> sampler(x, calls, kwargs), for an RF velocity or a DDPM noise model."""

    def scheduled(scheduler):
        return lambda x, calls, kwargs: run_scheduler(scheduler, ode, x, calls, kwargs)

    def stepped(method):
        return lambda x, calls, kwargs: run_torchdiffeq(method, ode, x, calls, kwargs)

    is_flow = ode.schedule == fs.RF()
    spacings = FLOW_SPACINGS if is_flow else VP_SPACINGS
    found = {
        f"{name}-{order}{spacing}": scheduled(
            FAMILIES[name](solver_order=order, **spacings[spacing])
        )
        for name, order, spacing in itertools.product(FAMILIES, (2, 3), spacings)
    }
    if is_flow:
        return found | {f"torchdiffeq {method}": stepped(method) for method in STAGES}
    return found | {
        "DDIM": scheduled(DDIMScheduler(clip_sample=False, timestep_spacing="trailing"))
    }


def distance(x, truth):
    """Each sample's RMS distance, averaged."""
    error = float((x - truth).flatten(1).square().mean(1).sqrt().mean())
    return error if math.isfinite(error) else math.inf


def ranked(case, noise, kwargs, truth, calls):
    """Each set-up's samples, best first. They depend on nothing of flowsolve's, so are cached.

    On images, every set-up runs on an eighth of the samples, or two, and the best four on all.
    """
    samplers = setups(case.ode)

    def run(names, count):
        some = {key: values[:count] for key, values in kwargs.items()}
        return {name: samplers[name](noise[:count], calls, some) for name in names}

    def best_first(ends):
        return sorted(ends, key=lambda name: distance(ends[name], truth[: len(ends[name])]))

    def finalists():
        if noise.ndim < 4:
            return run(samplers, len(noise))
        heat = run(samplers, max(2, len(noise) // 8))
        return run({*best_first(heat)[:4], DEFAULT}, len(noise))

    ends = cached(f"diffusers {diffusers.__version__} {case.name} {len(noise)} {calls}", finalists)
    return {name: ends[name] for name in best_first(ends)}
