"""A model in any form as a flow to solve: a network, a `FlowODE` or a velocity function."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import layers_of, metadata_of
from flowsolve.equations.ode import ODE, as_ode
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve_torch.models.wrap import WrappedNetwork, wrap
from flowsolve_torch.training.inputs import Conditions

Teacher = nn.Module | ODE | Callable[..., Tensor]
SolverLike = str | Solver | Plan | None


def as_flow(model: Teacher) -> ODE:
    """Return the model's ODE. A bare network is wrapped, so that it runs in eval mode."""
    if isinstance(model, nn.Module):
        return wrap(model)
    if "prediction" in metadata_of(model):  # a trained network behind `partial`, for example
        return FlowODE(cast(Callable[..., Tensor], model))

    flow = as_ode(model)
    if isinstance(flow.model, nn.Module):
        project = getattr(flow, "project", None)
        return wrap(flow.model, schedule=flow.schedule, prediction=flow.prediction, project=project)
    return flow


def network_of(flow: ODE) -> nn.Module | None:
    """Return the network of a wrapped flow, and None for a function."""
    return flow.model.net if isinstance(flow.model, WrappedNetwork) else None


def input_device(flow: ODE) -> torch.device | None:
    """Return the device on which a flow's network computes, and None for a plain function."""
    model = layers_of(flow.model)[0]  # which looks through `partial` and bound methods
    if isinstance(model, nn.Module):
        model = wrap(model).model
    return model.device if isinstance(model, WrappedNetwork) else None


def uncond_of(flow: ODE) -> Conditions:
    """Return the null conditions of a wrapped flow, which may be empty."""
    return flow.model.guidance.uncond if isinstance(flow.model, WrappedNetwork) else {}


def solver_options(
    flow: ODE, solver: SolverLike, steps: int | None, default: int
) -> dict[str, Any]:
    """Return `solver` and `steps` for `solve`, with `default` steps if the solver needs a count."""
    if steps is None and choose_solver(flow, solver).needs_steps:
        steps = default
    return {"solver": solver, "steps": steps}
