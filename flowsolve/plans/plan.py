"""A plan is the table of coefficients that a solver computes for one grid, and is a solver too."""

import math
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowsolve.arrays.aliases import Model, Span, State
from flowsolve.arrays.host import untraced
from flowsolve.checks import finite_numbers
from flowsolve.equations.base import ODE
from flowsolve.equations.breaks import NO_BREAKS, Breaks
from flowsolve.equations.propagators import Green
from flowsolve.plans import cache, plan_format
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.program import Program
from flowsolve.plans.report import Report
from flowsolve.plans.solver import Solver
from flowsolve.plans.stepper import Stepper
from flowsolve.plans.tape import Row


class PlannedSolver(Solver):
    """A solver that computes coefficients for a grid, and never touches an array."""

    @abstractmethod
    def plan(self, ode: ODE, times: Sequence[float]) -> "Plan":
        """The table for these nodes."""

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        with ivp.backend.planning():
            program = self.program_for(ivp.ode, ivp.layout)
        return run_to_end(Stepper.over(ivp, program), ivp), program.nodes

    def plan_for(self, ode: ODE, layout: Layout) -> "Plan":
        with untraced():
            nodes, breaks = layout.nodes(ode, self.default_grid), layout.breaks
            if not breaks.times:
                return self.plan(ode, nodes)
            parts = breaks.split(nodes)
            each = ode.for_stretches(len(parts))
            return _in_sequence(ode, [self.plan(each, part) for part in parts], breaks)

    def program_for(self, ode: ODE, layout: Layout) -> Program:
        if node := layout.single_node(ode):
            return Program(Plan(node, (), (), 0, ode.schedule.name, ode.schedule.fingerprint), ode)
        layout, ode_key = layout.normalised(ode), ode.cache_key()
        owner, key = ode if ode.has_large_plans else None, (ode_key, self, layout)
        program: Program | None = cache.find(owner, key)
        if program:
            return program
        if not cache.cannot_change(layout.grid):  # its nodes are the key
            nodes = layout.nodes(ode, self.default_grid)
            return self.program_for(ode, Layout(times=nodes, breaks=layout.breaks))
        program = super().program_for(ode, layout)
        if ode_key is not None and cache.cannot_change(self):
            cache.keep(owner, key, program, alone=ode.has_large_plans)
        return program

    def _assemble(
        self, ode: ODE, times: Sequence[float], query_times: Sequence[float], rows: Sequence[Row]
    ) -> "Plan":
        return Plan(
            tuple(times),
            tuple(query_times),
            tuple(rows),
            self.convergence_order,
            ode.schedule.name,
            ode.schedule.fingerprint,
            green=ode.green().pinned(times) if rows[0].form == "forcing" else None,
        )


