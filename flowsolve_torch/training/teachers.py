"""Running a given model's flow: for pairs, and for measurements."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flowsolve.ode import ODE, as_ode
from flowsolve.plan import Plan
from flowsolve.planning import choose_solver
from flowsolve.solvers.integrators import Adaptive
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.models.wrapping import wrap
from flowsolve_torch.training.models import weights_of
from flowsolve_torch.training.storage import digest, sketch


def as_flow(model: Any) -> ODE:
    """The model's ODE. A bare network is wrapped, so that it runs in eval mode."""
    flow = as_ode(model)
    if isinstance(flow.model, nn.Module):
        return wrap(flow.model, schedule=flow.schedule, prediction=flow.prediction)
    return flow


def network_of(flow: ODE) -> nn.Module | None:
    return flow.model.net if isinstance(flow.model, WrappedNetwork) else None


def solver_options(flow: ODE, solver: Any, steps: int | None, default: int) -> dict[str, Any]:
    """Arguments for `solve`. Plans and adaptive solvers know their own steps."""
    if steps is None and not isinstance(choose_solver(flow, solver), Plan | Adaptive):
        steps = default
    return {"solver": solver, "steps": steps}


@torch.no_grad()
def describe(flow: ODE, x: Tensor, conditions: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that tell one teacher from another: its weights, and what it does at x."""
    net = network_of(flow)
    return {
        "teacher's weights": None if net is None else digest([weights_of(net)]),
        "teacher's output": sketch(*(flow.velocity(x, t, **conditions) for t in (0.2, 0.5, 0.8))),
    }
