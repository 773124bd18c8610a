"""One adaptive solve, from its start to its end or its event. It knows no method."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from flowsolve.arrays.aliases import Array, Span, State, Time
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient
from flowsolve.equations.frames import Form
from flowsolve.failures import bad_start
from flowsolve.plans.grids import time_within
from flowsolve.plans.ivp import IVP
from flowsolve.solvers.adaptive.calls import Call, Caller
from flowsolve.solvers.adaptive.dense import Interpolant, Piece
from flowsolve.solvers.adaptive.events import Event
from flowsolve.solvers.adaptive.settings import Settings
from flowsolve.solvers.adaptive.span_gradients import movable_ends, moved
from flowsolve.solvers.adaptive.tolerance import Tolerance, choose_tolerance, given_atols

if TYPE_CHECKING:
    from flowsolve.solvers.adaptive.base import Adaptive


class Course:
    tolerance: Tolerance
    """Known from the first model call on."""
    known_roundoff = 0.0
    """That of the model, if whoever answers the calls knows more than their outputs show."""
    max_step: float
    """The longest that the next step may be."""
    ahead: list[float]
    """The save times still to come, the nearest last."""

    def __init__(self, solver: "Adaptive", ivp: IVP, settings: Settings) -> None:
        self.solver, self.ivp, self.settings = solver, ivp, settings
        self.backend = backend = ivp.backend
        solver.check(backend)
        _refuse_traced(backend, backend.start)
        span, shifts = movable_ends(ivp.layout.span, backend)
        self._start_shift, self._end_shift = shifts.get(0), shifts.get(1)
        self.span = start, end = ivp.ode.choose_span(span)
        if abs(end - start) > settings.max_step * settings.max_calls and not settings.event:
            raise ValueError(
                f"max_step={settings.max_step:g} needs more than max_calls={settings.max_calls} "
                f"calls from {start:g} to {end:g}; raise either"
            )
        self.atols = given_atols(settings.atol, backend)
        ivp.begin((start,) if start == end else self.span, order=None)
        self.frame = solver.frame(ivp.ode, (start + end) / 2)
        self.x, self.nodes = backend.start, [start]
        self.end_time: Time = None
        """Set if the last node's time carries a gradient."""
        self.caller = Caller(ivp, settings.max_calls, self.nodes)

        self._sign = 1 if end >= start else -1
        self._saved: dict[float, State] = {}
        self._pieces: list[Piece] = []
        self._event = settings.event and Event(settings.event, backend)
        self._has_stopped = False
        self._adjoint = None if settings.adjoint is None else _adjoint_for(self)
        for index in shifts:
            self._refuse_singular(self.span[index])

    def run(self, save_times: Sequence[float]) -> Generator[Call, None, None]:
        """Solve, and yield each call that is to be answered."""
        (start, end), backend = self.span, self.backend
        self._save_times = [time_within(self.span, t) for t in save_times]
        ahead = {t for t in self._save_times if t is not None and t != start}
        self.ahead = sorted(ahead, reverse=end >= start)
        if not backend.is_finite(self.x):
            raise bad_start(start)
        if self._start_shift is not None:
            breaks = self.ivp.layout.breaks
            self.caller.window = breaks.inside(breaks.stretches(self.span)[0])
            self.x = moved(backend, self.x, -self._start_shift, (yield from self._velocity()))
        self._saved[start] = self.x
        self._pieces.append(Piece(start, self.x, lambda t: self._saved[start]))
        if start != end:
            first, last = self._regular_part()
            yield from self._cross_sliver(first)
            yield from self._cross_regular_part(first, last)
            yield from self._cross_sliver(end)
        yield from self._finish()

    def saved_states(self) -> list[State]:
        """NaN at a time that the solve did not reach."""
        saved = self._saved
        return [saved[t] if t in saved else self.unreached() for t in self._save_times]

    def unreached(self) -> State:
        """A state of NaN. It is detached, as NaN spreads to a gradient even if masked out."""
        backend = self.backend
        return backend.join([math.nan * backend.detach(array) for array in backend.split(self.x)])

    def interpolant(self) -> Interpolant:
        return Interpolant(self._pieces)

    def shorter(self, step: float, t: float, output: State) -> float:
        """The length to try after a step on which the model gave NaN, as `output` at t."""
        reached = self.nodes[-1]
        if step <= 1e-5 * abs(reached - self.span[0]) + 100 * math.ulp(reached or self.span[1]):
            raise self.caller.stalled(t, output) from None
        return step / 8

    def _regular_part(self) -> Span:
        """The span, less a sliver at each end where the output cannot be put in the right form."""
        (start, end), conversion = self.span, self.ivp.ode.conversion
        form: Form = "velocity" if self._adjoint else self.frame.form
        sliver = self._sign * min(sliver_for(self.backend), abs(end - start) / 4)
        return (
            start if conversion(form, start) else start + sliver,
            end if conversion(form, end) else end - sliver,
        )

    def _cross_sliver(self, end: float) -> Iterator[Call]:
        """One DDIM step."""
        start, x, ode = self.nodes[-1], self.x, self.ivp.ode
        if start == end or self._has_stopped:
            return
        frame, self.caller.window = ode.straight_frame(), (min(start, end), max(start, end))
        yield (call := self.caller.ask(x, start if ode.conversion(frame.form, start) else end))
        slope = 1.0 * self.caller.read(call, frame.form)

        def at(t: float) -> State:
            G, (weight,) = frame.integrals(start, t, 1)
            return self.backend.combine(((0, G), (1, weight)), (x, slope))

        self._take(Piece(end, at(end), at))

    def _cross_regular_part(self, first: float, last: float) -> Iterator[Call]:
        if self._has_stopped:
            return
        origin, earlier = self.x, set(self._saved)
        with self.backend.no_grad() if self._adjoint else nullcontext():
            for stretch in self.ivp.layout.breaks.stretches((first, last)):
                if not self._has_stopped:
                    yield from self._cross_stretch(stretch)
        if self._adjoint:
            stops = {t: x for t, x in self._saved.items() if t not in earlier}
            stops = self._adjoint.attach(first, origin, stops | {self.nodes[-1]: self.x})
            self._saved |= stops
            self.x = stops[self.nodes[-1]]

    def _cross_stretch(self, stretch: Span) -> Iterator[Call]:
        caller, backend = self.caller, self.backend
        caller.window = self.ivp.layout.breaks.inside(stretch)
        if not math.prod(backend.shape):
            self._take(Piece(stretch[1], self.x, lambda t: self.x))
            return
        yield (opening := caller.ask(self.x, stretch[0]))
        slope = 1.0 * caller.read(opening, self.frame.form)  # a copy: models reuse their buffers
        _refuse_traced(backend, slope)
        if not backend.is_finite(slope):
            raise caller.stalled(opening.t, slope)
        if not hasattr(self, "tolerance"):
            self.tolerance = yield from choose_tolerance(self, opening, stretch)
        rest = self._limit_steps(slope, stretch)
        for item in self.solver.march(self, self.x, slope, stretch):
            if isinstance(item, Call):
                yield item
            elif self._take(item):
                return
            elif rest is not None and self.tolerance.norms([self.x - rest], rest)[0] > 1:
                rest, self.max_step = None, self.settings.max_step

    def _limit_steps(self, slope: State, stretch: Span) -> State | None:
        """Set `max_step`, and give the state if it is at rest while a gradient is recorded.

        Such a state has no error to steer by, though its gradient has. Until it moves, the model is
        called as often as a method of order 4 needs for a few turns over the stretch.
        """
        self.max_step, length = self.settings.max_step, abs(stretch[1] - stretch[0])
        has_gradient = any(map(wants_gradient, self.backend.split(slope)))
        if not has_gradient or length * self.tolerance.norms([slope], self.x)[0] > 1:
            return None
        spacing = length * max(self.tolerance.rtol, 1e-8) ** 0.25 / 4
        self.max_step = min(self.max_step, spacing * self.solver.calls_a_step)
        return self.x

    def _take(self, piece: Piece) -> bool:
        """Move on by an accepted step. True if the event stops the solve in it."""
        if self._event and (t := self._event.time_in(piece, self.nodes[-1])) is not None:
            piece, self._has_stopped = Piece(t, piece.state(t), piece.at), True
        ahead = self.ahead
        while ahead and self._sign * (piece.t - ahead[-1]) >= 0:
            t = ahead.pop()
            self._saved[t] = piece.state(t)
        if self.settings.dense:
            self._pieces.append(piece)
        self.x = piece.x
        self.nodes.append(piece.t)
        if self.ivp.recorder and not (self._has_stopped or piece.t == self.span[1]):
            self.ivp.reach(piece.t, piece.x)
        return self._has_stopped

    def _finish(self) -> Iterator[Call]:
        """Let the last state move with its time, and only then report it."""
        t, event, backend = self.nodes[-1], self._event, self.backend
        shift: Array = None
        if event and self._has_stopped:
            if event.wants_gradient(self.x, t):
                self._refuse_singular(t)
                velocity = yield from self._velocity()
                shift = event.shift(self.x, t, velocity)
        elif self._end_shift is not None:
            shift, velocity = self._end_shift, (yield from self._velocity())
        if shift is not None:
            self.x, self.end_time = moved(backend, self.x, shift, velocity), t + shift
        if len(self.nodes) > 1:
            self.ivp.reach(t, self.x)

    def _velocity(self) -> Generator[Call, None, State]:
        yield (call := self.caller.ask(self.x, self.nodes[-1]))
        return self.caller.read(call, "velocity")

    def _refuse_singular(self, t: float) -> None:
        if not self.ivp.ode.conversion("velocity", t):
            raise ValueError(
                f"span cannot get a gradient at t = {t}, where this flow is singular; "
                "detach that end"
            )


def sliver_for(backend: Backend) -> float:
    """How far to stay from an end at which the output cannot be put in the form that is needed."""
    return 1e-7 if backend.is_double else 1e-4


def _refuse_traced(backend: Backend, x: State) -> None:
    if not backend.has_values(x):
        raise TypeError(
            "an adaptive solver reads its errors on the host, so cannot run under jit or vmap; "
            "jit the model alone, use per_sample=True for a batch, or set steps="
        )


def _adjoint_for(course: Course) -> Any:
    if course.backend.library != "torch":
        raise TypeError("adjoint= gives torch gradients, so it needs a torch state")
    recorder = course.ivp.recorder
    if course.settings.dense or (recorder and recorder.saves_nodes):
        raise ValueError(
            'adjoint= gives no gradient to dense=True or save_at="nodes"; list the times in save_at'
        )
    return resolve_name("flowsolve_torch.adjoint:Adjoint")(course)
