"""Multistep methods: an author gives the weights of one step, and the builder makes the rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

from flowsolve.arrays.operators import Weight
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import FORMS, Frame, is_uniform
from flowsolve.equations.propagators import Integrals
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta, Solver
from flowsolve.plans.tape import Row, Sum, by_lag, output_of, state_of
from flowsolve.solvers.stochastic import Stochastic


class Window(NamedTuple):
    """One step, x <- G x + sum_j w_j N_j, as a function that gives the weights w sees it."""

    nodes: tuple[float, ...]
    """Where the outputs N_j lie, newest first. The step starts at 0 and ends at 1."""
    h: float
    """The step's length: in t, or for a flow in the coordinate of the solver's form."""
    moments: Sequence[Weight]
    """The exact step for N = 1, s, s^2, ... With A = 0 they are h, h / 2, h / 3, ..."""
    kernel: Callable[[int | None], Weight]
    """The factor of N_j under the integral, G(end, node j); None for the step's end."""
    in_log_snr: bool


Weights = Callable[[Window], Sequence[Weight]]


def newton_weights(nodes: Sequence[float], moments: Sequence[Weight]) -> list[Weight]:
    """The exact step for N = 1, (s - nodes_0), (s - nodes_0) (s - nodes_1), ...: one a moment."""
    weights = list(moments)
    last = len(weights) - 1
    for k in range(last):
        if node := nodes[k]:
            for i in range(last, k, -1):
                weights[i] = weights[i] - node * weights[i - 1]
    return weights


def polynomial_weights(nodes: Sequence[float], moments: Sequence[Weight]) -> list[Weight]:
    """The w with sum_j w_j nodes_j^k = moments_k, by Bjorck and Pereyra's algorithm."""
    count = len(nodes)
    weights = newton_weights(nodes, moments[:count])
    for k in range(count - 2, -1, -1):
        for i in range(k + 1, count):
            weights[i] = weights[i] / (nodes[i] - nodes[i - k - 1])
        for i in range(k, count - 1):
            weights[i] = weights[i] - weights[i + 1]
    return weights


def exact_weights(window: Window) -> list[Weight]:
    """Integrate the polynomial through the outputs exactly."""
    return polynomial_weights(window.nodes, window.moments)


@dataclass(frozen=True)
class Multistep(PlannedSolver):
    """A linear multistep method from its weights, at one model call a step.

    `predictor(window)` gives a weight for each of up to `history` past outputs. The optional
    `corrector(window)` redoes the step with the output at its end as well, which the next step
    needs anyway. `form` is what a flow's outputs are turned into: "data", "noise" or "straight".
    """

    predictor: Weights
    history: int
    order: int
    corrector: Weights | None = None
    form: str = "straight"
    start: str = "ramp"
    """"ramp" begins with one output. "full" spends extra calls to begin at full order."""
    lower_order_final: bool = False
    final: Weights | None = None
    """Replaces the predictor in the last step, which no corrector follows."""

    def __post_init__(self) -> None:
        if not callable(self.predictor):
            raise TypeError("predictor must be a function from a Window to a list of weights")
        whole_number("history", self.history, 1, 12)
        one_of("form", self.form, FORMS)
        one_of("start", self.start, ("ramp", "full"))
        self.__dict__["convergence_order"] = whole_number("order", self.order)

    def with_noise(self, eta: Eta) -> Solver:
        if (self.form, self.start) != ("data", "ramp"):
            raise ValueError(
                'eta= needs a multistep solver with form="data" and start="ramp", such as '
                '"dpmpp" or "unipc"'
            )
        return Stochastic(self, eta)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        frame = ode.frame(self.form, times)
        return self._assemble(ode, times, *Builder(self, frame, times).build())


