"""From what a pipeline passes to `set_timesteps`, and from a flow's config, to a grid's nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.checks import finite_numbers
from flowsolve.equations.schedules import RF, VP, Schedule
from flowsolve.plans.grids import Beta, Karras, LogSNR, grid_nodes, shift_levels
from flowsolve_torch.models.clock import Dial
from flowsolve_torch.models.configs import read_betas, read_shift, shift_for

LEAST_ALPHA = 2.0**-12  # diffusers' stand-in for zero terminal SNR, which keeps sigmas finite
DISTILLED_STEPS = 8
"""Up to this count a model may be distilled for the stock nodes, so they are kept."""
_LARGEST_DESIGN = 3.0  # a small image's; more noise than this says nothing about the data
_ROUNDED = 1.001  # published tables round the highest sigma, 14.6146 to 14.615


def passed_nodes(
    schedule: Schedule, clock: Dial, sigmas: Array, timesteps: Array
) -> list[float] | None:
    """The times that `sigmas` or `timesteps` stand for, before any shift."""
    if sigmas is not None and isinstance(schedule, RF):
        return [1 - level for level in _falling("sigmas", sigmas, 1, 0)]
    if sigmas is not None:  # sigma / alpha, the end included
        highest = math.exp(-schedule.log_snr(0.0)) * _ROUNDED
        ratios = _falling("sigmas", sigmas, highest, 0, add_end=False)
        return [schedule.time_at(-math.log(ratio)) if ratio else 1.0 for ratio in ratios]
    if timesteps is not None:
        readings = _falling("timesteps", timesteps, clock.noise, clock.data)
        return [clock.time_at(reading) for reading in readings]
    return None


def _falling(
    name: str, values: Array, high: float, end: float, add_end: bool = True
) -> list[float]:
    numbers = list(finite_numbers(name, values))
    if outside := [number for number in numbers if not end <= number <= high]:
        raise ValueError(
            f"{name} must lie between {high:.4g} (noise) and {end:g} (data), which is all that "
            f"this model was trained on, but hold {outside[0]:g}"
        )
    for index, (before, number) in enumerate(pairwise(numbers), 1):
        if number >= before:
            fix = "remove repeats" if number == before else "sort them, highest first"
            raise ValueError(
                f"{name} must fall from noise to data, but index {index} is {number:g} after "
                f"{before:g}; {fix}"
            )
    if add_end and numbers[-1:] != [end]:
        numbers.append(end)
    if len(numbers) < 2:
        raise ValueError(f"{name} leave no step to take; give a start above the end")
    return numbers


def stock_nodes(
    config: Mapping[str, Any], schedule: Schedule, clock: Dial, steps: int
) -> Sequence[float]:
    """Where the config's own scheduler has its nodes, if nothing names a grid."""
    uniform: list[float] = np.linspace(0, 1, steps + 1).tolist()
    if isinstance(schedule, RF) or not 1 < steps < clock.noise:
        return uniform
    count = steps + ("solver_order" in config)  # the multistep ones lay one more, and drop it
    if config.get("timestep_spacing") == "leading":
        stride = (clock.noise + 1) // count
        readings = np.arange(count)[::-1] * stride + config.get("steps_offset", 0)
    elif config.get("timestep_spacing") == "linspace":
        readings = np.linspace(clock.noise, 0, count)
    else:
        readings = clock(np.array(uniform))
    nodes = [*map(clock.time_at, readings[:steps].tolist()), 1.0]
    # The multistep ones respace the whole table, and the others the range of these nodes.
    ends = (0.0, schedule.last_time) if "solver_order" in config else (nodes[0], nodes[-2])
    high, low = (_ratio(schedule, t) for t in ends)
    ratios = _respaced(config, high, low or _ratio(schedule, nodes[-2]), steps)
    if ratios is None:
        return nodes
    if ratios[0] > (highest := _ratio(schedule, 0.0)) / _ROUNDED:
        ratios = _respaced({**config, "sigma_max": highest}, highest, ratios[-1], steps)
        ratios[0] = math.inf  # the table's very start
    return [*(schedule.time_at(-math.log(ratio)) for ratio in ratios), 1.0]


def respaced_flow_nodes(
    config: Mapping[str, Any], shifted: Sequence[float], is_count: bool, mu: float | None
) -> Sequence[float] | None:
    """The stock nodes under `use_karras_sigmas` and its like; None without them."""
    steps = len(shifted) - 1
    if not any(map(config.get, _SPACINGS)):
        return None
    if config.get("use_flow_sigmas"):  # in sigma / alpha, over a table that it has no other use for
        table = VP(betas=read_betas({"beta_schedule": "linear", **config}))
        ratios = _respaced(config, _ratio(table, 0.0), _ratio(table, table.last_time), steps)
        return [*(1 / (1 + ratios)), 1.0]
    low = 1 - shifted[-2]
    if is_count and not config.get("shift_terminal"):  # it ends at the last timestep, shifted
        shift = shift_for(config, mu) or (read_shift(config) or 1.0) ** 2
        low = shift_levels(1 / config["num_train_timesteps"], shift)
    return [*(1 - _respaced(config, 1 - shifted[0], low, steps)), 1.0]


def _ratio(schedule: Schedule, t: float) -> float:
    alpha, sigma = schedule.scales(t)
    return sigma / (alpha or LEAST_ALPHA)


def _respaced(config: Mapping[str, Any], high: float, low: float, count: int) -> Array:
    """Levels from `high` to `low`, or between the config's own ends; None without a spacing."""
    high, low = config.get("sigma_max") or high, config.get("sigma_min") or low
    spacings = (spacing for key, spacing in _SPACINGS.items() if config.get(key))
    return next((spacing(high, low, count) for spacing in spacings), None)


_SPACINGS: dict[str, Callable[[float, float, int], Array]] = {
    "use_karras_sigmas": Karras().levels,
    "use_exponential_sigmas": LogSNR().levels,
    "use_lu_lambdas": LogSNR().levels,
    "use_beta_sigmas": Beta().levels,
}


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

    if mu is None and config.get("use_dynamic_shifting"):
        raise ValueError("the config has use_dynamic_shifting; pass mu= to set_timesteps")
    shift = shift_for(config, mu) or shift or read_shift(config)
    if shift is None and passed is None:
        return None
    levels = np.minimum(shift_levels(levels, shift or 1.0), 1)
    if config.get("shift_terminal") and steps > 1:
        levels = 1 - (1 - levels) * (1 - config["shift_terminal"]) / (1 - levels[-1])
    if as_diffusers:
        levels[0] = min(levels[0], np.float32(1 - 1e-6))
    return [*(1 - levels), 1.0]


def is_stock(passed: Sequence[float] | None) -> bool:
    """Whether a pipeline passed no nodes, or the uniform ones that stand for a count."""
    return passed is None or np.allclose(passed, np.linspace(0, 1, len(passed)), rtol=0, atol=1e-6)


def design_scale(schedule: Schedule) -> float:
    """A guess at the data's scale with no sample to see: sigma / alpha halfway through."""
    return min(math.exp(-schedule.log_snr(0.5)), _LARGEST_DESIGN)
