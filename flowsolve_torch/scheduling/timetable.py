"""The calls of a run as a pipeline sees them, and runs that begin late, as in image-to-image."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsolve.ode import DATA, FlowODE
from flowsolve.plan import STATE, Plan, Row
from flowsolve.planning import make_plan
from flowsolve.schedules import RF
from flowsolve.solvers.base import Solver
from flowsolve_torch.scheduling.stepping import BoundPlan

_WAIT = Row(DATA, ((STATE, 1.0),), ())
_LEAST_ALPHA = 2.0**-12  # diffusers' stand-in for zero terminal SNR, which keeps sigmas finite


def calls_a_step(ode: FlowODE, solver: Solver | Plan) -> int:
    plan = make_plan(ode, solver=solver, steps=None if isinstance(solver, Plan) else 1)
    return plan.calls // plan.steps


class Timetable:
    """A plan's calls, and the first that is made. It never changes."""

    def __init__(
        self,
        ode: FlowODE,
        solver: Solver | Plan,
        plan: Plan,
        clock: Callable[[Any], Any],
        may_move: bool,
    ) -> None:
        """`may_move` says that nobody chose the grid: it is the solver's own."""
        self._ode, self._solver, self._clock, self._may_move = ode, solver, clock, may_move
        self._plan, self.stages = plan, calls_a_step(ode, solver)
        self.bound = self._whole = BoundPlan(plan, ode)
        self.first, self.has_moved = 0, False
        self.state_times = plan.times[:-1] if plan.calls == plan.steps else plan.query_times
        """Where the state is at each call. The model may be told another time."""

        told = self.bound.program.times
        self.timesteps = torch.tensor(clock(np.array(told)), dtype=torch.float32, device="cpu")
        self._readings = self.timesteps.tolist()
        # Some pipelines tell the model sigmas[i], so these follow the told times too.
        scales = [ode.schedule.scales(t) for t in (*told, plan.times[-1])]
        is_flow = isinstance(ode.schedule, RF)
        sigmas = [sigma if is_flow else sigma / (alpha or _LEAST_ALPHA) for alpha, sigma in scales]
        self.sigmas = torch.tensor(sigmas, dtype=torch.float32, device="cpu")

    def call_at(self, reading: float, start: int) -> int | None:
        """The call with just this timestep, if any. Of several, the first from `start` on."""
        calls = [call for call, each in enumerate(self._readings) if each == reading]
        return min(calls, key=lambda call: call < start, default=None)

    def locate(self, timestep: Any, timesteps: Tensor) -> int:
        """The call that a run's first timestep stands for.

        An entry of `timesteps` is known by its place in memory, with nothing read from a device.
        """
        if isinstance(timestep, Tensor):
            if timestep.untyped_storage() is timesteps.untyped_storage():
                return int(timestep.storage_offset())
            timestep = timestep.max().item()
        gaps = [abs(reading - timestep) for reading in self._readings]
        call = min(range(len(gaps)), key=lambda call: (gaps[call], call % self.stages))
        if gaps[call] > 1 + abs(timestep) / 256:  # more than rounding to an integer or to bf16
            raise ValueError(
                f"the run's first timestep, {timestep}, is not one of scheduler.timesteps; pass "
                "those to step, and do not copy them before add_noise"
            )
        return call

    def starting_at(self, first: int) -> "Timetable":
        if first == self.first:
            return self
        twin = copy.copy(self)
        twin.first = first
        twin.bound = BoundPlan(self._remainder(first), self._ode) if first else self._whole
        return twin

    def _remainder(self, first: int) -> Plan:
        """A new plan for the calls from `first` on, at the times that the pipeline holds."""
        whole, node = self._plan, -(-first // self.stages)
        refusal = ValueError(
            f'the run begins at call {first}, but a plan or a solver with start="full" holds for '
            'whole runs only; use solver="default" here, or strength=1'
        )
        if isinstance(self._solver, Plan) or whole.calls > whole.steps * self.stages:
            raise refusal
        # Calls left over from a step already begun reach the next node by DDIM, or wait there.
        lead_in = [*self.state_times[first : node * self.stages], whole.times[node]]
        rows = [
            _WAIT if s == t else make_plan(self._ode, solver="ddim", times=(s, t)).rows[0]
            for s, t in pairwise(lead_in)
        ]
        if node < whole.steps:
            rows += self._plan_with(times=whole.times[node:]).rows
        if len(rows) != whole.calls - first:
            raise refusal
        times = tuple(dict.fromkeys([*lead_in, *whole.times[node:]]))
        times = times if len(times) > 1 else whole.times[-2:]  # only a wait at the end is left
        return replace(whole, times=times, query_times=whole.query_times[first:], rows=tuple(rows))

    def at_expected_strength(self) -> "Timetable | None":
        """The same calls, moved so that skipping a share of them skips that share of the time.

        That is what a pipeline's `strength` means on a VP model's usual grids. None if it holds
        within a step already, which is as fine as the pipeline rounds, or if the grid was chosen.
        """
        steps, (skipped, within) = self._plan.steps, divmod(self.first, self.stages)
        if not self._may_move or within or abs(self._plan.times[skipped] * steps - skipped) <= 1:
            return None
        rest = self._plan_with(steps=steps - skipped, span=(skipped / steps, 1.0)).times
        plan = self._plan_with(times=[*(np.arange(skipped) / steps), *rest])
        moved = Timetable(self._ode, self._solver, plan, self._clock, may_move=False)
        moved.has_moved = True
        return moved.starting_at(self.first)

    def _plan_with(self, **grid: Any) -> Plan:
        return make_plan(self._ode, solver=self._solver, **grid)
