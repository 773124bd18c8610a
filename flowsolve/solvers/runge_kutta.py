"""One-step methods with stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from flowsolve.arrays.operators import Weight
from flowsolve.checks import finite_numbers, whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import Form, is_uniform
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta, Solver
from flowsolve.plans.tape import Row, by_lag, output_of, state_of
from flowsolve.solvers.unipc import DDIM

Stages = Sequence[tuple[Weight, Sequence[Weight]]]
"""For each later stage, then for the step's end: the weights of the node's state and outputs."""


@dataclass(frozen=True, init=False)
class RungeKutta(PlannedSolver):
    """An explicit method from its Butcher tableau, applied to the whole velocity.

        k_i = f(x + h sum_j a_ij k_j, t + c_i h),    x <- x + h sum_i b_i k_i

    `a` holds the rows below the diagonal, [[a21], [a31, a32], ...], or the square matrix.
    """

    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    c: tuple[float, ...]
    convergence_order: int

    def __init__(
        self, a: Sequence[Sequence[float]], b: Sequence[float], c: Sequence[float], order: int
    ) -> None:
        rows = [finite_numbers("each row of a", row) for row in a]
        b, c = finite_numbers("b", b), finite_numbers("c", c)
        rows = [(), *rows] if len(rows) == len(b) - 1 else rows
        if not len(rows) == len(b) == len(c) or any(len(row) < i for i, row in enumerate(rows)):
            raise ValueError(
                f"b has {len(b)} stages, so c needs {len(b)} entries and a needs "
                f"{len(b) - 1} rows, as in a=[[a21], [a31, a32]]"
            )
        if any(any(row[i:]) for i, row in enumerate(rows)):
            raise ValueError(
                "the method must be explicit: a must be zero on and above its diagonal"
            )
        below = tuple(row[:i] for i, row in enumerate(rows))[1:]
        self.__dict__.update(a=below, b=b, c=c, convergence_order=whole_number("order", order))

    def with_noise(self, eta: Eta) -> Solver:
        """Euler ancestral is DDIM's noisy step."""
        return DDIM.with_noise(eta) if (self.b, self.c) == ((1,), (0,)) else super().with_noise(eta)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        def stages(s: float, t: float) -> Stages:
            return [(1.0, [(t - s) * weight for weight in row]) for row in (*self.a, self.b)]

        queries = [t if c == 1 else s + c * (t - s) for s, t in pairwise(times) for c in self.c]
        return self._assemble(ode, times, queries, _rows(times, stages, "velocity", True))


@dataclass(frozen=True)
class ETDRK4(PlannedSolver):
    """Fourth-order exponential time differencing, with Krogstad's stages.

    With E_k and M_k the integrals of G against s^k over the half and the whole step:

        x2 = G(half) x + E0 N1
        x3 = G(half) x + E0 N1 + 2 E1 (N2 - N1)
        x4 = G x + M0 N1 + 2 M1 (N3 - N1)

    and the step integrates the parabola through N1, (N2 + N3) / 2 and N4.
    """

    convergence_order = 4

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        frame = ode.frame("straight", times)
        middles = {s: frame.midpoint(s, t) for s, t in pairwise(times)}

        def stages(s: float, t: float) -> Stages:
            half, (e0, e1) = frame.integrals(s, middles[s], 2)
            G, (m0, m1, m2) = frame.integrals(s, t, 3)
            middle = 2 * (m1 - m2)
            return [
                (half, [e0]),
                (half, [e0 - 2 * e1, 2 * e1]),
                (G, [m0 - 2 * m1, 0.0, 2 * m1]),
                (G, [m0 - 3 * m1 + 2 * m2, middle, middle, 2 * m2 - m1]),
            ]

        queries = [at for s, t in pairwise(times) for at in (s, middles[s], middles[s], t)]
        return self._assemble(
            ode, times, queries, _rows(times, stages, frame.form, frame.autonomous)
        )


def _rows(
    times: Sequence[float], stages: Callable[[float, float], Stages], form: Form, autonomous: bool
) -> list[Row]:
    def step(s: float, t: float) -> list[Row]:
        rows, table = [], stages(s, t)
        for i, (G, weights) in enumerate(table):
            used = {
                output_of(j): w for j, w in enumerate(weights) if type(w) is not float or w != 0
            }
            reached = (None,) if i == len(table) - 1 else ()
            rows.append(Row(form, by_lag({state_of(0): G, **used}, i), reached))
        return rows

    if autonomous and is_uniform(times):
        return step(times[0], times[0] + (times[-1] - times[0]) / (len(times) - 1)) * (
            len(times) - 1
        )
    return [row for s, t in pairwise(times) for row in step(s, t)]
