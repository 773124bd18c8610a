"""Running a given model's flow: for pairs, and for measurements."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.records import record_of
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.models.wrapping import wrap
from flowsolve_torch.training.fingerprints import digest, sketch
from flowsolve_torch.training.inputs import Conditions
from flowsolve_torch.training.models import weights_of

Teacher = nn.Module | ODE | Callable[..., Tensor]
SolverLike = str | Solver | Plan | None


def as_flow(model: Teacher) -> ODE:
    """The model's ODE. A bare network is wrapped, so that it runs in eval mode."""
    if isinstance(model, nn.Module):
        return wrap(model)
    if "prediction" in record_of(model):  # a network behind `partial`, say
        return FlowODE(cast(Callable[..., Tensor], model))
    flow = as_ode(model)
    if isinstance(flow.model, nn.Module):
        project = getattr(flow, "project", None)
        return wrap(flow.model, schedule=flow.schedule, prediction=flow.prediction, project=project)
    return flow


def network_of(flow: ODE) -> nn.Module | None:
    return flow.model.net if isinstance(flow.model, WrappedNetwork) else None


def uncond_of(flow: ODE) -> Conditions:
    return flow.model.guidance.uncond if isinstance(flow.model, WrappedNetwork) else {}


def solver_options(
    flow: ODE, solver: SolverLike, steps: int | None, default: int
) -> dict[str, Any]:
    """Arguments for `solve`. Plans and adaptive solvers know their own steps."""
    if steps is None and choose_solver(flow, solver).needs_steps:
        steps = default
    return {"solver": solver, "steps": steps}


@torch.no_grad()
def describe(flow: ODE, x: Tensor, conditions: Conditions) -> dict[str, object]:
    """Settings that tell one teacher from another: its weights, and what it does at x."""
    net = network_of(flow)
    return {
        "teacher's weights": None if net is None else digest([weights_of(net)]),
        "teacher's output": sketch(*(flow.velocity(x, t, **conditions) for t in (0.2, 0.5, 0.8))),
    }
