"""A model in any form as a flow to solve: a network, a `FlowODE` or a velocity function."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import layers_of, metadata_of
from flowsolve.equations.ode import ODE, as_ode
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve_torch.models.built_in import built_in
from flowsolve_torch.models.mlp import MLP
from flowsolve_torch.models.placement import HALF_DTYPES, Placement
from flowsolve_torch.models.wrap import Function, WrappedNetwork, wrap
from flowsolve_torch.training.inputs import Conditions

Teacher = nn.Module | ODE | Callable[..., Tensor]
SolverLike = str | Solver | Plan | None


def as_flow(model: Teacher) -> ODE:
    """Return the model's ODE. A bare network is wrapped, so that it runs in eval mode."""
    if isinstance(model, nn.Module):
        return wrap(model)
    # A trained network may stand behind `partial`, for example.
    if metadata_of(model).keys() & {"clip", "convention", "flow_map"}:
        return wrap(cast(Callable[..., Tensor], model))
    if "prediction" in metadata_of(model):
        return FlowODE(cast(Callable[..., Tensor], model))

    flow = as_ode(model)
    if isinstance(flow.model, nn.Module):
        project = getattr(flow, "project", None)
        return wrap(flow.model, schedule=flow.schedule, prediction=flow.prediction, project=project)
    return flow


def network_of(flow: ODE) -> nn.Module | None:
    """Return the network of a wrapped flow, and None for a function."""
    if isinstance(flow.model, WrappedNetwork) and not isinstance(flow.model.net, Function):
        return flow.model.owner
    return None


def input_placement(flow: ODE) -> Placement | None:
    """Return the device and the dtype of a flow's network, and None for a plain function."""
    model = layers_of(flow.model)[0]  # which looks through `partial` and bound methods
    if isinstance(model, nn.Module):
        model = wrap(model).model
    if not isinstance(model, WrappedNetwork):
        return None
    if isinstance(model.net, Function) and model.net.network is None:
        return None
    return model.placement()


def input_device(flow: ODE) -> torch.device | None:
    """Return the device on which a flow's network computes, and None for a plain function."""
    placement = input_placement(flow)
    return None if placement is None else placement.device


def known_shape(flow: ODE) -> list[int] | None:
    """Return the shape of the samples that a flow's network was trained on, if it is known."""
    shape = metadata_of(flow.model).get("shape")
    network = built_in(network_of(flow))
    if shape is None and isinstance(network, MLP):
        return [network.dim]  # it flattens its samples, so it learns the same in any shape
    return shape


def network_kwargs(
    conditions: Conditions, kwargs: Conditions, placement: Placement | None, samples: int
) -> dict[str, Any]:
    """Return a batch's conditions and the `kwargs` of all batches, as a network takes them.

    Tensors in `kwargs` go to the network's device, and one of a single row is repeated for each
    sample. Conditions are stored in float32, and are cast for a network in half precision.
    """
    repeated = sorted(conditions.keys() & kwargs.keys())
    if repeated:
        raise ValueError(f"{repeated} stand in both conditions= and kwargs=; leave them out of one")
    half_dtype = placement.dtype if placement and placement.dtype in HALF_DTYPES else None

    def place_kwarg(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if placement is not None:
            value = value.to(placement.device)
        return value.expand(samples, *value.shape[1:]) if _is_single_row(value) else value

    def cast_condition(value: object) -> object:
        if half_dtype and isinstance(value, Tensor) and value.is_floating_point():
            return value.to(half_dtype)
        return value

    placed = trees.map_leaves(place_kwarg, dict(kwargs))
    return {**placed, **trees.map_leaves(cast_condition, dict(conditions))}


def sharing(flow: ODE, kwargs: Conditions) -> ODE:
    """Return the flow, whose guidance now knows which `kwargs` have no row for each sample."""
    if not kwargs or not isinstance(flow.model, WrappedNetwork):
        return flow

    leaves = {
        path: value
        for name, nest in kwargs.items()
        for path, value in trees.named_leaves(nest, name).items()
    }
    shared = [
        path
        for path, value in leaves.items()
        if isinstance(value, Tensor) and not _is_single_row(value)
    ]
    model = copy.copy(flow.model)
    model.guidance = copy.copy(model.guidance)
    model.guidance.shared += tuple(shared)
    flow = copy.copy(flow)
    flow.model = model
    return flow


def _is_single_row(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and len(tensor) == 1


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
