"""Fitting all rows and query times at once, on the surrogate, to the error at the end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.surrogate import PROBES, Secants, Surrogate
from flowsolve.equations.frames import Form
from flowsolve.plans.plan import Plan
from flowsolve.plans.tape import Row, by_lag, output_of, state_of

_RIDGE = 1e-10  # keeps the weights small enough for float32
_STIFF = 1e9
_MOST_SKIPPING = 20  # with more calls, one more is worth less than a first step that is exact
_BENDING = 8  # n calls stray by 1 / n^2, and what a linear model misses grows with a stray's square
_JOLT = 0.05  # what shakes the probes at each call, as a share of the cost


@dataclass(frozen=True)
class Task:
    """What to fit. Beside the error, it costs to stray from `anchor`, where the truth is known."""

    model: Surrogate
    history: int
    start: Array
    anchor: Secants
    caution: float
    """The price of a squared stray, where the squared error at the end costs 1."""
    pinned: int = 0
    """How many of the first calls must stay at their times."""
    doubt: float = 0.3
    """The same for the part of a stray that no secant explains."""
    inertia: float = 0.003
    """The share by which the cost grows when a call moves by one step."""

    @classmethod
    def near_path(
        cls, model: Surrogate, history: int, times: Sequence[float], caution: float
    ) -> "Task":
        """From the noise, with calls near these times."""
        positions = np.array([model.path.position(t) for t in times])
        zeros = np.zeros((len(times), len(model.path.end)))
        anchor = Secants(positions, zeros, zeros, 0 * positions)
        least = _BENDING / len(times) ** 4
        return cls(model, history, model.path.states[0], anchor, max(caution, least))

    def later(self) -> "Task":
        """With the noise standing in for the state one step on, which saves that step's call.

        A fit from the start seldom finds this, as its cost rises on the way there.
        """
        positions = self.anchor.positions
        places = np.linspace(0, len(positions), len(positions) + 2)[1:-1]
        moved = np.interp(places, range(len(positions) + 1), [*positions, 1])
        return replace(self, anchor=self.anchor._replace(positions=moved))

    def search(self, steps: int) -> "Draft":
        """The better of the fits from these times and from later ones."""
        may_skip = not self.pinned and len(self.anchor.positions) <= _MOST_SKIPPING
        tasks = [self, self.later()] if may_skip else [self]
        return min((task.fit(steps) for task in tasks), key=lambda draft: draft.cost)

    def near_run(self, run: Secants, caution: float) -> "Task":
        return replace(self, anchor=run, caution=caution, doubt=6 * caution, inertia=caution / 100)

    def fit(self, steps: int) -> "Draft":
        """Up to this many Gauss-Newton steps."""
        model, anchor = self.model, self.anchor
        expected = list(map(model.respond, anchor.positions, anchor.offsets))
        misses = anchor.responses - expected
        jolts = np.random.default_rng(0).normal(size=(len(misses), PROBES)) / PROBES**0.5
        positions, offsets = anchor.positions, anchor.offsets
        draft: Draft
        for step in range(steps):
            if step % 4 == 0:
                prices = self.doubt * np.array([model.ignorance(p) for p in positions])
                prices += self.caution * np.eye(len(self.start))
                if not step:
                    draft = Draft(self, misses, prices, positions, offsets)
                misses[:, -PROBES:] = _JOLT * draft.cost * jolts
                draft = Draft(self, misses, prices, positions, offsets)
            before, draft = draft.cost, draft.improved()
            positions, offsets = draft.positions, draft.offsets
            if draft.cost > 0.997 * before:
                break
        return draft


class Draft:
    """x_(k+1) = weights[k] . (x_k, N_k, N_(k-1), ...), with N_k called at positions[k].

    Rows are fitted one by one to put the states at given offsets from the path, so a step of
    the search stays stable however the earlier rows changed. `misses` are the surrogate's at the
    anchor, and `prices` the quadratic forms of straying from it.
    """

    def __init__(
        self, task: Task, misses: Array, prices: Array, positions: Array, offsets: Array
    ) -> None:
        self.task, self.misses, self.prices, self.positions = task, misses, prices, positions
        path, x = task.model.path, task.start
        states = np.array([path.at(position)[0] for position in positions])
        self.weights: list[Array] = []
        self.bases, outputs = [], []
        for call, target in enumerate([*(states + offsets)[1:], path.end]):
            outputs.append(self._output(call, positions[call], x - states[call]))
            self.bases.append(row_basis(x, outputs, task.history))
            self.weights.append(least_squares(self.bases[-1], target))
            x = self.weights[-1] @ self.bases[-1]
        self.offsets = np.array([basis[0] for basis in self.bases]) - states
        self._residual, self._strays = x - path.end, self.offsets - task.anchor.offsets
        self._moves = positions - task.anchor.positions
        strayed = np.sum((self._strays[:, None] @ prices)[:, 0] * self._strays)
        self._squares = self._residual @ self._residual + max(strayed, 0)
        moved = task.inertia * np.sum((self._moves * len(positions)) ** 2)
        self.cost = float(np.sqrt(self._squares * (1 + moved)))

    @property
    def leverage(self) -> float:
        """The most by which a row may magnify what the surrogate misses."""
        return float(max(abs(weights).sum() for weights in self.weights))

    def fair_caution(self, squared_error: float) -> float:
        """The caution at which the cost would have foretold a real run's error."""
        strays = float(np.sum(self._strays**2)) + 1e-300
        return self.task.caution + (squared_error - float(self._squares)) / strays

    def plan(self, seed: Plan, *, keep_times: bool = False) -> Plan:
        """The seed's span, schedule and form, with these weights and times."""
        rows = tuple(_row(seed.rows[0].form, *each) for each in enumerate(self.weights))
        if keep_times:
            return replace(seed, rows=rows)
        queries = [self.task.model.path.time(position) for position in self.positions]
        queries[: self.task.pinned] = seed.query_times[: self.task.pinned]
        times = (seed.times[0], *queries[1:], 1.0)
        return replace(seed, times=times, query_times=tuple(queries), rows=rows)

    def improved(self) -> "Draft":
        """One Gauss-Newton step, shortened until it helps."""
        moves, changes = self._step()
        gaps = np.diff([*self.positions, 1 + 0.1 / len(moves)]) + 1e-12
        size = min(1.0, 0.7 / max(np.max(-np.diff([*moves, 0]) / gaps), 1e-9))
        for _ in range(4):
            positions = np.clip(self.positions + size * moves, 0, 1)
            offsets = self.offsets + size * changes
            draft = Draft(self.task, self.misses, self.prices, positions, offsets)
            if draft.cost < self.cost and (np.diff(positions) > 0).all():
                return draft
            size /= 3
        return self

    def _output(self, call: int, position: float, offset: Array) -> Array:
        _, output, sigma = self.task.model.path.at(position)
        return output + (self.task.model.respond(position, offset) + self.misses[call]) / sigma

    def _step(self) -> tuple[Array, Array]:
        """How the positions and the offsets should change, by forward-mode derivatives."""
        task, path, size = self.task, self.task.model.path, len(self.task.start)
        count = sum(1 + len(weights) for weights in self.weights)
        hessian, gradient = np.zeros((count, count)), np.zeros(count)

        # A tangent has a row for each parameter so far; each call adds its time and its weights.
        dx = np.zeros((0, size))
        d_outputs: list[Array] = []
        d_offsets, time_index = [], []
        for call, (position, offset) in enumerate(zip(self.positions, self.offsets, strict=True)):
            low, high = max(position - 1e-4, 0), min(position + 1e-4, 1)
            time_index.append(len(dx))
            d_offset = np.vstack([dx, (path.at(low)[0] - path.at(high)[0]) / (high - low)])
            d_offsets.append(d_offset)
            priced, used = d_offset @ self.prices[call], len(d_offset)
            hessian[:used, :used] += priced @ d_offset.T
            gradient[:used] += priced @ self._strays[call]
            d_output = task.model.respond(position, d_offset) / path.at(position)[2]
            change = self._output(call, high, offset) - self._output(call, low, offset)
            d_output[-1] += change / (high - low)
            d_outputs = [d_output, *d_outputs][: task.history]
            following = np.vstack([np.zeros_like(d_output), _orthonormal(self.bases[call])])
            for weight, tangent in zip(self.weights[call], [dx, *d_outputs], strict=True):
                following[: len(tangent)] += weight * tangent
            dx = following
        hessian += dx @ dx.T
        gradient += dx @ self._residual

        pull = self._squares * task.inertia * len(self.positions) ** 2
        hessian[time_index, time_index] += pull
        gradient[time_index] += pull * self._moves
        hessian += np.diag(1e-6 * np.diag(hessian) + 1e-12)
        pinned = time_index[: task.pinned]
        hessian[pinned, pinned] *= _STIFF
        step = -np.linalg.solve(hessian, gradient)
        if self.positions[0] + step[0] < 0:  # the first call cannot move before the start
            hessian[0, 0] *= _STIFF
            step = -np.linalg.solve(hessian, gradient)
        step[pinned] = 0
        return step[time_index], np.array([step[: len(each)] @ each for each in d_offsets])


def row_basis(x: Array, outputs: Sequence[Array], history: int) -> Array:
    return np.array([x, *outputs[::-1][:history]])


def least_squares(basis: Array, target: Array) -> Array:
    """The weights that bring the basis nearest to the target."""
    return np.linalg.solve(_gram(basis), basis @ target)


def _row(form: Form, call: int, weights: Array) -> Row:
    entries = state_of(call), *map(output_of, range(call, -1, -1))
    return Row(form, by_lag(dict(zip(entries, weights.tolist(), strict=False)), call))


def _gram(basis: Array) -> Array:
    gram = basis @ basis.T
    return gram + (_RIDGE * np.trace(gram) / len(gram) + 1e-300) * np.eye(len(gram))


def _orthonormal(basis: Array) -> Array:
    return np.linalg.solve(np.linalg.cholesky(_gram(basis)), basis)
