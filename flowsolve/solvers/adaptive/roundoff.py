"""Telling that a model computes in half precision, which no tolerance should try to beat."""

import math
from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np

from flowsolve.arrays.aliases import Array, DType, Model, Span, State
from flowsolve.arrays.backends import Backend
from flowsolve.equations.settings import HALF_ROUNDOFFS, roundoff_of
from flowsolve.solvers.adaptive.calls import Call

if TYPE_CHECKING:
    from flowsolve.solvers.adaptive.course import Course

_ENOUGH_VALUES = 8
"""So many different values with few bits are no accident."""


def find_roundoff(course: "Course", opening: Call, span: Span) -> Generator[Call, None, float]:
    """The relative round-off of a model in half precision, and else 0.

    The state's dtype tells, or the output's, or the model itself. An output that was widened
    still shows its few bits. As round numbers do so too, a call at an odd place has to agree, in
    entries that are not constants.
    """
    backend = course.backend
    if known := course.known_roundoff or model_roundoff(
        course.ivp.ode.model, backend, opening.output
    ):
        return known
    first = leading_values(backend, opening.output)
    if not (seen := visible_roundoff(first)):
        return 0.0
    nearby = backend.combine(((0, 1 + math.pi / 1e2),), [opening.x])
    yield (probe := course.caller.ask(nearby, span[0] + math.e / 1e2 * (span[1] - span[0])))
    second = leading_values(backend, probe.output)
    return min(seen, visible_roundoff(second[second != first]))


def model_roundoff(model: Model, backend: Backend, output: State) -> float:
    """What the dtypes tell."""
    dtypes = {getattr(each, "dtype", None) for each in (*backend.leaves, *backend.split(output))}
    dtypes.add(getattr(model, "compute_dtype", None) or _matrix_dtype(model, backend))
    return roundoff_of(dtypes)


def _matrix_dtype(model: Model, backend: Backend) -> DType:
    """That in which a torch module multiplies by its largest matrix."""
    if backend.library != "torch" or not isinstance(model, backend.xp.nn.Module):
        return None
    torch, matrices = backend.xp, [each for each in model.parameters() if each.ndim > 1]
    if (largest := max(matrices, key=torch.numel, default=None)) is None:
        return None
    is_cast = largest.dtype is torch.float32 and torch.is_autocast_enabled(largest.device.type)
    return torch.get_autocast_dtype(largest.device.type) if is_cast else largest.dtype


def leading_values(backend: Backend, output: State) -> Array:
    """A few hundred values of an output, for `visible_roundoff`."""
    leaf, array = backend.leaves[0], backend.split(backend.accept(output))[0]
    if math.prod(leaf.shape) < _ENOUGH_VALUES:
        return np.empty(0)
    return np.real(leaf.xp.reshape(leaf.detach(array), (-1,))[:256].tolist())


def visible_roundoff(values: Array) -> float:
    """What the few bits of widened values tell."""
    if len(values) < _ENOUGH_VALUES or (values == values.round()).all():
        return 0.0
    mantissas = np.frexp(values)[0]
    unit = next((unit for unit in HALF_ROUNDOFFS.values() if not (mantissas % unit).any()), 0.0)
    return unit if unit and len(np.unique(values)) >= _ENOUGH_VALUES else 0.0
