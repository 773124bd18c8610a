"""How straight a flow is, and what its coupling costs."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from flowsolve.arrays.conditions import take
from flowsolve.checks import whole_number
from flowsolve.results import Step
from flowsolve.solving import solve
from flowsolve_torch.training import teachers
from flowsolve_torch.training.inputs import (
    Conditions,
    Rows,
    conditions_in,
    make_columns,
    placed,
    working_dtype,
)
from flowsolve_torch.training.randomness import CPU


@dataclass(frozen=True, eq=False)
class Straightness:
    value: float
    """The integral over t of E |(Z_1 - Z_0) - dZ/dt|^2, summed over coordinates. 0 is straight."""
    stderr: float
    """The standard error of `value` over the samples; NaN for a single one."""
    transport_cost: float
    """E |Z_1 - Z_0|^2."""
    transport_stderr: float
    times: npt.NDArray[np.float64] | None = None
    """With `profile=True`, the middle of each step, as a NumPy array."""
    profile: npt.NDArray[np.float64] | None = None
    """With `profile=True`, the integrand of `value` at `times`."""


class _Paths:
    """Follows a batch step by step, and keeps only sums over the steps."""

    def __init__(self, start: Tensor, chord: Tensor | None = None) -> None:
        self.t, self.x, self.chord = 0.0, _flat(start), chord
        self.spread = self.x.new_zeros(len(start))
        self.mean_velocity = torch.zeros_like(self.x)
        self.profile: dict[float, Tensor] = {}

    def __call__(self, step: Step) -> None:
        x, h = _flat(step.x), step.t - self.t
        velocity = (x - self.x) / h
        # Welford's update of the variance over time: no large terms cancel, so 0 comes out as 0.
        offset = velocity - self.mean_velocity
        self.spread += offset.square().sum(dim=1) * (h * self.t / step.t)
        self.mean_velocity += offset * (h / step.t)
        if self.chord is not None:
            self.profile[self.t + h / 2] = (velocity - self.chord).square().sum()
        self.t, self.x = step.t, x


def _flat(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1).clone()


@torch.no_grad()
def straightness(
    model: teachers.Teacher,
    noise: Rows,
    *,
    conditions: Conditions | None = None,
    steps: int | None = None,
    solver: teachers.SolverLike = None,
    batch_size: int = 1024,
    profile: bool = False,
) -> Straightness:
    """Measure the paths of a network, `FlowODE` or velocity function that start at `noise`.

    Memory does not grow with `steps` (100 by default), and only a batch is in flight at a time.
    `profile` needs each path's end beforehand, so it costs a second pass.
    """
    flow, columns = teachers.as_flow(model), make_columns(conditions, noise=noise)
    options = teachers.solver_options(flow, solver, steps, default=100)
    device = noise.device if isinstance(noise, Tensor) else CPU
    is_double = isinstance(noise, Tensor) and noise.dtype == torch.float64
    dtype = torch.float64 if is_double else working_dtype(teachers.network_of(flow))
    count, spreads, costs, sums = len(columns["noise"]), [], [], dict[float, float]()
    for start in range(0, count, whole_number("batch_size", batch_size)):
        batch = placed(take(columns, slice(start, start + batch_size)), device, dtype)
        follow = partial(solve, flow, batch["noise"], kwargs=conditions_in(batch), **options)
        follow(callback=(paths := _Paths(batch["noise"])))
        spreads.append(paths.spread)
        costs.append(paths.mean_velocity.square().sum(dim=1))
        if profile:
            follow(callback=(again := _Paths(batch["noise"], chord=paths.mean_velocity)))
            if sums and sums.keys() != again.profile.keys():
                raise ValueError("a profile needs the same nodes in each batch; use a fixed grid")
            sums = {t: sums.get(t, 0.0) + float(total) for t, total in again.profile.items()}
    curve = (np.array(list(sums)), np.array(list(sums.values())) / count) if profile else ()
    return Straightness(*_mean_and_error(spreads), *_mean_and_error(costs), *curve)


def _mean_and_error(parts: list[Tensor]) -> tuple[float, float]:
    values = torch.cat(parts).cpu().double()
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()), error


def sliced_wasserstein(first: Tensor, second: Tensor, directions: int = 256) -> float:
    """The 2-Wasserstein distance between two sets of samples, as an RMS over fixed directions."""
    first, second = (samples.reshape(len(samples), -1).double() for samples in (first, second))
    axes = torch.randn(first.shape[1], directions, generator=torch.Generator().manual_seed(0))
    axes = (axes / axes.norm(dim=0)).double()
    levels = (torch.arange(2000) + 0.5) / 2000
    ours, theirs = (
        (x @ axes).sort(dim=0).values[(levels * len(x)).long()] for x in (first, second)
    )
    return float((ours - theirs).square().mean().sqrt())
