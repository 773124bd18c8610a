"""Each sample on its own course. Their calls go through the model together, in rounds.

Where no gradient is recorded, the courses run on NumPy copies: a sample's few small operations
cost far less there, and a device is waited for once a round.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, Model, State, Time
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host, wants_gradient
from flowsolve.arrays.torch_backend import float32_resolves
from flowsolve.plans.grids import time_within
from flowsolve.plans.ivp import IVP
from flowsolve.results import SolveError
from flowsolve.solvers.adaptive.calls import Call
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Interpolant, for_user
from flowsolve.solvers.adaptive.differences import GradientFound
from flowsolve.solvers.adaptive.roundoff import model_roundoff
from flowsolve.solvers.adaptive.settings import Settings
from flowsolve.solvers.adaptive.shares import Kwargs, States, atol_of, spans_of
from flowsolve.solvers.adaptive.tolerance import given_atols

if TYPE_CHECKING:
    from flowsolve.solvers.adaptive.base import Adaptive

_CHECKED_ROUND = 5
"""By then each sample has left its start, where an output is often zero."""


def solve_each(solver: "Adaptive", ivp: IVP) -> tuple[State, Array]:
    """The final states, and each sample's nodes in a row that is filled up with NaN."""
    settings, backend, recorder = Settings.read(ivp), ivp.backend, ivp.recorder
    if len({leaf.shape[:1] for leaf in backend.leaves}) > 1 or not all(backend.shape[:1] or [0]):
        raise ValueError("per_sample needs one or more samples on the first axis of every array")
    if settings.adjoint is not None or (recorder and (recorder.wants_data or recorder.saves_nodes)):
        raise ValueError(
            'with per_sample no nodes are shared; leave out adjoint=, callback= and save_at="nodes"'
        )
    inputs = trees.leaves([list(backend.split(backend.start)), ivp.layout.span])
    # The user's other functions and arrays expect this backend.
    has_other_code = settings.event or ivp.ode.linear_term(backend) or ivp.ode.projector(backend)
    needs_backend = has_other_code or any(map(wants_gradient, inputs))
    try:
        return _Batch(solver, ivp, settings, on_host=not needs_backend).solve()
    except GradientFound:
        return _Batch(solver, ivp, settings, on_host=False).solve()


