"""Solvers that choose their own steps, through torchdiffeq."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from flowsolve.arrays.aliases import Span, State
from flowsolve.plans.ivp import IVP
from flowsolve.plans.plan import run_to_end
from flowsolve.plans.solver import Solver
from flowsolve.plans.stepper import Stepper, one_step
from flowsolve.solvers.span_gradients import MovableEnds

Integrator = Callable[..., list[State]]


@dataclass(frozen=True)
class Adaptive(Solver):
    """One of torchdiffeq's embedded Runge-Kutta pairs."""

    method: str
    convergence_order: int

    is_adaptive = True
    options = ("rtol", "atol", "max_calls", "adjoint")

    def load(self) -> Integrator:
        try:
            return resolve_name("flowsolve_torch.adaptive:integrate")  # type: ignore[no-any-return]
        except ImportError as error:
            raise ImportError(
                f"{self.method} needs torch and torchdiffeq: pip install torch torchdiffeq, "
                "or install flowsolve with its [torch] extra"
            ) from error

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        steps, times, grid, span = ivp.layout
        if not (steps is None and times is None and grid is None):
            raise ValueError(
                f"{self.method} chooses its own steps: leave out steps=, times= and grid=, "
                "and use rtol=, span= and save_at="
            )
        ends = MovableEnds(span, ivp.backend)
        start, end = span = ivp.ode.choose_span(ends.span)
        integrate = self.load()
        ends.check(ivp.ode, span)
        if start != end:
            return self._cross(ivp, span, ends, integrate)
        ivp.begin((start,), order=0)
        velocity = ivp.velocity(0.0)
        return ends.at_end(velocity, ends.at_start(velocity, ivp.backend.start, start), end), (end,)

    def _cross(
        self, ivp: IVP, span: Span, ends: MovableEnds, integrate: Integrator
    ) -> tuple[State, Sequence[float]]:
        ivp.begin(span, order=None)
        (start, end), velocity, recorder = span, ivp.velocity(0.0), ivp.recorder
        nodes, origin = [start], ends.at_start(velocity, ivp.backend.start, start)

        def reach(t: float, x: State) -> None:
            if t != nodes[-1]:
                nodes.append(t)
                ivp.reach(t, x)

        first, last = _regular_part(ivp, start, end)
        wanted = recorder.save_times if recorder else ()
        inner = {t for t in wanted if min(first, last) < t < max(first, last)}
        stops = sorted({first, *inner, last}, reverse=end < start)
        states = integrate(
            self.method,
            velocity,
            lambda: _ddim(ivp, origin, start, first),
            stops,
            reach,
            ivp.backend,
            [*ivp.ode.parts(), *ivp.kwargs.values()],
            (first != start) + (last != end) + ends.calls,
            **ivp.options,
        )
        if last != end:
            reach(last, states[-1])
        final = _ddim(ivp, states[-1], last, end)
        x = ends.at_end(velocity, final, end)
        reach(end, x)
        if recorder and wanted:
            known = {**dict(zip(stops, states, strict=True)), start: origin, end: final}
            for t in set(wanted) - set(known):
                source = start if abs(t - start) < abs(t - end) else last
                known[t] = _ddim(ivp, known[source], source, t)
            recorder.states = [known[t] for t in wanted]
        return x, nodes


def _regular_part(ivp: IVP, start: float, end: float) -> Span:
    """The span, less a sliver at each end where the output cannot tell the velocity."""
    sliver = min(1e-7 if ivp.backend.is_double else 1e-4, abs(end - start) / 4)
    sliver *= 1 if end > start else -1
    return (
        start if ivp.ode.conversion("velocity", start) else start + sliver,
        end if ivp.ode.conversion("velocity", end) else end - sliver,
    )


def _ddim(ivp: IVP, x: State, start: float, end: float) -> State:
    """Cross a sliver in one step."""
    if start == end:
        return x
    return run_to_end(Stepper.aside(ivp, one_step("ddim", ivp.ode, start, end), x), ivp)
