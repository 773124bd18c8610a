"""From a request for timesteps to a timetable: who lays the nodes, and where."""

import math
from typing import NamedTuple

import numpy as np

from flowsolve.checks import whole_number
from flowsolve.plans.grids import Grid
from flowsolve.plans.layout import MAX_STEPS, Layout
from flowsolve.plans.solver import Solver
from flowsolve_torch.models.clock import Dial
from flowsolve_torch.scheduling.families.base import Family, Nodes, Request
from flowsolve_torch.scheduling.habits import CallingPipeline, pipeline_setting
from flowsolve_torch.scheduling.nodes import DISTILLED_STEPS
from flowsolve_torch.scheduling.timetable import Setup, Timetable


class Planner(NamedTuple):
    family: Family
    solver: Solver
    grid: Grid | None

    def count_steps(self, asked: int | None, passed: Nodes | None) -> int:
        if passed is not None:
            if asked not in (None, len(passed) - 1):
                raise ValueError(
                    f"sigmas= or timesteps= gives {len(passed) - 1} steps, not {asked}; "
                    "leave num_inference_steps out"
                )
            asked = len(passed) - 1
        if fixed := self.solver.fixed_steps:
            if asked not in (None, fixed):
                raise ValueError(
                    f"this plan takes {fixed} steps, not {asked}; pass "
                    f"num_inference_steps={fixed}, or calibrate for that count"
                )
            return fixed
        return whole_number("num_inference_steps", asked, 1, MAX_STEPS)

    def timetable(self, request: Request, caller: CallingPipeline) -> Timetable:
        family, solver, config = self.family, self.solver, self.family.config
        family.check(request)
        if solver.fixed_steps:
            self._check_mu(request.mu)
        is_whole = any(
            (config.get("whole_timesteps"), family.has_whole_timesteps, caller.has_whole_timesteps)
        )
        is_inverse, ode = bool(config.get("inverse")), family.ode(request)
        if solver.is_fitted:
            ode.model.flowsolve_setting = pipeline_setting().under(family.project)  # type: ignore[attr-defined]
        if is_inverse and family.init_noise_sigma != 1:
            raise ValueError("an EDM model's pipeline scales its latents, so it cannot be inverted")
        layout, stock = self._layout(request, is_whole or caller.keeps_stock_nodes)
        if layout.times is not None:
            solver = family.on_stock_nodes(solver)
        if (is_whole or is_inverse) and not solver.fixed_steps:
            nodes = layout.nodes(ode, solver.default_grid)
            nodes = _on_whole_timesteps(nodes, family.clock) if is_whole else nodes
            layout, stock = Layout(times=nodes[:: -1 if is_inverse else 1]), None
        plan = solver.plan_for(ode, layout)
        if is_inverse and plan.times[0] < plan.times[-1]:
            raise ValueError("this plan runs from noise to data; leave solver= or inverse= out")
        end = caller.denoising_end
        setup = Setup(
            family,
            ode,
            family.clock_for(request, solver),
            is_whole=is_whole,
            lists_end=family.lists_end or caller.drops_last,
            handover=None if end is None else round(config["num_train_timesteps"] * (1 - end)),
        )
        return Timetable(setup, solver, plan, stock)

    def _layout(self, request: Request, keeps_stock: bool) -> tuple[Layout, Nodes | None]:
        """Where the nodes go; and the stock ones, if others are laid in their place."""
        family, solver, steps = self.family, self.solver, request.steps
        if self.grid is not None or not solver.needs_steps:
            return Layout(steps, grid=self.grid), None
        named = family.named_nodes(request, solver)
        stock = family.respaced(request, named) if named else family.stock_nodes(steps)
        lays_own = named is None
        if solver.prefers_own_grid and request.timesteps is None:
            if steps > DISTILLED_STEPS or solver.is_fitted:
                lays_own = lays_own or family.is_negotiable(request)
            else:  # no model is distilled for a grid that skips the start
                lays_own = lays_own and stock[0] > 0
        if lays_own and not keeps_stock:
            return Layout(steps), stock
        if named and stock is not named and not (keeps_stock or solver.prefers_own_grid):
            return Layout(times=named), stock
        return Layout(times=stock), None

    def _check_mu(self, mu: float | None) -> None:
        config = self.family.config
        made_for = config["plan_mu"]
        if made_for is None and (mu is None or not config.get("use_dynamic_shifting")):
            return
        if isinstance(made_for, list):  # the least and the greatest of several sizes
            made_for = min(max(mu or 0, made_for[0]), made_for[1])
        if mu is None or made_for is None or not math.isclose(mu, made_for, rel_tol=1e-6):
            raise ValueError(
                f"this plan was made for mu={made_for}, not mu={mu}, which follows the image size; "
                f"calibrate at this size, or to use the plan as it is, pass "
                f"solver=plan.for_any_shape() and plan_mu={mu}"
            )


def _on_whole_timesteps(nodes: Nodes, clock: Dial) -> tuple[float, ...]:
    """Each call at its nearest whole timestep. Where two would meet, the earlier gives way."""
    ranks = np.arange(len(nodes) - 1)
    readings = np.rint(clock(np.array(nodes[-2::-1])))
    readings = np.maximum.accumulate(np.maximum(readings, clock.data + 1) - ranks) + ranks
    if clock.noise < clock.data or readings[-1] > clock.noise:
        raise ValueError(f"the model has no {len(ranks)} whole timesteps on this grid; take fewer")
    return *map(clock.time_at, readings[::-1].tolist()), nodes[-1]
