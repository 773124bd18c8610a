"""What an adaptive method provides: `march`, which crosses one smooth stretch of the span.

A `Course` does all else for every method: tolerances, the budget, breaks, singular ends, events,
saved states, dense output and gradients.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import ClassVar

from flowsolve.arrays.aliases import Span, State
from flowsolve.arrays.backends import Backend
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import Frame, PlainFrame
from flowsolve.plans.ivp import IVP
from flowsolve.plans.solver import Solver
from flowsolve.solvers.adaptive.calls import Call
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece, for_user
from flowsolve.solvers.adaptive.settings import OPTIONS, Settings


class Adaptive(Solver):
    is_adaptive = True
    options: ClassVar[tuple[str, ...]] = OPTIONS

    @abstractmethod
    def march(self, course: Course, x: State, slope: State, span: Span) -> Iterator[Call | Piece]:
        """Yield a `Piece` for each accepted step, of which the last ends exactly on span[1].

        `slope` is the model's output at the start, in the frame's form. For further outputs, call
        `course.caller.velocity`, or yield `course.caller.ask(x, t)` and then `read` it, which lets
        the calls of many samples be made as one.
        """

    def frame(self, ode: ODE, t: float) -> Frame:
        """The ODE as the method sees it, on a span around t."""
        return PlainFrame()

    def check(self, backend: Backend) -> None:
        """Refuse a state that the method cannot take."""

    @property
    def calls_a_step(self) -> int:
        return 1

    def default_rtol(self, noise: float = 0.0) -> float:
        """For a model with this relative round-off."""
        return max(1e-5, noise / 2)

    def default_atol(self, rtol: float, values: int) -> float:
        """For a sample of size 1 that has this many values."""
        return min(self.default_rtol() / 100, rtol)

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        course = Course(self, ivp, Settings.read(ivp))
        save_times = ivp.recorder.save_times if ivp.recorder else ()
        # If the model raises, the course must still leave the adjoint's `no_grad`.
        with course.caller.prepared() as answer, closing(course.run(save_times)) as calls:
            for call in calls:
                answer(call)
        if ivp.recorder and save_times:
            ivp.recorder.states = course.saved_states()
        curve = for_user(course.interpolant(), ivp.backend) if course.settings.dense else None
        ivp.details = {"end": course.end_time, "interpolant": curve}
        # The interpolant keeps the last state, which the user may write to.
        return ivp.backend.combine(((0, 1.0),), [course.x]) if curve else course.x, course.nodes
