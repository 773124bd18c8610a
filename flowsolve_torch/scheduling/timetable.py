"""The calls of a run as a pipeline sees them, and runs that begin late, as in image-to-image."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsolve.equations.flow import FlowODE
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver
from flowsolve.solving import make_plan
from flowsolve_torch.models.clock import Dial
from flowsolve_torch.scheduling.families.base import Family
from flowsolve_torch.scheduling.stepping import WAIT, BoundPlan

_SAME_TIME = 1e-6


def calls_a_step(ode: FlowODE, solver: Solver) -> int:
    plan = make_plan(ode, solver=solver, steps=solver.fixed_steps or 1)
    return plan.calls // plan.steps


class Setup(NamedTuple):
    """What a run's timetables share."""

    family: Family
    ode: FlowODE
    clock: Dial
    is_whole: bool
    """Whether the timesteps are integers."""
    lists_end: bool
    handover: float | None
    """The timestep below which a refiner takes over."""

    def bind(self, plan: Plan) -> BoundPlan:
        return BoundPlan(plan, self.ode, self.family.output, self.family.project)


class _Move(NamedTuple):
    """The call that was moved to the stock noise level, and the timetable before that."""

    call: int
    origin: "Timetable"


class Timetable:
    """A plan's calls, and the first that is made. It never changes."""

    def __init__(
        self, setup: Setup, solver: Solver, plan: Plan, stock: Sequence[float] | None
    ) -> None:
        """`stock` are the stock scheduler's nodes, if others were laid in their place."""
        self._setup, self._ode, self._clock = setup, setup.ode, setup.clock
        self._solver, self._plan, self.stages = solver, plan, calls_a_step(setup.ode, solver)
        self._stock = stock if plan.calls == plan.steps * self.stages else None
        self.bound = self._whole = setup.bind(plan)
        self.first, self.calls = 0, plan.calls
        self._moved: _Move | None = None
        self.state_times = plan.times[:-1] if plan.calls == plan.steps else plan.query_times
        """Where the state is at each call. The model may receive another time."""

        # Some pipelines give the model sigmas[i], so these follow the query times too.
        times = [*self.bound.program.query_times, plan.times[-1]]
        self.sigmas = torch.tensor(setup.family.sigmas(times), dtype=torch.float32, device="cpu")
        readings = self._clock(np.array(times if setup.lists_end else times[:-1]))
        self.timesteps = torch.tensor(readings, dtype=torch.float32, device="cpu")
        if setup.is_whole:
            self.timesteps = self.timesteps.round().long()
        self._readings: list[float] = self.timesteps.tolist()[: plan.calls]

    def solved_by(self, solver: Solver) -> "Timetable":
        """The same nodes with other weights."""
        twin = copy.copy(self)
        twin._solver, twin.first = solver, 0
        twin._plan = twin._plan_with(times=self._plan.times)
        # The pipeline has the timesteps already, so the model's times must stay.
        twin._plan = replace(twin._plan, query_times=tuple(self._whole.program.query_times))
        twin.bound = twin._whole = self._setup.bind(twin._plan)
        return twin.starting_at(self.first)

    def call_at(self, reading: float, start: int) -> int | None:
        """The call with just this timestep, if any. Of several, the first from `start` on."""
        return min(self._calls_at(reading), key=lambda call: call < start, default=None)

    def start_for(self, readings: list[float], begin: int | None) -> int | None:
        """The call at which a run would begin with a latent noised to these timesteps, if any."""
        if len(set(readings)) != 1:
            return None
        reading = readings[0]
        if begin is None:  # of several calls, the one that opens a step
            return min(self._calls_at(reading), key=lambda call: call % self.stages, default=None)
        is_begin = begin < self.calls and self._rounds_to(begin, reading)
        return begin if is_begin and self.call_at(reading, begin) in (None, begin) else None

    def _calls_at(self, reading: float) -> list[int]:
        return [call for call, each in enumerate(self._readings) if each == reading]

    def _rounds_to(self, call: int, reading: float) -> bool:
        """Whether the call's timestep is this, but for rounding to an integer or to bf16."""
        return abs(self._readings[call] - reading) <= 1 + abs(reading) / 256

    def check_turn(self, call: int, timestep: object, timesteps: Tensor) -> None:
        """Refuse a timestep that was skipped to or repeated, if that can be told on the host."""
        if isinstance(timestep, Tensor):
            if torch.compiler.is_compiling() or timestep.storage_offset() == call:
                return
            if timestep.untyped_storage() is not timesteps.untyped_storage():
                return
        elif not isinstance(timestep, int | float) or self._rounds_to(call, timestep):
            return
        raise ValueError(
            f"the run is at timesteps[{call}], and was given another; step takes one call for each "
            "of scheduler.timesteps, in order. To begin again call set_timesteps, and to try a "
            "step out, take it on copy.deepcopy(scheduler)"
        )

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
        if not self._rounds_to(call, timestep):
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
            twin.bound = self._setup.bind(self._remainder(first))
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
            WAIT if s == t else make_plan(self._ode, solver="ddim", times=(s, t)).rows[0]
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
        if self._stock is None or not node:
            return self
        if abs(self._plan.times[node] - self._stock[node]) < _SAME_TIME:
            return self
        rest = self._plan_with(steps=steps - node, span=(self._stock[node], 1.0)).times
        plan = self._plan_with(times=self._with_handover([*self._stock[:node], *rest], node))
        moved = Timetable(self._setup, self._solver, plan, stock=None)
        moved._moved = _Move(call, self)
        return moved.starting_at(self.first)

    def _with_handover(self, nodes: list[float], start: int) -> list[float]:
        """A refiner begins on the unmoved grid, so the last node before it must be that grid's."""
        if (cutoff := self._setup.handover) is None:
            return nodes
        unmoved = self._plan.times
        ours, theirs = (
            int((self._clock(np.array(each)) >= cutoff).sum()) for each in (nodes, unmoved)
        )
        if not start < ours < len(nodes) - 1 or theirs >= len(unmoved) - 1:
            return nodes
        return [*nodes[:ours], *np.linspace(unmoved[theirs], 1, len(nodes) - ours)]

    def check_stock_level(self, call: int) -> None:
        """Refuse a late start more than a step from the stock level, which strength rounds to."""
        if self._stock is None or not (node := call // self.stages):
            return
        before, after = self._stock[node - 1], self._stock[node + 1]
        if not before - _SAME_TIME <= self._plan.times[node] <= after + _SAME_TIME:
            stock = self._clock(np.array(self._stock))[node]
            raise ValueError(
                f"the run begins at call {call}, where the solver's own grid has the timestep "
                f"{self._readings[call]:.0f} and the stock grid {stock:.0f}, and this scheduler "
                "did not noise the latent. For a pipeline's strength, pass "
                f'grid="uniform"; to go on from this timestep, call set_begin_index({call}) first'
            )

    def _plan_with(self, **grid: Any) -> Plan:
        return make_plan(self._ode, solver=self._solver, **grid)
