"""From what a pipeline passes to `set_timesteps`, and from a flow's config, to a grid's nodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowsolve.checks import finite_numbers, one_of
from flowsolve.grids import Karras, checked_times, grid_nodes, shift_levels
from flowsolve.schedules import RF, Schedule
from flowsolve_torch.models.clock import Clock
from flowsolve_torch.scheduling.settings import read_shift


def passed_nodes(
    schedule: Schedule, clock: Clock, sigmas: Any, timesteps: Any
) -> list[float] | None:
    """The times that `sigmas` or `timesteps` stand for, before any shift."""
    if sigmas is not None and isinstance(schedule, RF):
        return [1 - level for level in _falling("sigmas", sigmas, 1, 0)]
    if sigmas is not None:  # sigma / alpha, the end included
        ratios = _falling("sigmas", sigmas, math.inf, 0, add_end=False)
        return [schedule.time_at(-math.log(ratio)) if ratio else 1.0 for ratio in ratios]
    if timesteps is not None:
        readings = _falling("timesteps", timesteps, clock.noise, clock.data)
        return [clock.time_at(reading) for reading in readings]
    return None


def _falling(name: str, values: Any, high: float, end: float, add_end: bool = True) -> list[float]:
    numbers = list(finite_numbers(name, values))
    if add_end and numbers[-1:] != [end]:
        numbers.append(end)
    if not end <= min(numbers, default=end) <= max(numbers, default=end) <= high:
        raise ValueError(f"{name} must lie between {high:g} (noise) and {end:g} (data)")
    if checked_times(name, numbers)[0] < numbers[-1]:
        raise ValueError(f"{name} must fall from noise to data; reverse them")
    return numbers


def karras_nodes(steps: int, r_min: float, r_max: float) -> Sequence[float]:
    """A flow's nodes with sigma / alpha from `r_max` to `r_min`, and then the end."""
    return grid_nodes(Karras(r_min=r_min), steps, (1 / (1 + r_max), 1.0), RF())


def flow_nodes(
    config: Mapping[str, Any],
    steps: int,
    passed: Sequence[float] | None,
    mu: float | None,
    shift: float | None,
    as_published: bool,
) -> Sequence[float] | None:
    """A flow's shifted grid; None if nothing names one.

    `as_published` asks for the ends that the config's own UniPC scheduler uses. They are within
    0.001 of the true ends, but bh2 feels the difference in log-SNR.
    """
    margin = 1 / config["num_train_timesteps"]
    as_diffusers = as_published and config.get("use_flow_sigmas") and shift is None
    if passed is not None:
        levels = 1 - np.array(passed[:-1])
    elif as_diffusers and config.get("use_karras_sigmas") and config.get("sigma_max"):
        return karras_nodes(steps, config["sigma_min"], config["sigma_max"])
    elif as_diffusers:
        levels = np.linspace(1, margin, steps, endpoint=False)
    else:
        as_wan = shift is not None or (as_published and "solver_order" in config)
        levels = np.linspace(1 - margin * as_wan, 0, steps, endpoint=False)

    shift = _dynamic_shift(config, mu) or shift or read_shift(config)
    if shift is None and passed is None:
        return None
    levels = np.minimum(shift_levels(levels, shift or 1.0), 1)
    if config.get("shift_terminal") and steps > 1:
        levels = 1 - (1 - levels) * (1 - config["shift_terminal"]) / (1 - levels[-1])
    if as_diffusers:
        levels[0] = min(levels[0], np.float32(1 - 1e-6))
    return [*(1 - levels), 1.0]


def _dynamic_shift(config: Mapping[str, Any], mu: float | None) -> float | None:
    if not config.get("use_dynamic_shifting"):
        return None
    if mu is None:
        raise ValueError("the config has use_dynamic_shifting; pass mu= to set_timesteps")
    kind = config.get("time_shift_type", "exponential")
    is_linear = one_of("time_shift_type", kind, ("exponential", "linear")) == "linear"
    if is_linear and mu <= 0:
        raise ValueError(f"mu must be positive when time_shift_type is 'linear', not {mu}")
    return mu if is_linear else math.exp(mu)
