"""torchdiffeq's adaptive solvers, step by step, and held to each sample's error.

`odeint` hands out no steps, so this drives its solver classes, which are private to it.
"""

import math
from collections.abc import Iterator
from functools import cache, cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchdiffeq._impl.interp import _interp_evaluate
from torchdiffeq._impl.odeint import SOLVERS
from torchdiffeq._impl.rk_common import _runge_kutta_step

from flowsolve.arrays.aliases import Array, Span, State
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece
from flowsolve_torch.packing import Packing


def march(method: str, course: Course, x: State, slope: State, span: Span) -> Iterator[Piece]:
    backend, settings, packing = course.backend, course.settings, Packing(course.backend)
    start = packing.pack(x)
    function = _Function(course, packing, span, slope)
    dtype = backend.widest_float if backend.library == "torch" else torch.float64
    times = torch.tensor(list(map(function.reading, span)), dtype=dtype, device=start.device)
    solver = SOLVERS[method](
        func=function,
        y0=start,
        rtol=course.tolerance.rtol,
        atol=_atol(course, packing, start),
        norm=partial(_worst_array, packing) if packing.is_flat else _worst_sample,
        first_step=settings.first_step,
        step_t=times[1:],
        dtype=dtype,
    )
    solver._before_integrate(times)
    # torchdiffeq's quartic suits dopri5 alone. It cannot follow the long steps of dopri8, and for
    # the others it passes through a midpoint that is only as good as Euler's.
    has_long_steps = method == "dopri8"
    state, t, goal = solver.rk_state, span[0], span[1]
    (reading, last), max_step = times.tolist(), math.inf
    while t != span[1]:
        if has_long_steps:
            goal = min([span[1], *course.ahead[-1:]], key=function.reading)
            solver.step_t = times.new_tensor([function.reading(goal)])
            last = solver.step_t.item()
        if max_step != course.max_step:
            solver.max_step = times.new_tensor(max_step := course.max_step)
        before = state
        try:
            state = solver._adaptive_step(state)
        except AssertionError as error:
            if not str(error).startswith(("underflow in dt", "non-finite values in state")):
                raise
            raise course.caller.stalled(*function.latest) from error
        if state.y1 is not before.y1:
            reading = state.t1.item()
            t = goal if reading >= last else function.time(reading)
            hermite = _Hermite(solver, before, state, 3 if has_long_steps else 1)
            curve = partial(_quartic, state) if method == "dopri5" else hermite
            if has_long_steps and settings.dense:
                curve(reading)  # its calls are made now, as the model may change after the solve
            yield Piece(t, packing.unpack(state.y1), partial(function.state_at, curve))
        elif math.isnan(state.dt.item()):  # torchdiffeq gives up where a shorter step may do
            failed = min(before.dt.item(), last - reading)
            state = state._replace(dt=times.new_tensor(course.shorter(failed, *function.latest)))


def _quartic(state: Any, reading: float) -> Any:
    time = state.t1.new_tensor(reading).clamp(state.t0, state.t1)
    return _interp_evaluate(state.interp_coeff, state.t0, state.t1, time)


class _Hermite:
    """The polynomial through x and x' on the edges of a step's parts. Inner ones take a step."""

    def __init__(self, solver: Any, before: Any, after: Any, parts: int) -> None:
        self._solver, self._before, self._after, self._parts = solver, before, after, parts

    @cached_property
    def _known(self) -> list[Tensor]:
        solver, start, length = self._solver, self._after.t0, self._after.t1 - self._after.t0
        first, last = ((each.y1, each.f1) for each in (self._before, self._after))
        inner = [
            _runge_kutta_step(solver.func, *first, start, h, start + h, solver.tableau)[:2]
            for h in (length * i / self._parts for i in range(1, self._parts))
        ]
        states, slopes = zip(first, *inner, last, strict=True)
        return [*states, *[length.item() * slope for slope in slopes]]

    def __call__(self, reading: float) -> Any:
        start, end = self._after.t0.item(), self._after.t1.item()
        powers = ((reading - start) / (end - start)) ** np.arange(len(self._known))
        weights = (powers @ _hermite_basis(self._parts)).tolist()
        return sum(weight * known for weight, known in zip(weights, self._known, strict=True))


@cache
def _hermite_basis(parts: int) -> Array:
    powers, edges = np.arange(2 * parts + 2), np.linspace(0, 1, parts + 1)[:, None]
    return np.linalg.inv(np.vstack([edges**powers, powers * edges ** np.maximum(powers - 1, 0)]))


class _Function:
    """The velocity as torchdiffeq calls it.

    Its clock always rises. It is rounded to the state's dtype, so it counts from the point of the
    span that is nearest to zero.
    """

    def __init__(self, course: Course, packing: Packing, span: Span, slope: State) -> None:
        self._caller, self._packing = course.caller, packing
        self._origin = min(max(0.0, min(span)), max(span))
        self._sign = 1 if span[1] > span[0] else -1
        self.latest: tuple[float, State] = span[0], slope
        self._is_first = True

    def reading(self, t: float) -> float:
        return self._sign * (t - self._origin)

    def time(self, reading: float) -> float:
        return self._origin + self._sign * reading

    def __call__(self, reading: Tensor, y: Tensor, perturb: object = None) -> Tensor:
        if self._is_first:  # the course has made that call
            self._is_first = False
        else:
            t = self._origin + self._sign * reading.item().real
            self.latest = t, self._caller.velocity(self._packing.unpack(y), t)
        velocity = self._packing.pack(self.latest[1])
        return velocity if self._sign > 0 else -velocity

    def state_at(self, curve: Any, t: float) -> State:
        return self._packing.unpack(curve(self.reading(t)))

    def callback_step(self, *_: Tensor) -> None:
        """torchdiffeq's solvers expect these three."""

    callback_accept_step = callback_reject_step = callback_step


def _atol(course: Course, packing: Packing, start: Tensor) -> Tensor | float:
    """A number leaves the error estimate in the state's dtype."""
    atols, leaves = course.tolerance.atols, course.backend.leaves
    if all(type(atol) is float and atol == atols[0] for atol in atols):
        return float(atols[0])
    each = [torch.as_tensor(atol, dtype=start.real.dtype, device=start.device) for atol in atols]
    if not packing.is_flat:
        return each[0]
    return torch.cat([a.expand(leaf.shape).flatten() for a, leaf in zip(each, leaves, strict=True)])


def _worst_sample(error: Tensor) -> Tensor:
    """The largest RMS along the first axis, so that easy samples cannot hide a hard one."""
    rows = error.detach().reshape(error.shape[0] if error.ndim else 1, -1)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.max().mul_(rows.shape[1] ** -0.5)


def _worst_array(packing: Packing, error: Tensor) -> Tensor:
    return reduce(torch.maximum, map(_worst_sample, packing.parts(error)))
