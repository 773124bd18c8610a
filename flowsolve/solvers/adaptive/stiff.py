"""SciPy's methods for stiff problems, on a flat copy of the state in float64."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, Span, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import to_host, wants_gradient
from flowsolve.solvers.adaptive.base import Adaptive
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece

_MAX_VALUES = 5000


@dataclass(frozen=True)
class Stiff(Adaptive):
    method: str
    """A class in `scipy.integrate`."""
    convergence_order: int

    def check(self, backend: Backend) -> None:
        if (size := math.prod(backend.shape)) > _MAX_VALUES:
            raise ValueError(
                f"{self.method} builds a dense Jacobian, for up to {_MAX_VALUES:,} values, and "
                f"this state has {size:,}; solve the samples one by one, or use a LinearODE"
            )

    def default_atol(self, rtol: float, values: int) -> float:
        return rtol / 100

    def march(self, course: Course, x: State, slope: State, span: Span) -> Iterator[Piece]:
        """SciPy cannot reject a step on which the model gives NaN, so starts again before it."""
        (t, end), first_step = span, course.settings.first_step
        while t != end:
            try:
                for piece in self._steps(course, x, slope, (t, end), first_step):
                    t, x = piece.t, piece.x
                    yield piece
            except _OutsideDomain as error:
                first_step = course.shorter(abs(error.args[0] - t), *error.args)

    def _steps(
        self, course: Course, x: State, slope: State, span: Span, first_step: float | None
    ) -> Iterator[Piece]:
        caller, settings, flat = course.caller, course.settings, _Flat(course.backend)

        def f(t: float, y: Array) -> Array:
            velocity = caller.velocity(flat.state(y), float(t))
            if not np.isfinite(output := flat.vector(velocity)).all():
                raise _OutsideDomain(float(t), velocity)
            return output

        atol = flat.tolerances(course.tolerance.atols)
        options: dict[str, Any] = {"rtol": max(course.tolerance.rtol, 3e-14), "atol": atol}
        if not course.backend.is_double:  # SciPy's own differences are too fine for float32
            options["jac"] = partial(_jacobian, f, atol / options["rtol"])
        if first_step:
            options["first_step"] = min(first_step, abs(span[1] - span[0]))
        solver = resolve_name(f"scipy.integrate:{self.method}")(
            f, span[0], flat.vector(x), span[1], max_step=settings.max_step, **options
        )
        is_watched = settings.dense or settings.event or course.ahead
        while solver.status == "running":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "lsoda")  # the error below says it
                solver.step()
            if solver.status == "failed" or solver.t == solver.t_old:
                raise caller.stalled(solver.t, slope)
            curve = solver.dense_output() if is_watched else None
            yield Piece(float(solver.t), flat.state(solver.y), partial(flat.state_on, curve))


class _OutsideDomain(Exception):
    """The model's output is not finite. It holds the time and that output."""


def _jacobian(f: Any, floor: Array, t: float, y: Array) -> Array:
    from scipy.optimize import approx_fprime

    return np.atleast_2d(approx_fprime(y, partial(f, t), 3e-4 * (abs(y) + floor)))


class _Flat:
    """A state as one real vector. A complex entry takes two places."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._leaves = backend, backend.leaves
        sizes = [math.prod(leaf.shape) * (1 + leaf.is_complex) for leaf in self._leaves]
        self._ends = np.cumsum(sizes)[:-1]

    def vector(self, x: State) -> Array:
        arrays = self._backend.split(x)
        if any(map(wants_gradient, arrays)):
            raise ValueError(
                "SciPy's solvers record no gradient; use adjoint= or another solver, "
                "or solve under torch.no_grad()"
            )
        return np.concatenate([to_host(array).ravel().view(float) for array in arrays])

    def tolerances(self, atols: Any) -> Array:
        return np.concatenate(
            [
                np.broadcast_to(atol, leaf.shape).repeat(1 + leaf.is_complex)
                for leaf, atol in zip(self._leaves, atols, strict=True)
            ]
        )

    def state(self, y: Array) -> State:
        parts = zip(self._leaves, np.split(np.array(y), self._ends), strict=True)
        return self._backend.join(
            [
                leaf.accept((part.view(complex) if leaf.is_complex else part).reshape(leaf.shape))
                for leaf, part in parts
            ]
        )

    def state_on(self, curve: Any, t: float) -> State:
        return self.state(curve(t))
