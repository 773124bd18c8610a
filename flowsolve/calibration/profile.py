"""A profile: what calibration learnt about a model, which makes a plan for any budget."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from flowsolve.arrays.host import untraced
from flowsolve.calibration import profile_format
from flowsolve.calibration.checking import ProfileReport
from flowsolve.calibration.fitting import Task
from flowsolve.calibration.forecasts import bearable_roundoff, error_of
from flowsolve.calibration.surrogate import Surrogate
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE
from flowsolve.plans import plan_format
from flowsolve.plans.grids import Grid
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan, PlannedSolver, check_schedule
from flowsolve.plans.program import Program
from flowsolve.plans.report import Scope
from flowsolve.solvers.default import Default
from flowsolve.solvers.default.flows import FlowRule

_FEWEST_CALLS = 3
_MOST_PLANS = 256
_MOST_LEVERAGE = 20
"""Over a long imposed step, a fit extrapolates with weights that suit only its own samples."""


@dataclass(frozen=True, eq=False, repr=False)
class Profile(PlannedSolver):
    """A solver for one model, from `calibrate`. It plans any count with no model call.

    Wherever it has no evidence of a gain, its plan is the default solver's.
    """

    surrogate: Surrogate
    scale: float
    caution: float
    """The price of straying from the path: high if real runs fell short of their forecasts."""
    roundoff: float
    """That of the runs, in half precision, and else 0. Each plan bears at least as much."""
    history: int
    most_calls: int
    """Half the reference's. Beyond it, the reference is too near the default to teach anything."""
    schedule: str
    fingerprint: tuple[float, ...]
    report: ProfileReport
    _plans: dict[object, Plan] = field(default_factory=dict, init=False)

    convergence_order = 2
    prefers_own_grid = True

    @property
    def is_fitted(self) -> bool:
        return True

    def default_grid(self, ode: ODE) -> Grid:
        return Default().default_grid(ode)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        return self.plan_for(ode, Layout(times=times))

    def plan_for(self, ode: ODE, layout: Layout) -> Plan:
        with untraced():
            check_schedule("profile", self.schedule, self.fingerprint, ode)
            if ode.kind == "linear":
                raise ValueError("a profile is for a flow; leave solver= out for a LinearODE")
            if layout.grid is not None and not layout.breaks.times:
                layout = Layout(times=layout.nodes(ode, self.default_grid))
            key = ode.cache_key(), layout.normalised(ode)
            if key not in self._plans:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[key] = self._checked_plan(ode, layout) or Default().plan_for(
                    ode, layout
                )
            plan = self._plans[key]
            if mismatch := (plan.report or self.report).mismatch(ode):
                warnings.warn(
                    f"this profile was fitted to {mismatch}, so the default solver is used; "
                    "calibrate on runs that cover this one",
                    stacklevel=2,
                )
                return Default().plan_for(ode, layout)
            return plan

    def program_for(self, ode: ODE, layout: Layout) -> Program:
        if layout.single_node(ode):
            return Default().program_for(ode, layout)
        return self.plan_for(ode, layout).program_for(ode, Layout())

    def _checked_plan(self, ode: ODE, layout: Layout) -> Plan | None:
        nodes = layout.nodes(ode, self.default_grid)
        checks, is_to_data = self.report.around(len(nodes) - 1), 0 <= nodes[0] < nodes[-1] == 1
        if layout.breaks.times or not (is_to_data and all(check.passed for check in checks)):
            return None
        if not (plan := self.fitted_plan(ode, layout)):
            return None
        bearable = bearable_roundoff(plan, seed_plan(ode, self.scale, layout), self.surrogate, ode)
        report = checks[0].fill(self.report).with_max_roundoff(max(bearable, self.roundoff))
        return replace(plan, report=report)

    def fitted_plan(self, ode: ODE, layout: Layout) -> Plan | None:
        """None if the runs say nothing of this layout, or promise no gain on it."""
        seed, path = seed_plan(ode, self.scale, layout), self.surrogate.path
        start, is_on_path = seed.times[0], seed.query_times[-1] <= path.times[-1]
        if not (is_on_path and _FEWEST_CALLS <= seed.calls <= self.most_calls):
            return None
        task = Task.near_path(self.surrogate, self.history, seed.query_times, self.caution)
        if start > path.times[0]:
            task = replace(task, start=path.at(path.position(start))[0], pinned=1)
        if is_imposed := layout.times is not None:
            task = replace(task, pinned=seed.calls)
        draft = task.search(steps=10)
        while is_imposed and draft.leverage > _MOST_LEVERAGE and task.history > 1:
            task = replace(task, history=task.history // 2)
            draft = task.search(steps=10)
        if not draft.cost < error_of(seed, self.surrogate):
            return None
        return draft.plan(seed, keep_times=is_imposed)

    def for_any_shape(self) -> "Profile":
        """The same profile, for any shape of sample, network, guidance and precision."""
        return replace(self, roundoff=1.0, report=replace(self.report, scope=Scope((0, 2**62))))

    def to_dict(self) -> dict[str, Any]:
        """The profile as plain JSON values."""
        return profile_format.encode(self)

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Profile":
        return profile_format.decode(document, Profile)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the profile as JSON. An existing file is kept unless `overwrite` is set."""
        plan_format.save(self.to_dict(), path, overwrite)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Profile":
        return plan_format.load(path, Profile.from_dict)

    def __repr__(self) -> str:
        return f"<Profile of {self.report.model} on {self.schedule}>"


def fitted_from_dict(document: Mapping[str, Any]) -> Plan | Profile:
    """Whichever of the two the document holds."""
    is_profile = isinstance(document, Mapping) and document.get("format") == profile_format.FORMAT
    return (Profile if is_profile else Plan).from_dict(document)


def seed_plan(ode: ODE, scale: float, layout: Layout) -> Plan:
    """The flow rule's plan, also for a bare callable, whose default is a plain ODE's."""
    flow = cast(FlowODE, ode) if ode.kind == "flow" else FlowODE(ode.model)
    return FlowRule().plan_for(flow.with_shift(scale), layout)