class Builder:
    """Lays out a multistep method on one grid.

    The corrector is folded into the next predictor's row: the corrected state is the predicted
    one plus (corrector - predictor) weights, so a step is one sum, with no inverse of G.
    """

    def __init__(self, method: Multistep, frame: Frame, times: Sequence[float]) -> None:
        self.method, self.frame, self.times = method, frame, times
        self.steps = len(times) - 1
        self.repeats = frame.autonomous and is_uniform(times)
        self.u = times if frame.autonomous else [frame.coordinate(t) for t in times]
        # A first output in another form cannot be mixed with the rest.
        self.oldest = 0 if frame.form_at(times[0]) == frame.form else 1
        full = method.start == "full" and math.isfinite(self.u[0])
        self.opening = min(method.history, self.steps) - 1 if full else 0
        self.extra_calls = self.opening * (self.opening - 1) // 2
        self._integrals: dict[int, Integrals] = {}
        self._weights: dict[tuple[object, ...], Sequence[Weight]] = {}

    def build(self) -> tuple[list[float], list[Row]]:
        queries, rows = self._open() if self.opening else ([], [])
        first = len(rows) - self.extra_calls
        steady = range(self.opening + self.method.history + 1, self.steps - self.method.history)
        if self.repeats and steady:
            rows += map(self._row, range(first, steady.start))
            rows += [self._row(steady.start)] * len(steady)
            rows += map(self._row, range(steady.stop, self.steps))
        else:
            rows += map(self._row, range(first, self.steps))
        return [*queries, *self.times[first:-1]], rows

    def _row(self, node: int) -> Row:
        """After the call at a node: correct the step that led here, and predict the next."""
        state: Sum = {state_of(self._call(node)): 1.0}
        if not self.method.corrector:
            return self._emit(node, state, [], reaches_next=True)
        if node > self.oldest:
            past = self._past(node - 1)
            known = range(node, past.stop, -1)
            corrected = self._weigh(self.method.corrector, node - 1, known)
            predicted = self._weigh(self.method.predictor, node - 1, past)
            changes = corrected[0], *map(sub, corrected[1:], predicted)
            state.update(zip(map(self._position, known), changes, strict=True))
        return self._emit(node, state, [state] if node else [], node == self.steps - 1)

    def _emit(self, node: int, state: Sum, reached: list[Sum], reaches_next: bool) -> Row:
        past = self._past(node)
        rule = (node == self.steps - 1 and self.method.final) or self.method.predictor
        weights = self._weigh(rule, node, past)
        predicted = self._advance(state, node, map(self._position, past), weights)
        call = self._call(node)
        nodes = [by_lag(each, call) for each in reached] + [None] * reaches_next
        return Row(self.frame.form_at(self.times[node]), by_lag(predicted, call), tuple(nodes))

    def _open(self) -> tuple[list[float], list[Row]]:
        """start="full": sweep the first nodes again and again, one node and one order further."""
        queries, positions = [self.times[0]], [output_of(0)]
        rows: list[Row] = []

        def sweep(reach: int) -> list[Sum]:
            states: list[Sum] = [{state_of(0): 1.0}]
            known = range(len(positions))
            for step in range(reach):
                weights = self._weigh(exact_weights, step, known)
                states.append(self._advance(states[-1], step, positions, weights))
            return states[1:]

        for reach in range(1, self.opening + 1):
            states, positions = sweep(reach), [output_of(0)]
            for node, state in enumerate(states, 1):
                rows.append(Row(self.frame.form, by_lag(state, len(rows)), ()))
                queries.append(self.times[node])
                positions.append(output_of(len(rows)))
        states = sweep(self.opening)
        reaches_next = not self.method.corrector or self.opening == self.steps - 1
        return queries, [*rows, self._emit(self.opening, states[-1], states, reaches_next)]

    def _call(self, node: int) -> int:
        """The call that is made at a node."""
        return node + self.extra_calls if node else 0

    def _position(self, node: int) -> int:
        return output_of(self._call(node))

    def _past(self, step: int) -> range:
        """The nodes whose outputs predict a step, newest first."""
        count = min(self.method.history, step + 1 - self.oldest)
        if self.method.lower_order_final:
            count = min(count, self.steps - step)
        if math.isinf(self.u[step + 1] - self.u[step]):
            count = 1
        return range(step, step - count, -1)

    def _step_integrals(self, step: int) -> Integrals:
        step = 0 if self.repeats else step
        if step not in self._integrals:
            s, t = self.times[step], self.times[step + 1]
            self._integrals[step] = self.frame.integrals(s, t, self.method.history + 1)
        return self._integrals[step]

    def _advance(
        self, state: Sum, step: int, positions: Iterable[int], weights: Sequence[Weight]
    ) -> Sum:
        G = self._step_integrals(step)[0]
        # Sharing G where the weight is 1 spares an array for every step.
        result = {at: G if type(w) is float and w == 1 else G * w for at, w in state.items()}
        for position, weight in zip(positions, weights, strict=True):
            result[position] = result[position] + weight if position in result else weight
        return result

    def _weigh(self, rule: Weights, step: int, nodes: range) -> Sequence[Weight]:
        """`nodes` are those whose outputs the rule weighs."""
        key = id(rule), 0 if self.repeats else step, nodes.start - step, nodes.stop - step
        if key in self._weights:
            return self._weights[key]
        u, start, end = self.u, self.u[step], self.times[step + 1]
        h, moments = u[step + 1] - start, self._step_integrals(step)[1]
        if math.isinf(h):  # DDIM, or as a corrector the trapezoid rule in exp(u)
            return [moments[0] / len(nodes)] * len(nodes)
        window = Window(
            # An output at an infinite end is merely very far, which gives its limit.
            tuple([max((u[node] - start) / h, -1e20) for node in nodes]),
            h,
            moments,
            lambda j: self.frame.kernel(end, end if j is None else self.times[nodes[j]]),
            self.frame.in_log_snr,
        )
        weights = [float(w) if isinstance(w, (int, float)) else w for w in rule(window)]
        if len(weights) != len(nodes):
            raise ValueError(
                f"{rule} gave {len(weights)} weights for {len(nodes)} outputs; give one for "
                "each of window.nodes, which are fewer during the first steps"
            )
        self._weights[key] = weights
        return weights
