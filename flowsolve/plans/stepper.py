"""The stepper: it applies a program to arrays, and is the only code that touches the tape."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from flowsolve.arrays.aliases import Model, State, Time, Times
from flowsolve.arrays.backends import Terms
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.noise import Noise, Rng
from flowsolve.equations.base import ODE, as_ode, takes_float_time
from flowsolve.equations.breaks import Breaks
from flowsolve.plans.grids import Grid
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.program import DRAW, Program
from flowsolve.plans.recording import Callback, Recorder, SaveAt, recorder_for
from flowsolve.plans.solver import SOLVERS, Eta, Solver, choose_solver
from flowsolve.plans.tape import OUTPUT
from flowsolve.results import Solution, SolveError


class Stepper:
    """A solve in which the caller makes each model call. It takes the arguments of `solve`.

        stepper = Stepper(ode, x, steps=10)
        while not stepper.done:
            stepper.advance(model(stepper.x, stepper.t))
        stepper.solution

    The solver must have a plan. The output is what the ODE's model would give: a flow's
    prediction, or a `LinearODE`'s b. That model is never called.
    """

    done: bool
    """Whether the last output is in."""
    t: Time
    """The time for the next call, as `solve` would pass it."""
    kwargs: Mapping[str, Any]
    """As given, for the caller to pass on."""
    nodes: Sequence[float]
    """The grid's."""
    state: State
    """`x` in the working dtype, and not a copy. It must not be written to."""

    _lent: State
    _call: int
    _count: int
    _basis: Sequence[Terms] | None
    """The maps into and back from A's eigenbasis, if the weights act there."""
    _recorder: Recorder | None
    """None on a step aside."""
    _detours: list[tuple[int, float, float]]
    """The saved states still to be stepped to, last first: (slot, from, to)."""
    _slot: int | None = None
    """On a step aside, the saved state that it leads to; `_end` then holds the result."""
    _end: State = None

    def __init__(
        self,
        ode: ODE | Model,
        x: State,
        *,
        solver: str | Solver | None = None,
        steps: int | None = None,
        times: Times | None = None,
        grid: str | Grid | None = None,
        span: Times | None = None,
        breaks: Times | None = None,
        eta: Eta = 0.0,
        rng: Rng = None,
        kwargs: Mapping[str, Any] | None = None,
        save_at: SaveAt = None,
        callback: Callback | None = None,
        progress: bool = False,
    ) -> None:
        backend = backend_for(x)
        layout = Layout(steps, times, grid, span, Breaks.read(breaks, backend.is_double))
        ode = as_ode(ode).for_shape(backend.shape)
        with backend.planning():
            program = choose_solver(ode, solver, eta).program_for(ode, layout)
        recorder = recorder_for(backend, save_at, callback, progress)
        self._begin(IVP(ode, backend, layout, kwargs or {}, recorder, rng=rng), program)

    @classmethod
    def over(cls, ivp: IVP, program: Program) -> Self:
        """A stepper for a program that is at hand."""
        stepper = object.__new__(cls)
        stepper._begin(ivp, program)
        return stepper

    @property
    def x(self) -> State:
        """A copy of the state for the next call. Assign to it to go on from another."""
        if self._lent is None:
            self._lent = self._backend.lend(self.state)
        return self._lent

    @x.setter
    def x(self, edited: State) -> None:
        if self.done:
            raise _finished()
        self.state, self._lent = self._backend.replaced(self.state, edited), None
        if self._basis:
            self._amplitudes = self._combine(self._basis[0], [self.state])

    @property
    def query_time(self) -> float:
        """`t` as a Python float, in full precision."""
        return self._program.query_times[self._call]

    @property
    def solution(self) -> Solution:
        """What `solve` would return. It raises a `SolveError` if that is not finite."""
        if not self.done:
            raise ValueError("the solve is not finished; call advance until stepper.done")
        solution = self._ivp.solution(self.state, self.nodes)
        if not self._backend.is_finite(solution.x):
            cause = "the solution is not finite: an output held NaN or infinity, or it blew up"
            raise SolveError(cause, self.nodes[-1], len(self.nodes) - 1, solution.calls)
        return solution

    def advance(self, output: State, noise: State = None) -> None:
        """Take the model's output at (x, t), and move on to the next call.

        `noise` replaces the standard normal draw, if this step makes one.
        """
        if self.done:
            raise _finished()
        call, tape, combine = self._call, self._tape, self._combine
        keep, terms, reached, release, draws = self._instructions[call]
        output = self._accept(output)
        if self._linear_term:
            output = self._linear_term(self.state, self._program.query_times[call]) + output
        if self._project:
            output = self._project(self.state, self._program.query_times[call], output)
        if draws:
            tape[DRAW] = self._noise.draw() if noise is None else self._accept(noise, "noise")
        if basis := self._basis:  # two matrix products a call, however long the row
            tape += self._amplitudes, combine(basis[0], [output])
            self._amplitudes = combine(terms, tape)
            state = combine(basis[1], [self._amplitudes])
        else:
            tape += self.state, output
            if keep:
                tape[-1] = combine(keep, tape)
            state = combine(terms, tape)
        if reached:
            self._record(reached, output, state)
        for index in release:
            tape[index] = None
        self.state = state
        self._lent = None
        self._call = call = call + 1
        if call < self._count:
            self.t = self._times[call]
        else:
            self._finish()

    def advance_keeping(
        self, output: State, weights: tuple[float, float], noise: State = None
    ) -> Callable[[], State]:
        """`advance`, and return a function that gives c x + d output whenever it is wanted.

        The ODE must have no `project`.
        """
        x, tape, keep = self.state, self._tape, self._instructions[self._call].keep
        # The model may reuse its buffer, so the sum can wait only if the tape has a copy.
        if keep and keep[-1][0] == ~OUTPUT:
            self.advance(output, noise)
            return partial(_from_kept, self._combine, weights, keep, x, tape[-1])
        output = self._accept(output)
        self.advance(output, noise)
        total = self._combine(tuple(enumerate(weights)), (x, output))
        return lambda: total

    def _begin(self, ivp: IVP, program: Program) -> None:
        if program.report:
            program.report.check_shape(ivp.backend.shape)
            program.report.check_dtypes(leaf.dtype for leaf in ivp.backend.leaves)
        if program.breaks.times:  # a plan brings its own
            ivp.layout = ivp.layout._replace(breaks=program.breaks)
        if ivp.recorder:  # a noisy path has only its nodes, which may be named in float32
            ivp.recorder.snap_to(program.nodes, 2e-7 if program.is_noisy else 5e-16)
        # No polynomial in t follows a stiff A, so its saved states are stepped to from a node.
        before = ivp.begin(program.nodes, 0 if program.wants_forcing else program.order)
        self._ivp, self._backend = ivp, ivp.backend
        self._combine, self._accept = program.combine_on(ivp.backend), ivp.backend.accept
        self._linear_term = None if program.wants_forcing else ivp.ode.linear_term(ivp.backend)
        self._project = ivp.ode.projector(ivp.backend)
        self.kwargs, self.nodes, self._detours = ivp.kwargs, program.nodes, []
        self._recorder = recorder = ivp.recorder
        if program.is_noisy:
            self._noise = Noise(ivp.backend, ivp.rng)
            if recorder and not {*recorder.save_times} <= {*program.nodes}:
                raise ValueError(
                    'a noisy path has no states between its nodes; use save_at="nodes", or make '
                    "these times nodes with times="
                )
        if recorder and program.wants_forcing:
            ends = zip([self.nodes[node] for node in before], recorder.save_times, strict=True)
            self._detours = [(slot, s, t) for slot, (s, t) in enumerate(ends) if s != t][::-1]
        x, ivp.backend.start = ivp.backend.start, None  # the tape frees it when it can
        self._load(program, x)

    def _load(self, program: Program, x: State) -> None:
        backend = self._backend
        self._program = program
        self._instructions = program.instructions_on(backend, is_recorded=bool(self._recorder))
        self._times = program.times_on(backend, as_floats=takes_float_time(self._ivp.ode.model))
        self._call, self._count = 0, len(program.query_times)
        self._tape: list[State] = [None]
        self._basis = basis = program.basis_on(backend)
        self._amplitudes = basis and backend.combine(basis[0], [x])
        self.state, self.done = x, False
        self._lent = None
        if self._count:
            self.t = self._times[0]
        else:
            self._finish()

    def _record(self, reached: Sequence[Terms | None], output: State, following: State) -> None:
        recorder, combine, data = self._recorder, self._combine, None
        assert recorder is not None
        t = self._program.query_times[self._call]
        if recorder.wants_data and (weights := self._ivp.ode.data_weights(t)):
            data = combine(tuple(enumerate(weights)), (self.state, output))
        for terms in reached:
            x = following if terms is None else combine(terms, self._tape)
            if terms and self._basis:
                x = combine(self._basis[1], [x])
            recorder.reach(self.nodes[recorder.index + 1], x, data)

    def _finish(self) -> None:
        """End a program, and load the next detour if there is one."""
        ivp, recorder = self._ivp, self._ivp.recorder
        ivp.calls += self._count
        if self._recorder:
            self._recorder.close()
        if recorder and self._slot is not None:
            recorder.states[self._slot], self.state = self.state, self._end
        if recorder and self._detours:
            self._slot, start, end = self._detours.pop()
            self._end, self._recorder = self.state, None
            layout = Layout(times=(start, end), breaks=ivp.layout.breaks)
            plan = SOLVERS.resolve("etdrk4").plan_for(ivp.ode, layout)
            # Not `program_for`, which would push the main run's program out of the cache.
            self._load(Program(plan, ivp.ode), recorder.states[self._slot])
        else:
            self.done, self._tape = True, []

    def __deepcopy__(self, memo: object) -> Self:
        """A fork, which goes its own way from here."""
        twin = copy.copy(self)
        twin._tape, twin._detours = list(self._tape), list(self._detours)  # entries never change
        twin._ivp, twin._lent = copy.copy(self._ivp), None
        twin.state = 1.0 * self.state
        if self._program.is_noisy:
            twin._noise = copy.deepcopy(self._noise)
        if recorder := self._ivp.recorder:
            twin._ivp.recorder = recorder = copy.copy(recorder)
            recorder.states = list(recorder.states)
            twin._recorder = self._recorder and recorder
        return twin


def _from_kept(
    combine: Callable[[Terms, Sequence[State]], State],
    weights: tuple[float, float],
    keep: Terms,
    x: State,
    kept: State,
) -> State:
    """c x + d output, where `kept` is the output alone, or x plus a multiple of it."""
    c, d = weights[0], weights[1] / keep[-1][1]
    return combine(((0, c - d if len(keep) == 2 else c), (1, d)), (x, kept))


def _finished() -> ValueError:
    return ValueError("the solve is done; read stepper.solution, or make another Stepper")
