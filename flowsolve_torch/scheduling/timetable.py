"""The calls of a run as a pipeline sees them, and runs that begin late, as in image-to-image."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsolve.arrays.aliases import Array
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import DATA
from flowsolve.equations.schedules import RF
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver
from flowsolve.plans.tape import STATE, Row
from flowsolve.solving import make_plan
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.scheduling.nodes import LEAST_ALPHA
from flowsolve_torch.scheduling.stepping import BoundPlan

_WAIT = Row(DATA, ((STATE, 1.0),), ())
_LEAST_SIGMA = 1e-3


def calls_a_step(ode: FlowODE, solver: Solver) -> int:
    plan = make_plan(ode, solver=solver, steps=solver.fixed_steps or 1)
    return plan.calls // plan.steps


class _Move(NamedTuple):
    """The call that was moved to the stock noise level, and the timetable before that."""

    call: int
    origin: "Timetable"


class Timetable:
    """A plan's calls, and the first that is made. It never changes."""

    def __init__(
        self,
        ode: FlowODE,
        solver: Solver,
        plan: Plan,
        clock: Callable[[Array], Array],
        output: OutputFormat,
        stock: Sequence[float] | None,
    ) -> None:
        """`stock` are the stock scheduler's nodes, if the solver laid its own in their place."""
        self._ode, self._solver, self._clock, self._output = ode, solver, clock, output
        self._plan, self.stages = plan, calls_a_step(ode, solver)
        self._stock = stock if plan.calls == plan.steps * self.stages else None
        self.bound = self._whole = BoundPlan(plan, ode, output)
        self.first = 0
        self._moved: _Move | None = None
        self.state_times = plan.times[:-1] if plan.calls == plan.steps else plan.query_times
        """Where the state is at each call. The model may receive another time."""

        queries = self.bound.program.query_times
        self.timesteps = torch.tensor(clock(np.array(queries)), dtype=torch.float32, device="cpu")
        self._readings: list[float] = self.timesteps.tolist()
        # Some pipelines give the model sigmas[i], so these follow the query times too.
        scales = [ode.schedule.scales(t) for t in (*queries, plan.times[-1])]
        is_flow = isinstance(ode.schedule, RF)
        sigmas = [sigma if is_flow else sigma / (alpha or LEAST_ALPHA) for alpha, sigma in scales]
        if is_flow:  # some pipelines divide by a call's sigma, which is 0 at a last stage
            least = min([_LEAST_SIGMA, *filter(None, sigmas)])
            sigmas[:-1] = [sigma or least for sigma in sigmas[:-1]]
        self.sigmas = torch.tensor(sigmas, dtype=torch.float32, device="cpu")

    def call_at(self, reading: float, start: int) -> int | None:
        """The call with just this timestep, if any. Of several, the first from `start` on."""
        calls = [call for call, each in enumerate(self._readings) if each == reading]
        return min(calls, key=lambda call: call < start, default=None)

    def opening_at(self, reading: float) -> int | None:
        """The call with just this timestep, if any. Of several, the one that opens a step."""
        calls = [call for call, each in enumerate(self._readings) if each == reading]
        return min(calls, key=lambda call: call % self.stages, default=None)

    def rounds_to(self, call: int, reading: float) -> bool:
        """Whether the call's timestep is this, but for rounding to an integer or to bf16."""
        return abs(self._readings[call] - reading) <= 1 + abs(reading) / 256

    def locate(self, timestep: float | Tensor, timesteps: Tensor) -> int:
        """The call that a run's first timestep stands for.

        An entry of `timesteps` is known by its place in memory, with nothing read from a device.
        """
        if isinstance(timestep, Tensor):
            if timestep.untyped_storage() is timesteps.untyped_storage():
                return int(timestep.storage_offset())
            timestep = timestep.max().item()
        gaps = [abs(reading - timestep) for reading in self._readings]
        call = min(range(len(gaps)), key=lambda call: (gaps[call], call % self.stages))
        moved = self._moved
        if moved and (call != moved.call or timestep == moved.origin._readings[call]):
            raise ValueError(
                "the timesteps moved to suit the strength, and this one is from an older copy; "
                'read scheduler.timesteps after add_noise, or pass grid="uniform"'
            )
        if not self.rounds_to(call, timestep):
            raise ValueError(
                f"the run's first timestep, {timestep}, is not one of scheduler.timesteps; pass "
                "those to step"
            )
        return call

    @property
    def has_moved(self) -> bool:
        return self._moved is not None

    def starting_at(self, first: int) -> "Timetable":
        if first == self.first:
            return self
        twin = copy.copy(self)
        twin.first = first
        twin.bound = self._whole
        if first:
            twin.bound = BoundPlan(self._remainder(first), self._ode, self._output)
        return twin

    def _remainder(self, first: int) -> Plan:
        """A new plan for the calls from `first` on, at the times that the pipeline holds."""
        whole, node = self._plan, -(-first // self.stages)
        refusal = ValueError(
            f'the run begins at call {first}, but a plan or a solver with start="full" holds for '
            'whole runs only; use solver="default" here, or strength=1'
        )
        if self._solver.fixed_steps or whole.calls > whole.steps * self.stages:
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

    def at_stock_level(self, call: int) -> "Timetable":
        """As many calls, of which this one is at the noise level that the stock grid gives it.

        A pipeline's `strength` picks a call by its index. The solver lays the later nodes anew.
        """
        if self._moved:
            return self._moved.origin.at_stock_level(call).starting_at(self.first)
        node, steps = call // self.stages, self._plan.steps
        if (
            self._stock is None
            or not node
            or abs(self._plan.times[node] - self._stock[node]) < 1e-6
        ):
            return self
        rest = self._plan_with(steps=steps - node, span=(self._stock[node], 1.0)).times
        plan = self._plan_with(times=[*self._stock[:node], *rest])
        moved = Timetable(self._ode, self._solver, plan, self._clock, self._output, stock=None)
        moved._moved = _Move(call, self)
        return moved.starting_at(self.first)

    def check_stock_level(self, call: int) -> None:
        """Refuse a late start more than a step from the stock level, which strength rounds to."""
        if self._stock is None or not (node := call // self.stages):
            return
        if (
            not self._stock[node - 1] - 1e-6
            <= self._plan.times[node]
            <= self._stock[node + 1] + 1e-6
        ):
            stock = self._clock(np.array(self._stock))[node]
            raise ValueError(
                f"the run begins at call {call}, where the solver's own grid has the timestep "
                f"{self._readings[call]:.0f} and the stock grid {stock:.0f}"
                ", and this scheduler did not noise the latent. For a pipeline's strength, pass "
                f'grid="uniform"; to go on from this timestep, call set_begin_index({call}) first'
            )

    def _plan_with(self, **grid: Any) -> Plan:
        return make_plan(self._ode, solver=self._solver, **grid)
