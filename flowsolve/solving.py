"""`solve`: the one entry point."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from flowsolve.backends import Backend, backend_for
from flowsolve.executor import Cursor, Program
from flowsolve.failures import locate_failure
from flowsolve.grids import Grid
from flowsolve.ode import ODE, FlowODE, LinearODE, Model, as_ode, takes_float_time
from flowsolve.plan import Plan
from flowsolve.planning import choose_nodes, choose_solver, choose_span, program_for
from flowsolve.recording import Recorder
from flowsolve.results import Solution, Step
from flowsolve.solvers.base import Solver
from flowsolve.solvers.integrators import Adaptive, StepSolver
from flowsolve.span_gradients import MovableEnds

_ADAPTIVE_OPTIONS = ("rtol", "atol", "max_calls", "adjoint")
_OPTIONS = ("solver", "steps", "times", "grid", "span", "kwargs", "save_at", "callback", "progress")


def solve(
    ode: ODE | Model,
    x: Any,
    *,
    solver: str | Solver | Plan | None = None,
    steps: int | None = None,
    times: Any = None,
    grid: str | Grid | None = None,
    span: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    save_at: Any = None,
    callback: Callable[[Step], Any] | None = None,
    progress: bool = False,
    **adaptive: Any,
) -> Solution:
    """Solve from the state x over `span`, by default from t = 0 (noise) to t = 1 (data).

    Args:
        ode: a velocity `f(x, t, **kwargs)`, a `FlowODE` or a `LinearODE`.
        x: a number, or a NumPy, torch or JAX array. It is not changed.
        solver: a registered name, a solver or a plan. The default makes one call a step.
        steps: the number of steps, on `grid` (a name or a function) or on the solver's own.
        times: the nodes themselves, in place of `steps`, `grid` and `span`.
        save_at: times, or "nodes", at which to keep the state in `Solution.trajectory`.
        callback: receives a `Step` after each step.
        **adaptive: for adaptive solvers: `rtol` (1e-5), `atol` (1e-7, and less for a small state),
            `max_calls` (100,000), and `adjoint`: True for a module's parameters, or a list of them.

    Raises:
        SolveError: if the result is not finite, or `max_calls` runs out.
    """
    ode = as_ode(ode)
    solver = choose_solver(ode, solver)
    if adaptive:
        _check_adaptive_options(solver, adaptive)
    if isinstance(solver, Adaptive) and not (steps is None and times is None and grid is None):
        raise ValueError(
            f"{solver.method} chooses its own steps: leave out steps=, times= and grid=, "
            "and use rtol=, span= and save_at="
        )

    def attempt(backend: Backend, recorder: Recorder | None) -> Solution:
        run = _Run(ode, backend, kwargs or {}, recorder)
        try:
            if isinstance(solver, Adaptive):
                nodes = run.adaptively(solver, MovableEnds(span, backend), adaptive)
            elif span is not None and times is None and _is_empty(ode, solver, span):
                nodes = run.stay(choose_span(ode, span)[0])
            elif isinstance(solver, StepSolver):
                nodes = run.by_steps(solver, choose_nodes(ode, solver, steps, times, grid, span))
            else:
                with backend.planning():
                    program = program_for(ode, solver, steps, times, grid, span)
                nodes = run.by_program(program)
        finally:
            if recorder:
                recorder.close()
        trajectory = recorder.trajectory() if recorder else None
        return Solution(backend.narrow(run.x), run.calls, np.array(nodes), trajectory)

    backend = backend_for(x)
    watched = save_at is not None or callback is not None or progress
    solution = attempt(backend, Recorder(backend, save_at, callback, progress) if watched else None)
    if not backend.is_finite(solution.x):
        raise locate_failure(x, solution, attempt)
    return solution


class _Run:
    """One solve. Each way of running leaves the final state in `x`, and returns the nodes."""

    def __init__(
        self, ode: ODE, backend: Backend, kwargs: Mapping[str, Any], recorder: Recorder | None
    ) -> None:
        self.ode, self.backend, self.kwargs, self.recorder = ode, backend, kwargs, recorder
        self.x, self.calls = backend.start, 0
        self.data: Any = None
        self.is_aside = False

    def stay(self, t: float) -> Sequence[float]:
        self._begin((t,), order=0)
        return (t,)

    def by_program(self, program: Program) -> Sequence[float]:
        ode, backend, recorder, kwargs = self.ode, self.backend, self.recorder, self.kwargs
        nodes = program.nodes
        # No polynomial in t follows a stiff A, so its saved states are stepped to from a node.
        before = self._begin(nodes, 0 if program.wants_forcing else program.order)
        cursor = Cursor(program, ode, backend, recorder)
        backend.start = None  # the cursor frees it when it can
        model, advance = ode.model, cursor.advance
        if isinstance(ode, LinearODE) and not program.wants_forcing:
            velocity = ode.field(backend, kwargs, 0.0)
            for t in program.times:
                advance(velocity(cursor.x, t))
        else:
            model = ode.forcing(backend) if isinstance(ode, LinearODE) else model
            call = backend.call
            for t in program.times if takes_float_time(model) else program.times_on(backend):
                advance(call(model, cursor.x, t, kwargs))
        self.x, self.calls = cursor.x, cursor.calls
        if recorder and program.wants_forcing:
            for slot, (node, t) in enumerate(zip(before, recorder.save_times, strict=True)):
                recorder.states[slot] = self._hop(recorder.states[slot], nodes[node], t, "etdrk4")
        return nodes

    def by_steps(self, solver: StepSolver, nodes: Sequence[float]) -> Sequence[float]:
        self._begin(nodes, solver.convergence_order)
        field = self._field(min(abs(nodes[1] - nodes[0]), abs(nodes[-1] - nodes[-2])))
        end = nodes[0]

        def f(x: Any, t: float) -> Any:
            at_end = abs(t - end) <= 4e-16 * (abs(start) + abs(end))  # start + h may round past it
            return 1.0 * field(x, end if at_end else float(t))  # a copy: models reuse buffers

        for start, end in pairwise(nodes):
            self.x = self.backend.accept(
                solver.step(f, self.x, start, end - start), "step function"
            )
            if self.recorder:
                self.recorder.reach(end, self.x, self.data)
        return nodes

    def adaptively(
        self, solver: Adaptive, ends: MovableEnds, options: Mapping[str, Any]
    ) -> Sequence[float]:
        start, end = span = choose_span(self.ode, ends.span)
        integrate, recorder = solver.load(), self.recorder
        ends.check(self.ode, span)
        if start == end:
            self.stay(start)
            if ends.calls:
                field = self._field(0.0)
                self.x = ends.at_end(field, ends.at_start(field, self.x, start), end)
            return (start,)
        self._begin(span, None)
        field = self._field(0.0)
        nodes, origin = [start], ends.at_start(field, self.x, start)

        def reach(t: float, x: Any) -> None:
            if t != nodes[-1]:
                nodes.append(t)
                self.x = x
                if recorder:
                    recorder.reach(t, x, self.data)

        # Where the output cannot tell the velocity, DDIM covers a sliver at that end.
        sliver = min(1e-7 if self.backend.is_double else 1e-4, abs(end - start) / 4)
        sliver *= 1 if end > start else -1
        first = start if self.ode.conversion("velocity", start) else start + sliver
        last = end if self.ode.conversion("velocity", end) else end - sliver
        reserved = (first != start) + (last != end) + ends.calls
        wanted = recorder.save_times if recorder else ()
        inner = {t for t in wanted if min(first, last) < t < max(first, last)}
        stops = sorted({first, *inner, last}, reverse=end < start)
        states = integrate(
            solver.method,
            field,
            lambda: self._hop(origin, start, first, "ddim"),
            stops,
            reach,
            self.backend,
            [*self.ode.parts(), *self.kwargs.values()],
            reserved,
            **options,
        )
        if last != end:
            reach(last, states[-1])
        final = self._hop(states[-1], last, end, "ddim")
        self.x = ends.at_end(field, final, end)
        reach(end, self.x)
        if recorder and wanted:
            known = {**dict(zip(stops, states, strict=True)), start: origin, end: final}
            for t in set(wanted) - set(known):
                source = start if abs(t - start) < abs(t - end) else last
                known[t] = self._hop(known[source], source, t, "ddim")
            recorder.states = [known[t] for t in wanted]
        return nodes

    def _begin(self, nodes: Sequence[float], order: int | None) -> list[int]:
        if not self.is_aside:  # a short step aside keeps the main run's type of time
            self.ode.resolve_times(self.backend, nodes)
        if isinstance(self.ode, LinearODE):
            self.ode.check_state(self.backend, (nodes[0] + nodes[-1]) / 2)
        if not self.recorder:
            return []
        return self.recorder.begin(self.ode, nodes, order)

    def _field(self, step: float) -> Callable[[Any, float], Any]:
        """The velocity, counting its calls and noting the predicted data."""
        if isinstance(self.ode, FlowODE) and self.recorder and self.recorder.wants_data:
            field = self.ode.field(self.backend, self.kwargs, step, self._note_data)
        else:
            field = self.ode.field(self.backend, self.kwargs, step)

        def counted(x: Any, t: float) -> Any:
            self.calls += 1
            return field(x, t)

        return counted

    def _note_data(self, data: Any) -> None:
        self.data = data

    def _hop(self, x: Any, start: float, end: float, solver: str) -> Any:
        """One step aside from the main run."""
        if start == end:
            return x
        run = _Run(self.ode, self.backend.restarted(x), self.kwargs, None)
        run.is_aside = True
        method = choose_solver(self.ode, solver)
        run.by_program(program_for(self.ode, method, None, (start, end), None, None))
        self.calls += run.calls
        return run.x


def _is_empty(ode: ODE, solver: Solver | Plan, span: Any) -> bool:
    start, end = choose_span(ode, span)
    return start == end and not isinstance(solver, Plan)


def _check_adaptive_options(solver: Solver | Plan, options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in _ADAPTIVE_OPTIONS:
            choices = ", ".join(_OPTIONS + _ADAPTIVE_OPTIONS)
            raise TypeError(f"solve has no option {name!r}; choose from {choices}")
        if not isinstance(solver, Adaptive):
            raise ValueError(
                f'{name}= is for adaptive solvers: pass solver="dopri5", or leave it out '
                "and set steps="
            )
