"""Gradients of a solution with respect to the times at which it starts and ends.

Moving the end by d adds d x' to the result, and moving the start by d takes d x' from the first
state. Both terms are added with a shift d that is zero, but carries the gradient of the time.
"""

from typing import Any

from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient


def movable_ends(span: Any, backend: Backend) -> tuple[Any, dict[int, Array]]:
    """The span without gradients, and the shift of each end that has one."""
    ends = span if isinstance(span, list | tuple) else [span]
    if backend.library == "numpy" or not any(map(wants_gradient, ends)):
        return span, {}
    ends = list(span)
    shifts = {i: shift_of(t, backend) for i, t in enumerate(ends) if wants_gradient(t)}
    return [backend.detach(t) if i in shifts else t for i, t in enumerate(ends)], shifts


def shift_of(value: Array, backend: Backend) -> Array:
    shift = (value - backend.detach(value)).reshape(())
    if getattr(shift, "requires_grad", False):
        shift.register_hook(_refuse_second_derivative)
    return shift


def moved(backend: Backend, x: State, shift: Array, velocity: State) -> State:
    arrays = zip(backend.leaves, backend.split(x), backend.split(velocity), strict=True)
    return backend.join(
        [array + leaf.cast(shift, leaf.working) * leaf.detach(v) for leaf, array, v in arrays]
    )


def _refuse_second_derivative(gradient: Array) -> None:
    if gradient is not None and gradient.requires_grad:
        raise RuntimeError(
            "span and an event's time have first derivatives only; leave out create_graph"
        )