class _Batch:
    """The courses of all samples, and the rounds in which their calls are answered."""

    def __init__(self, solver: "Adaptive", ivp: IVP, settings: Settings, on_host: bool) -> None:
        self._ivp, self._backend, self._settings = ivp, ivp.backend, settings
        self._states = States(ivp.backend, on_host)
        self._count = count = ivp.backend.shape[0]
        self._kwargs = Kwargs(ivp.kwargs, ivp.options["per_sample"], count)
        spans = spans_of(ivp.layout.span, count)
        backend, atols = ivp.backend, given_atols(settings.atol, ivp.backend)
        event = settings.event and partial(_one_value, settings.event)
        self._courses = []
        for index, x in enumerate(self._states.split(backend.start, backend)):
            sample = IVP(ivp.ode, backend_for(x), ivp.layout._replace(span=spans[index]))
            atol = atol_of(index, atols, backend)
            try:
                course = Course(solver, sample, replace(settings, atol=atol, event=event))
            except ValueError as error:
                error.add_note("With per_sample, each sample is solved alone, as a batch of one.")
                raise
            self._courses.append(course)
        self._rounds = 0
        self._latest = list(range(count)), backend, ivp.kwargs
        """The samples of the latest call, with their backend and their kwargs."""

    def solve(self) -> tuple[State, Array]:
        ivp, courses, recorder = self._ivp, self._courses, self._ivp.recorder
        ends = [t for course in courses for t in course.span]
        for course in courses:
            ivp.ode.resolve_times(self._backend, course.span)
        if recorder:
            recorder.begin(ivp.ode, (min(ends), max(ends)), None)
        runs = {
            i: course.run(recorder.save_times if recorder else ())
            for i, course in enumerate(courses)
        }
        prepare = getattr(ivp.ode.model, "prepared", None)
        with prepare() if prepare else nullcontext() as model:
            while calls := _next_calls(runs):
                self._answer(calls, model)
                ivp.reach(np.nan, None)  # a tick of the progress bar

        if recorder and recorder.save_times:
            saved = zip(*[course.saved_states() for course in courses], strict=True)
            recorder.states = [self._states.join(states) for states in saved]
        ivp.details = {
            "end": self._end_times(),
            "sample_calls": np.array([course.ivp.calls for course in courses]),
        }
        if self._settings.dense:
            curves = [course.interpolant() for course in courses]
            ivp.details["interpolant"] = for_user(partial(self._states_at, curves), self._backend)
        nodes = np.full((self._count, max(len(course.nodes) for course in courses)), np.nan)
        for row, course in zip(nodes, courses, strict=True):
            row[: len(course.nodes)] = course.nodes
        return self._states.join([course.x for course in courses]), nodes

    def _answer(self, calls: Mapping[int, Call], model: Model | None) -> None:
        """One call of the model, for the samples that are not finished."""
        self._rounds += 1
        is_checked = self._rounds == _CHECKED_ROUND and len(calls) > 1
        alone = self._last_alone(calls, model) if is_checked else None
        backend, raw, output = self._call(list(calls), list(calls.values()), model)
        if self._states.on_host and any(map(wants_gradient, backend.split(output))):
            raise GradientFound
        if self._rounds == 1:  # a course sees only its share, which is in the working dtype
            roundoff = model_roundoff(self._ivp.ode.model, backend, raw)
            for course in self._courses:
                course.known_roundoff = roundoff
        if alone:
            self._check_independent(alone, _copies(backend, output))
        for call, share in zip(calls.values(), self._states.split(output, backend), strict=True):
            call.output = share

    def _last_alone(self, calls: Mapping[int, Call], model: Model | None) -> list[Array]:
        """The outputs for a batch in which the last sample takes the place of every other."""
        for index in calls:
            self._courses[index].ivp.calls += 1
        backend, _, output = self._call([index] * len(calls), [calls[index]] * len(calls), model)
        return _copies(backend, output)

    def _check_independent(self, alone: list[Array], together: list[Array]) -> None:
        """Else a shared table that is as long as the batch would be cut down with it, unseen."""
        backend, courses = self._backend, self._courses
        length = max(abs(course.span[1] - course.span[0]) for course in courses)
        at_rest = [1e-3 * x / length for x in _copies(backend, backend.start)]
        size = max(abs(array).max(initial=0) for array in (*together, *at_rest))
        allowed = (0.01 + 4 * courses[0].known_roundoff) * size
        pairs = zip(alone, together, strict=True)
        if any((abs(own - joint[-1]) > allowed).any() for own, joint in pairs):
            raise ValueError(
                "with per_sample, a sample's output must depend only on its own x, t and rows of "
                "kwargs, but it changed with the rest of the batch. Pass what differs between "
                'samples in kwargs=, and name just those, as in per_sample=["rate"], if a shared '
                "one is as long as the batch. A network must be in eval mode"
            )

    def _call(
        self, samples: list[int], calls: Sequence[Call], model: Model | None
    ) -> tuple[Backend, State, State]:
        """The backend of a batch of these samples, and its output: raw, and accepted."""
        ivp, count = self._ivp, len(samples)
        x = self._states.join([call.x for call in calls])
        if samples != self._latest[0]:
            self._latest = samples, backend_for(self._backend.narrow(x)), self._kwargs.of(samples)
        (_, backend, kwargs), times = self._latest, self._time_vector([call.t for call in calls])
        ivp.calls += 1
        try:
            raw = backend.call(model or ivp.ode.model_on(backend), x, times, kwargs)
            return backend, raw, backend.accept(raw)
        except Exception as error:
            error.add_note(
                f"With per_sample the model received {count} of the {self._count} samples, "
                f"and a t of shape ({count},). Pass what differs between samples in kwargs=."
            )
            raise

    def _time_vector(self, times: Sequence[float]) -> Array:
        return np.array(times) if self._needs_host_times else self._backend.time_vector(times)

    @cached_property
    def _needs_host_times(self) -> bool:
        """JAX has float64 only on request."""
        spans = [course.span for course in self._courses]
        return self._backend.library == "jax" and not all(map(float32_resolves, spans))

    def _states_at(self, curves: Sequence[Interpolant], t: float) -> State:
        """NaN for a sample that did not reach the time."""
        reached = [time_within(curve.span, t) is not None for curve in curves]
        if not any(reached):
            raise ValueError(f"t = {t} is outside the span that was solved, for every sample")
        each = zip(self._courses, curves, reached, strict=True)
        return self._states.join([curve(t) if has else c.unreached() for c, curve, has in each])

    def _end_times(self) -> Array:
        times = self._time_vector([course.nodes[-1] for course in self._courses])
        if all(course.end_time is None for course in self._courses):
            return times
        each = zip(self._courses, times, strict=True)
        return self._backend.xp.stack([t if c.end_time is None else c.end_time for c, t in each])


def _next_calls(runs: dict[int, Generator[Call, None, None]]) -> dict[int, Call]:
    """Run each course up to its next call, and drop those that finish."""
    calls = {}
    for index, run in list(runs.items()):
        try:
            calls[index] = next(run)
        except StopIteration:
            del runs[index]
        except SolveError as error:
            cause = f"in sample {index}, {error.args[0]}"
            raise SolveError(cause, error.t, error.step, error.calls) from None
    return calls


def _copies(backend: Backend, x: State) -> list[Array]:
    return [to_host(backend.detach(array)) for array in backend.split(x)]


def _one_value(event: Model, x: State, t: Time) -> Array:
    """An event that held a value for each sample of the batch would broadcast unseen."""
    value = event(x, t)
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(
            f"with per_sample, event receives one sample at a time and must return one value, not "
            f"the shape {tuple(value.shape)}; keep a sample's own threshold in its state"
        )
    return value
