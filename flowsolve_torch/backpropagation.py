"""Let autograd differentiate through the steps of an adaptive solve, in any mode and to any order.

The steps are chosen for the state, and nothing in them controls the derivative's error. So the
solve is repeated with its longest step halved, until the derivative stops changing.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from flowsolve.arrays.host import to_host
from flowsolve.arrays.types import Array, State
from flowsolve.solvers.adaptive.calls import Caller
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.integration import field_for, integrate
from flowsolve.solvers.adaptive.loop import Loop
from flowsolve.solvers.adaptive.method import ExplicitMethod
from flowsolve.solvers.adaptive.problem import Problem
from flowsolve_torch.parameters import graph_leaves

_AGREEMENT = 30
"""Two derivatives agree if they differ by at most this many tolerances."""
_ROUNDOFF_IN_ULPS = 1024
"""They also agree within this much round-off, which the steps add up."""


def solve_through_steps(
    problem: Problem, caller: Caller, x: State, keeps_steps: bool = False
) -> Loop:
    """Solve with a graph, on steps that are halved until the result's derivative stops changing."""

    def evaluate(x: State, t: Value, with_linear_term: bool) -> State:
        output = caller.output(x, t, with_linear_term)
        if not problem.backend.has_values(output):
            raise vmap_error()
        return output

    if not isinstance(problem.method, ExplicitMethod):
        raise scipy_error()
    field = field_for(problem, caller, keep_library=True)
    options = {"max_windows": math.inf if keeps_steps else 0, "may_switch": False}

    caller.evaluate = evaluate
    try:
        loop = integrate(field, x, **options)
        derivative = _some_derivative(loop)
        while derivative is not None:
            previous = derivative
            loop = integrate(field, x, max_step=loop.longest_step() / 2, **options)
            derivative = _some_derivative(loop)
            if derivative is None or _agree(derivative, previous, loop):
                break
    finally:
        caller.evaluate = caller.output
    return loop


def _some_derivative(loop: Loop) -> Array | None:
    """Return the derivatives of a fixed random mix of the results, or None if they have none."""
    backend = loop.problem.backend
    if loop.steps == 0:
        return None
    rng = np.random.default_rng(0)
    mix = 0.0
    for state in loop.reached_states():
        for leaf, tensor in zip(backend.leaves, backend.split(state), strict=True):
            if tensor.requires_grad or _has_tangent(tensor):
                weights = leaf.cast(rng.normal(size=leaf.shape), tensor.dtype)
                mix = mix + (weights * tensor).sum().real
    if not isinstance(mix, Tensor):
        return None

    derivatives = [forward_ad.unpack_dual(mix).tangent] if _has_tangent(mix) else []
    if mix.requires_grad:
        leaves = graph_leaves(mix)
        derivatives += torch.autograd.grad(mix, leaves, retain_graph=True, materialize_grads=True)
    # Under `torch.func.jacfwd` the tangents of all directions lie inside a wrapper.
    unwrapped = [torch.func.debug_unwrap(tensor).reshape(-1).tolist() for tensor in derivatives]
    return np.concatenate([to_host(values) for values in unwrapped])


def _agree(derivative: Array, previous: Array, loop: Loop) -> bool:
    if derivative.shape != previous.shape:
        return False
    roundoff = _ROUNDOFF_IN_ULPS * (2.0**-53 if loop.problem.backend.is_double else 2.0**-24)
    tolerance = max(_AGREEMENT * loop.tolerance.rtol, roundoff)
    # The mix has weights of about 1, so a derivative far under the tolerance counts as zero.
    size = np.linalg.norm(derivative) + loop.tolerance.rtol
    return bool(np.linalg.norm(derivative - previous) <= tolerance * size)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def vmap_error() -> TypeError:
    """Return the error for an adaptive solve under `torch.vmap`."""
    return TypeError(
        "in torch, an adaptive solver reads its errors on the host, so it cannot run under vmap; "
        "use per_sample=True for a batch, or set steps="
    )


def scipy_error() -> ValueError:
    """Return the error for a gradient through one of SciPy's solvers, without `adjoint=`."""
    return ValueError(
        "SciPy's solvers record no gradient; use adjoint= or another solver, or solve under "
        "torch.no_grad()"
    )
