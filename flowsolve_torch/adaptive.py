"""torchdiffeq's adaptive solvers, step by step, and held to each sample's error.

`odeint` hands out no steps, so this drives its solver classes, which are private to it.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.interp import _interp_evaluate
from torchdiffeq._impl.odeint import SOLVERS
from torchdiffeq._impl.rk_common import _runge_kutta_step

from flowsolve.arrays.aliases import Span, State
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
        max_step=settings.max_step,
        first_step=settings.first_step,
        step_t=times[1:],
        dtype=dtype,
    )
    solver._before_integrate(times)
    # torchdiffeq interpolates by a quartic, which cannot follow the long steps of dopri8.
    has_long_steps = method == "dopri8"
    state, t, goal = solver.rk_state, span[0], span[1]
    reading, last = times.tolist()
    while t != span[1]:
        if has_long_steps:
            goal = min([span[1], *course.ahead[-1:]], key=function.reading)
            solver.step_t = times.new_tensor([function.reading(goal)])
            last = solver.step_t.item()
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
            inside = partial(_step_aside, solver, before) if has_long_steps else None
            at = partial(function.state_at, inside or partial(_interpolate, state))
            yield Piece(t, packing.unpack(state.y1), at)


def _interpolate(state: Any, reading: float) -> Any:
    time = state.t1.new_tensor(reading).clamp(state.t0, state.t1)
    return _interp_evaluate(state.interp_coeff, state.t0, state.t1, time)


def _step_aside(solver: Any, before: Any, reading: float) -> Any:
    start, end = before.t1, before.t1.new_tensor(reading)
    arguments = before.y1, before.f1, start, end - start, end, solver.tableau
    return _runge_kutta_step(solver.func, *arguments)[0]


class _Function:
    """The velocity as torchdiffeq calls it.

    Its clock always rises. It is rounded to the state's dtype, so it counts from the point of the
    span that is nearest to zero.
    """

    def __init__(self, course: Course, packing: Packing, span: Span, slope: State) -> None:
        self._caller, self._packing, self._window = course.caller, packing, course.caller.window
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
        window, self._caller.window = self._caller.window, self._window
        try:
            return self._packing.unpack(curve(self.reading(t)))
        finally:
            self._caller.window = window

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
