"""Fitting all rows and query times at once, to the error at the end.

Each round takes Gauss-Newton steps on the surrogate, which cost no calls, then runs the result on
the model. The run is kept if it is better, and teaches the surrogate either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.surrogate import Deviation, Path, Surrogate, Trace
from flowsolve.results import SolveError

ROUNDS = 12
_TIME_CAUTION = 0.01  # the cost of moving a call by one step, relative to that of moving a state
_RIDGE = 1e-10  # keeps the weights small enough for float32


@dataclass(frozen=True)
class Candidate:
    """x_(k+1) = weights[k] . (x_k, N_k, N_(k-1), ...), with N_k called at positions[k]."""

    positions: Array
    weights: Sequence[Array]


def distances(a: Array, b: Array) -> Array:
    """The RMS distance of each sample."""
    return np.sqrt(np.mean(np.square(a - b, dtype=float), axis=-1))


def fit_candidate(
    path: Path, baseline: Trace, run: Callable[[Candidate], Trace], history: int
) -> Candidate | None:
    """Start from the baseline's times, and make ROUNDS real runs. None if none stays finite.

    `caution` is the price of straying from the best run, where the surrogate is known to be right.
    """
    seen = [Deviation.of(baseline, path)]
    anchor = seen[0].on_path()
    seen.append(anchor)
    best: Candidate | None = None
    lowest, caution = np.inf, 0.15
    for _ in range(ROUNDS):
        model = Surrogate(path, anchor, [other for other in seen if other is not anchor])
        draft = _Draft(model, history, caution, anchor.positions, anchor.offsets)
        for _ in range(1 if best else 5):
            draft = draft.improved()
        candidate = Candidate(draft.positions, draft.weights)
        try:
            trace = run(candidate)
        except SolveError:
            caution *= 10
            continue
        # The last row meets no model, so it can be fitted to what this run really saw.
        basis = _basis(trace.states[-1], list(trace.outputs), history)
        last, end = _nearest_on_average(basis, path.end)
        error = distances(end, path.end).mean()
        seen.append(Deviation.of(trace, path))
        if error < lowest:
            best, lowest = replace(candidate, weights=[*candidate.weights[:-1], last]), error
            anchor, caution = seen[-1], caution / 1.7
        else:
            caution *= 2.5
    return best


class _Draft:
    """A candidate and its run on the surrogate.

    Rows are fitted one by one to put the states at given offsets from the path, so a step of
    the search stays stable however the earlier rows changed.
    """

    def __init__(
        self, model: Surrogate, history: int, caution: float, positions: Array, offsets: Array
    ) -> None:
        self.model, self.history, self.caution, self.positions = model, history, caution, positions
        path, x = model.path, model.path.start
        self.weights: list[Array] = []
        self.bases, self.offsets, outputs = [], [], []
        for call, position in enumerate(positions):
            self.offsets.append(x - path.at(position)[0])
            outputs.append(model.output(call, x, position))
            self.bases.append(_basis(x, outputs, history))
            if call == len(positions) - 1:
                weights, x = _nearest_on_average(self.bases[-1], path.end)
            else:
                target = path.at(positions[call + 1])[0] + offsets[call + 1]
                weights, x = _least_squares(self.bases[-1], target)
            self.weights.append(weights)
        self.end = x
        strays = np.array(self.offsets) - model.anchor.offsets
        moves = positions - model.anchor.positions
        squares = distances(x, path.end) ** 2 + caution * np.mean(strays**2, axis=2).sum(0)
        self.costs = (
            np.sqrt(squares * (1 + caution * _TIME_CAUTION * np.sum((moves * len(moves)) ** 2)))
            + 1e-12
        )

    def improved(self) -> "_Draft":
        """One Gauss-Newton step on the mean cost, shortened until it helps."""
        moves, changes = self._step()
        gaps = np.diff([*self.positions, 1 + 0.1 / len(moves)])
        closing = -np.diff([*moves, 0])
        size = min(1.0, 0.7 / max(np.max(closing / gaps), 1e-9))
        for _ in range(4):
            positions = np.clip(self.positions + size * moves, 0, 1)
            offsets = np.array(self.offsets) + size * changes
            draft = _Draft(self.model, self.history, self.caution, positions, offsets)
            if draft.costs.mean() < self.costs.mean() and (np.diff(positions) > 0).all():
                return draft
            size /= 3
        return self

    def _step(self) -> tuple[Array, Array]:
        """How the positions and the offsets should change, by forward-mode derivatives."""
        model, path, calls = self.model, self.model.path, len(self.positions)
        samples, size = path.start.shape
        count = sum(1 + len(weights) for weights in self.weights)
        hessian, gradient = np.zeros((count, count)), np.zeros(count)
        scale = (self.costs**-0.5 / np.sqrt(samples * size)).astype(np.float32)[:, None, None]

        def add(tangents: Array, residual: Array, weight: float) -> None:
            used = tangents.shape[1]
            hessian[:used, :used] += weight * (tangents @ tangents.transpose(0, 2, 1)).sum(0)
            scaled = residual.astype(np.float32)[..., None] * scale
            gradient[:used] += weight * (tangents @ scaled).sum((0, 2))

        # Tangents are (samples, parameters so far, coordinates); each call adds its own.
        dx = np.zeros((samples, 0, size), np.float32)
        d_outputs: list[Array] = []
        d_offsets, time_index = [], []
        for call, position in enumerate(self.positions):
            low, high = max(position - 1e-4, 0), min(position + 1e-4, 1)
            (x_low, N_low, sigma), (x_high, N_high, _) = path.at(low), path.at(high)
            time_index.append(dx.shape[1])
            slide = scale * ((x_low - x_high) / (high - low))[:, None].astype(np.float32)
            d_offsets.append(np.concatenate([dx, slide], 1))
            add(d_offsets[-1], self.offsets[call] - model.anchor.offsets[call], self.caution)
            d_output = model.respond(call, d_offsets[-1]) / np.float32(sigma)
            d_output[:, -1] += scale[:, 0] * (N_high - N_low) / (high - low)
            d_outputs = [d_output, *d_outputs][: self.history]
            own = scale * _orthonormal(self.bases[call]).transpose(1, 0, 2).astype(np.float32)
            following = np.concatenate([np.zeros_like(d_output), own], 1)
            for weight, tangent in zip(self.weights[call].tolist(), [dx, *d_outputs], strict=True):
                following[:, : tangent.shape[1]] += weight * tangent
            dx = following
        add(dx, self.end - path.end, 1.0)

        pull = self.costs.mean() * self.caution * _TIME_CAUTION * calls**2
        hessian[time_index, time_index] += pull
        gradient[time_index] += pull * (self.positions - model.anchor.positions)
        hessian += 1e-6 * np.diag(np.diag(hessian)) + 1e-12 * np.eye(count)
        step = -np.linalg.solve(hessian, gradient)
        if self.positions[0] + step[0] < 0:  # the first call cannot move before the start
            hessian[0, 0] *= 1e9
            step = -np.linalg.solve(hessian, gradient)
        changes = [
            step[: each.shape[1]].astype(np.float32) @ each / scale[:, 0] for each in d_offsets
        ]
        return step[time_index], np.array(changes)


def _basis(x: Array, outputs: Sequence[Array], history: int) -> Array:
    return np.array([x, *outputs[::-1][:history]])


def _gram(basis: Array, weighted: Array) -> Array:
    gram = weighted.reshape(len(basis), -1) @ basis.reshape(len(basis), -1).T
    return gram + (_RIDGE * np.trace(gram) / len(gram) + 1e-300) * np.eye(len(gram))


def _least_squares(basis: Array, target: Array, emphasis: Array = None) -> tuple[Array, Array]:
    """The weights that bring the basis nearest to the target, and the state they give."""
    weighted = basis if emphasis is None else basis * emphasis[:, None]
    weights = np.linalg.solve(
        _gram(basis, weighted), weighted.reshape(len(basis), -1) @ target.ravel()
    )
    return weights, np.tensordot(weights, basis, 1)


def _nearest_on_average(basis: Array, target: Array) -> tuple[Array, Array]:
    """Reweighted towards the least mean distance, so that a few wild samples do not decide."""
    _, x = _least_squares(basis, target)
    return _least_squares(basis, target, 1 / (distances(x, target) + 1e-12))


def _orthonormal(basis: Array) -> Array:
    whitening = np.linalg.inv(np.linalg.cholesky(_gram(basis, basis) / basis[0].size))
    return np.tensordot(whitening, basis, 1)
