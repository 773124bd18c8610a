"""What the real runs showed, and its reduction to a surrogate of a few dozen dimensions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.surrogate import PROBES, Path, Secants, Surrogate
from flowsolve.equations.schedules import Schedule

_RANK = 96
_MOST_SECANTS = 300
_WILD = 10  # a run with this many times the median error has changed its mode, and tells no slope
_BLOCK = 1024


class Trace(NamedTuple):
    """What a run saw. Arrays are (calls, samples, coordinates), and `end` is one such call."""

    times: Array
    states: Array
    outputs: Array
    end: Array


def distances(a: Array, b: Array) -> Array:
    """The RMS distance of each sample."""
    return np.sqrt(np.mean(np.square(a - b, dtype=float), axis=-1))


class Evidence:
    def __init__(self, reference: Trace, schedule: Schedule) -> None:
        times, states, outputs, self.truth = reference
        sigmas = np.array([schedule.scales(t)[1] for t in times])
        self._path = Path(times, sigmas, _joined(states), _joined(outputs), self.truth.ravel())
        self._runs: list[Secants] = []
        self._log_errors: list[Array] = []

    def add(self, trace: Trace) -> Secants:
        """The slopes of each sample are its own, so its part of a secant may be scaled."""
        run = Secants.of(self._path, trace.times, trace.states, trace.outputs)
        errors = distances(trace.end, self.truth) + 1e-12
        errors /= np.median(errors)
        self._log_errors.append(np.log(errors))
        tamed = np.repeat(np.minimum(_WILD / errors, 1), self.truth.shape[1]).astype(np.float32)
        run = run.mapped(lambda table: table * tamed)
        self._runs.append(run)
        while sum(len(each.positions) for each in self._runs) > _MOST_SECANTS:
            del self._runs[0]
        return run

    @property
    def emphasis(self) -> Array:
        """A factor for each coordinate that turns least squares into the least mean distance."""
        factors = np.exp(-0.5 * np.mean(self._log_errors, axis=0))
        return np.repeat(factors / np.sqrt(np.mean(factors**2)), self.truth.shape[1])

    def squared_error(self, end: Array) -> float:
        """In the surrogate's units."""
        emphasis = self.emphasis
        squares = np.mean(((end - self.truth).ravel() * emphasis) ** 2)
        return float(squares * min(len(emphasis), _RANK))

    def basis(self) -> Array:
        """The map to the principal directions of all that was seen, and the probes."""
        return np.pad(self._directions(), ((0, 0), (0, PROBES)))

    def _directions(self) -> Array:
        emphasis = self.emphasis
        if len(emphasis) <= _RANK:
            return np.diag(emphasis)
        gram: Array = sum(block @ block.T for block in self._blocks(emphasis))
        path = self._path
        # A plan cancels most of the outputs, so they must be kept far more exactly than secants.
        worth = np.ones(len(gram))
        worth[:2], worth[2 : 2 * len(path.times)], worth[2 : 2 + len(path.times)] = 100, 0.3, 30
        worth /= np.sqrt(np.diag(gram)) + 1e-9 * np.sqrt(gram[0, 0]) + 1e-150
        values, vectors = np.linalg.eigh(worth[:, None] * gram * worth)
        lengths = np.sqrt(np.maximum(values[-_RANK:], 1e-13 * values[-1] + 1e-300))
        mixes = worth[:, None] * vectors[:, -_RANK:] / lengths
        basis = np.concatenate([block.T @ mixes for block in self._blocks(emphasis)])
        return basis * emphasis[:, None] * np.sqrt(_RANK / len(emphasis))

    def surrogate(self, basis: Array) -> Surrogate:
        path = self._path
        tables = (each @ basis for each in (path.states, path.outputs, path.end))
        runs = [reduced(run, basis) for run in self._runs]
        secants = Secants(*map(np.concatenate, zip(*runs, strict=True)))
        return Surrogate(Path(path.times, path.sigmas, *tables), secants)

    def _blocks(self, emphasis: Array) -> Iterator[Array]:
        """The vectors that the basis must span, a few columns at a time."""
        path = self._path
        for start in range(0, len(emphasis), _BLOCK):
            part = slice(start, start + _BLOCK)
            outputs = path.outputs[:, part]
            rows = [path.states[0, part], path.end[part], outputs, np.diff(outputs, 2, axis=0)]
            rows += [table[:, part] for run in self._runs for table in run[1:3]]
            yield np.vstack(rows) * emphasis[part]


def reduced(run: Secants, basis: Array) -> Secants:
    return run.mapped(lambda table: table @ basis)


def _joined(table: Array) -> Array:
    return table.reshape(len(table), -1)
