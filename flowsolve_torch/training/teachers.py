"""A given model as a teacher: its flow, what identifies it, and its student."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.records import record_of
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve_torch.models.clock import FORWARD
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.models.wrapping import wrap
from flowsolve_torch.training.fingerprints import sketch
from flowsolve_torch.training.inputs import Conditions
from flowsolve_torch.training.models import digest_weights, set_record
from flowsolve_torch.training.optimizers import trainable
from flowsolve_torch.training.targets import Target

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
        "teacher's weights": None if net is None else digest_weights(net),
        "teacher's output": sketch(*(flow.velocity(x, t, **conditions) for t in (0.2, 0.5, 0.8))),
    }


def copy_to_train(teacher: Teacher, student: nn.Module | None) -> nn.Module:
    """A copy of the student, or else of the teacher's own network, with no record."""
    if student is None:
        flow = as_flow(teacher)
        student = network_of(flow)
        is_plain = Target(None, flow.schedule, flow.prediction).is_plain
        is_known = is_plain or "prediction" in record_of(student)
        if student is None or not is_known or getattr(flow.model, "clock", None) != FORWARD:
            raise ValueError(
                "this teacher is not a network that predicts the rectified flow's velocity from t "
                "in [0, 1], so it cannot be its own student; pass a network as student="
            )
    if not isinstance(student, nn.Module):
        raise TypeError(f"student must be an nn.Module, not {student!r}")
    net = copy.deepcopy(student)
    if not any(weight.requires_grad for weight in net.parameters()):
        net.requires_grad_(True)  # a teacher is often frozen whole
    set_record(net, {})
    trainable(net)
    return net