@dataclass(frozen=True, repr=False)
class Plan(PlannedSolver):
    """A solver fixed to one grid. Pass it as `solver=`."""

    times: tuple[float, ...]
    """The grid's nodes."""
    query_times: tuple[float, ...]
    """The time that the model receives at each call."""
    rows: tuple[Row, ...]
    convergence_order: int
    schedule: str = "rf"
    fingerprint: tuple[float, ...] = ODE.schedule.fingerprint
    report: Report | None = None
    green: Green | None = None
    """The Green's function of the `LinearODE` whose A the weights hold, if any."""
    breaks: Breaks = NO_BREAKS

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def fixed_steps(self) -> int:
        return self.steps

    @property
    def is_fitted(self) -> bool:
        return self.report is not None

    @property
    def calls(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> Span:
        return self.times[0], self.times[-1]

    def for_any_shape(self) -> "Plan":
        """The same weights without the report, so for any shape, network, guidance and dtype."""
        return replace(self, report=None)

    def check_ode(self, ode: ODE) -> None:
        """Refuse an ODE that the weights were not made for."""
        if self.green is not None and self.green != ode.green():
            raise ValueError(
                "this plan's weights hold another A, or another LinearODE's A(t); make a plan for "
                "this ODE"
            )
        if self.rows:
            ode.check_form(self.rows[0].form)
        ode.choose_span(self.span)
        check_schedule("plan", self.schedule, self.fingerprint, ode)

    def _check_setting(self, ode: ODE) -> None:
        if self.report and (mismatch := self.report.mismatch(ode)):
            raise ValueError(
                f"this plan was fitted to {mismatch}, and may be far worse than the default solver "
                "here; calibrate on runs that cover this one, or insist with plan.for_any_shape()"
            )

    def plan(self, ode: ODE, times: Sequence[float]) -> "Plan":
        return self.plan_for(ode, Layout(times=times))

    def plan_for(self, ode: ODE, layout: Layout) -> "Plan":
        self._check_layout(layout)
        self._check_setting(ode)
        self.check_ode(ode)
        return self

    def program_for(self, ode: ODE, layout: Layout) -> Program:
        self._check_layout(layout)
        self._check_setting(ode)
        if self.green or ode.has_large_plans:  # A may have changed
            self.check_ode(ode)
        key = ode.kind if ode.has_large_plans else ode.cache_key()
        program: Program | None = cache.find(self, key)
        if program is None:
            program = Program(self, ode)
            if key is not None:
                cache.keep(self, key, program)
        return program

    def _check_layout(self, layout: Layout) -> None:
        steps, times, grid, span, breaks = layout
        if breaks.times:
            raise ValueError("a plan has its own grid; pass breaks= to fs.make_plan instead")
        if steps is not None and steps != self.steps:
            raise ValueError(
                f"this plan or distilled model takes {self.steps} steps, not {steps}; "
                "leave steps= out, or make one for that count"
            )
        if span is not None and finite_numbers("span", span) != self.span:
            raise ValueError(f"this plan covers the span {self.span}, not {span}; leave span= out")
        if grid is not None or (times is not None and finite_numbers("times", times) != self.times):
            raise ValueError("a plan has its own grid; leave grid= and times= out")

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain JSON values."""
        return plan_format.encode(self)

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Plan":
        return plan_format.decode(document, Plan)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the plan as JSON. An existing file is kept unless `overwrite` is set."""
        plan_format.save(self.to_dict(), path, overwrite)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        return plan_format.load(path, Plan.from_dict)

    def __repr__(self) -> str:
        return f"<Plan of {self.calls} calls over {self.span} on {self.schedule}>"


def check_schedule(noun: str, name: str, fingerprint: Sequence[float], ode: ODE) -> None:
    if not all(
        math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-7)
        for ours, theirs in zip(fingerprint, ode.schedule.fingerprint, strict=True)
    ):
        raise ValueError(
            f"this {noun} was made for the schedule {name!r}, and the model's "
            f"({ode.schedule.name!r}) differs; make or calibrate a {noun} for this model"
        )


def _in_sequence(ode: ODE, plans: Sequence[Plan], breaks: Breaks) -> Plan:
    """Rows read the tape by lag, so those of a fresh start may follow any others."""
    times, queries = [plans[0].times[0]], []
    for plan in plans:
        low, high = breaks.inside(plan.span)
        times += plan.times[1:]
        queries += [min(max(t, low), high) for t in plan.query_times]
    first, rows = plans[0], [row for plan in plans for row in plan.rows]
    green = first.green and ode.green().pinned(times)
    return replace(
        first,
        times=tuple(times),
        query_times=tuple(queries),
        rows=tuple(rows),
        green=green,
        breaks=breaks,
    )


def run_to_end(stepper: Stepper, ivp: IVP) -> State:
    """Feed a stepper from the ODE's model, and return its final state."""
    model = ivp.ode.model_on(ivp.backend)
    has_callback = ivp.recorder and ivp.recorder.wants_data  # which may change the model
    prepared = None if has_callback else getattr(model, "prepared", None)
    if prepared is None:
        return _feed(stepper, model, ivp)
    with prepared() as model:
        return _feed(stepper, model, ivp)


def _feed(stepper: Stepper, model: Model, ivp: IVP) -> State:
    call, advance, kwargs = ivp.backend.call, stepper.advance, ivp.kwargs
    while not stepper.done:
        advance(call(model, stepper.state, stepper.t, kwargs))
    return stepper.state
