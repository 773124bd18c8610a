"""What an order is measured on: problems with a known answer, and a rough grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from flowsolve.arrays.aliases import Array, Model, Span
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host
from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.linear import LinearODE
from flowsolve.equations.schedules import SCHEDULES, Schedule

KINDS = ("bare", "flow", "linear", "varying")
_REFERENCE_CALLS = 200_000


@dataclass(frozen=True, eq=False)
class Problem:
    """An ODE and its float64 state at the start of `span`.

    `exact` is the final state, or the solution as a function of t. Without it, SciPy's DOP853
    supplies one: comparing a solver with itself would pass one that converges to a wrong answer.
    """

    ode: ODE | Model
    x: Array
    span: Span = (0.0, 1.0)
    exact: Array = None
    name: str = "your problem"
    noise: float = 1e-12
    """Relative errors up to this are round-off. Raise it for a rougher model or `exact`."""
    min_steps: int = 256
    """Refinement goes this far, unless round-off comes first, and on until the slope settles."""
    max_steps: int = 8192

    def __post_init__(self) -> None:
        start, end = as_ode(self.ode).choose_span(self.span)
        if start == end or 0 in np.shape(self.x):
            raise ValueError("an empty span or state has no error; give the solver work to do")
        positive_number("noise", self.noise)
        whole_number("min_steps", self.min_steps)
        whole_number("max_steps", self.max_steps, 16)
        if not backend_for(self.x).is_double:
            raise ValueError(
                "round-off hides the order in single precision; make the state, and the model's "
                "arithmetic, float64"
            )

    @cached_property
    def answer(self) -> tuple[Array, float]:
        """The final state on the host, and a bound on its own RMS error."""
        if self.exact is None:
            rough, fine = self._reference(1e-12), self._reference(3e-14)
            return fine, 2 * rms(fine - rough)
        final = to_host(self.exact(self.span[1]) if callable(self.exact) else self.exact)
        if final.shape != np.shape(self.x) or not np.isfinite(final).all():
            raise ValueError(
                f"exact must be a finite state of shape {tuple(np.shape(self.x))}, or a function "
                f"of t that gives one, not {final!r}"
            )
        return final, 0.0

    def _reference(self, tolerance: float) -> Array:
        from scipy.integrate import solve_ivp

        ode, backend, start, calls = as_ode(self.ode), backend_for(self.x), to_host(self.x), count()
        refusal = ValueError(
            f"SciPy finds no reference solution for {self.name}: it is stiff, singular, not "
            "finite or not computed in float64. Pass exact=, or shorten the span"
        )

        def velocity(t: float, flat: Array) -> Array:
            slope = to_host(ode.velocity(backend.narrow(flat.reshape(start.shape)), t)).ravel()
            if next(calls) > _REFERENCE_CALLS or not np.isfinite(slope).all():
                raise refusal
            return slope

        atol = tolerance * (rms(start) or 1.0) / 100
        result = solve_ivp(velocity, self.span, start.ravel(), "DOP853", rtol=tolerance, atol=atol)
        if not result.success:
            raise refusal
        return result.y[:, -1].reshape(start.shape)

    @staticmethod
    def random(
        kind: str = "bare",
        seed: int = 0,
        *,
        schedule: str | Schedule = "rf",
        span: Span = (0.1, 0.9),
    ) -> "Problem":
        """A smooth, nonlinear, time-dependent problem with an exact solution.

        `kind` is "bare" (a callable), "flow" (on `schedule`), "linear" (a constant dense A) or
        "varying" (an A(t) that does not commute). Its 64 components pool their errors, so that
        the leading term cannot cancel.
        """
        rng = np.random.default_rng(seed)
        ode: ODE | Model
        ode, exact = _manufacture(rng)
        if one_of("kind of problem", kind, KINDS) == "flow":
            ode, exact = _as_flow(ode, exact, SCHEDULES.resolve(schedule))
        elif kind != "bare":
            ode = _as_linear(ode, rng, varying=kind == "varying")
        name = f"the {kind} problem (seed {seed}, t from {span[0]:g} to {span[1]:g})"
        noise = 1e-10 if kind == "flow" else 1e-12  # a schedule's rates may be finite differences
        return Problem(ode, exact(span[0]), span, exact, name, noise, max_steps=2048)


Path = Callable[[float], Array]


def _manufacture(rng: np.random.Generator) -> tuple[Model, Path]:
    """Choose the solution first; the velocity is its slope plus a coupling that vanishes on it."""
    speeds, phases = rng.uniform(3, 8, (16, 4)), rng.uniform(0, 2 * np.pi, (16, 4))

    def path(t: float) -> Array:
        return np.sin(speeds * t + phases)

    def coupling(x: Array, t: float) -> Array:
        return x * np.cos(x[:, ::-1] + 3 * t)

    def velocity(x: Array, t: float) -> Array:
        return speeds * np.cos(speeds * t + phases) + coupling(x, t) - coupling(path(t), t)

    return velocity, path


def _as_linear(velocity: Model, rng: np.random.Generator, varying: bool) -> LinearODE:
    mean, swing = rng.normal(0, 0.5, (2, 4, 4))

    def A(t: float) -> Array:
        return mean + np.sin(3 * t) * swing if varying else mean

    return LinearODE(A if varying else mean, lambda x, t: velocity(x, t) - x @ A(t).T)


def _as_flow(velocity: Model, path: Path, schedule: Schedule) -> tuple[FlowODE, Path]:
    """y = x / (alpha + sigma) against u = alpha / (alpha + sigma) is a rectified flow.

    So the solution is known on any schedule, without trusting the schedule's derivatives.
    """

    def coordinates(t: float) -> tuple[float, float]:
        alpha, sigma = schedule.scales(t)
        return alpha + sigma, alpha / (alpha + sigma)

    pace = 0.8 / (coordinates(0.9)[1] - coordinates(0.1)[1])  # equally hard on every schedule

    def data(x: Array, t: float) -> Array:
        scale, u = coordinates(t)
        return x / scale + (1 - u) * pace * velocity(x / scale, pace * u)

    def exact(t: float) -> Array:
        scale, u = coordinates(t)
        return scale * path(pace * u)

    return FlowODE(data, schedule, "data"), exact


@dataclass(frozen=True)
class Uneven:
    """A grid whose step lengths repeat a pattern, so that it stays rough as it is refined."""

    pattern: tuple[float, ...] = (1.0, 0.6, 1.3, 0.8)

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        ends = np.cumsum([0.0, *np.resize(self.pattern, steps)])
        return span[0] + (span[1] - span[0]) * ends / ends[-1]


def rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(to_host(x)) ** 2)))
