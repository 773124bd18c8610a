"""Gradients of a solution with respect to the ends of its span.

Moving the end by d adds d x' to the result, and moving the start by d takes d x' from the first
state. Both terms are added with d = t - t.detach(), which is zero but carries the gradient.
"""

from typing import Any

from flowsolve.arrays.aliases import Array, Field, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient
from flowsolve.equations.base import ODE


class MovableEnds:
    """Takes a span whose ends may need gradients. `span` is the same span without them."""

    def __init__(self, span: Any, backend: Backend) -> None:
        self.span, self._backend = span, backend
        self._shifts: dict[int, Array] = {}
        ends = span if isinstance(span, list | tuple) else [span]
        if backend.library == "torch" and any(map(wants_gradient, ends)):
            ends = list(span)
            self.span = [t.detach() if wants_gradient(t) else t for t in ends]
            self._shifts = {i: _shift(t) for i, t in enumerate(ends) if wants_gradient(t)}

    def check(self, ode: ODE, span: tuple[float, float]) -> None:
        for t in (span[index] for index in self._shifts):
            if not ode.conversion("velocity", t):
                raise ValueError(
                    f"span cannot get a gradient at t = {t}, where this flow is singular; "
                    "detach that end"
                )

    def at_start(self, field: Field, x: State, t: float) -> State:
        return x - self._moved(0, field, x, t) if 0 in self._shifts else x

    def at_end(self, field: Field, x: State, t: float) -> State:
        return x + self._moved(1, field, x, t) if 1 in self._shifts else x

    def _moved(self, end: int, field: Field, x: State, t: float) -> State:
        slopes, shift = self._backend.split(field(x, t)), self._shifts[end]
        return self._backend.join([shift.to(slope) * slope.detach() for slope in slopes])

    @property
    def calls(self) -> int:
        return len(self._shifts)


def _shift(t: Array) -> Array:
    shift = (t - t.detach()).reshape(())
    if shift.requires_grad:
        shift.register_hook(_refuse_second_derivative)
    return shift


def _refuse_second_derivative(gradient: Array) -> None:
    if gradient is not None and gradient.requires_grad:
        raise RuntimeError("span has first derivatives only; leave out create_graph, or detach it")
