"""Gradients of a solution with respect to the times at which it starts and ends.

Moving the end by d adds d x' to the result, and moving the start by d takes d x' from the first
state. Both terms are added with a shift d that is zero, but carries the gradient of the time.
"""

from functools import partial
from typing import Any

from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient

_FIRST_ONLY = "span and an event's time have first derivatives only"


def movable_ends(span: Any, backend: Backend) -> tuple[Any, dict[int, Array]]:
    """The span without gradients, and the shift of each end that has one."""
    ends = span if isinstance(span, list | tuple) else [span]
    if backend.library == "numpy" or not any(map(wants_gradient, ends)):
        return span, {}
    ends = list(span)
    shifts = {i: shift_of(t, backend) for i, t in enumerate(ends) if wants_gradient(t)}
    return [backend.detach(t) if i in shifts else t for i, t in enumerate(ends)], shifts


def shift_of(value: Array, backend: Backend) -> Array:
    if _is_traced_twice(value, backend):
        raise RuntimeError(_FIRST_ONLY)
    shift = (value - backend.detach(value)).reshape(())
    if getattr(shift, "requires_grad", False):
        shift.register_hook(partial(_guarded, value))
    return shift


def moved(backend: Backend, x: State, shift: Array, velocity: State) -> State:
    arrays = zip(backend.leaves, backend.split(x), backend.split(velocity), strict=True)
    return backend.join([array + leaf.cast(shift, leaf.working) * v for leaf, array, v in arrays])


def _is_traced_twice(value: Array, backend: Backend) -> bool:
    if backend.library != "torch":
        return wants_gradient(getattr(value, "primal", None))
    # Each torch.func transform adds one wrapper.
    unwrap = partial(backend.xp.func.debug_unwrap, recurse=False)
    inner = unwrap(value)
    return unwrap(inner) is not inner


def _guarded(value: Array, gradient: Array) -> Array:
    """Under `create_graph`, a gradient that refuses to be differentiated by way of `value`."""
    if gradient is None or not (zero := 0 * value.reshape(())).requires_grad:
        return gradient
    zero.register_hook(_refuse)
    return gradient + zero


def _refuse(_: Array) -> None:
    raise RuntimeError(_FIRST_ONLY)
