"""A stand-in for the model near each sample's reference path, learnt from real runs.

A call's place is a position in [0, 1] along the reference's calls. With x_ref and N_ref the
reference's state and output there, the model is taken to be linear in the offset from that path:

    sigma (N - N_ref) = g + J (x - x_ref - offset)

(offset, g) is what the best run so far saw at that call. J is a multiple of I, plus for each
sample a low-rank part that reproduces the secants to the other runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.equations.schedules import Schedule

_DOUBT, _NEIGHBOUR_DOUBT = 0.02, 0.2  # the noise in a secant at this call, and at the one beside
_MEMORY = 0.15  # the change of position over which J is forgotten


@dataclass(frozen=True)
class Trace:
    """What a run saw. Arrays are (calls, samples, coordinates), or (samples, coordinates)."""

    times: Array
    states: Array
    outputs: Array
    end: Array


class Path:
    """The reference run, at any position between its calls."""

    def __init__(self, trace: Trace, schedule: Schedule) -> None:
        self.trace, self.schedule = trace, schedule
        self.start, self.end = trace.states[0], trace.end
        self._positions = np.linspace(0, 1, len(trace.times))

    def time(self, position: float) -> float:
        return float(self._cubic(self.trace.times, position))

    def position(self, t: float) -> float:
        from scipy.optimize import brentq

        t = min(max(t, self.time(0)), self.time(1))
        return float(brentq(lambda position: self.time(position) - t, 0, 1))

    def at(self, position: float) -> tuple[Array, Array, float]:
        """The state, the output and sigma."""
        state, output = (self._cubic(a, position) for a in (self.trace.states, self.trace.outputs))
        return state, output, self.schedule.scales(self.time(position))[1]

    def _cubic(self, values: Array, position: float) -> Array:
        place = position * (len(values) - 1)
        first = min(max(int(place) - 1, 0), len(values) - 4)
        a, b, c, d = (place - first - i for i in range(4))
        weights = np.array([-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6])
        return np.tensordot(weights, values[first : first + 4], 1)


@dataclass(frozen=True)
class Deviation:
    """How a run strayed from the path, call by call: x - x_ref, and sigma (N - N_ref)."""

    positions: Array
    offsets: Array
    responses: Array

    @classmethod
    def of(cls, trace: Trace, path: Path) -> "Deviation":
        positions = np.array([path.position(t) for t in trace.times])
        states, outputs, sigmas = map(np.array, zip(*map(path.at, positions), strict=True))
        responses = sigmas[:, None, None] * (trace.outputs - outputs)
        return cls(positions, trace.states - states, responses)

    def on_path(self) -> "Deviation":
        return Deviation(self.positions, 0 * self.offsets, 0 * self.responses)


class Surrogate:
    def __init__(self, path: Path, anchor: Deviation, others: Sequence[Deviation]) -> None:
        self.path, self.anchor = path, anchor
        self._slopes = [self._fit(call, others) for call in range(len(anchor.positions))]

    def output(self, call: int, x: Array, position: float) -> Array:
        state, output, sigma = self.path.at(position)
        change = self.respond(call, (x - state - self.anchor.offsets[call])[:, None])[:, 0]
        return output + (self.anchor.responses[call] + change) / sigma

    def respond(self, call: int, changes: Array) -> Array:
        """J times changes of shape (samples, any, coordinates)."""
        scalar, directions, images = self._slopes[call]
        return scalar * changes + (changes @ directions) @ images

    def _fit(self, call: int, others: Sequence[Deviation]) -> tuple[float, Array, Array]:
        """Ridge regression on secants. Those taken further from this call's time count for less."""
        anchor, secants = self.anchor, []
        for near in range(max(call - 1, 0), min(call + 2, len(anchor.positions))):
            for other in others:
                move = other.offsets[near] - anchor.offsets[near]
                drift = (other.positions[near] - anchor.positions[near]) / _MEMORY
                doubt = (_DOUBT if near == call else _NEIGHBOUR_DOUBT) * _squares(move) + 1e-12
                doubt += drift**2 * _squares(other.offsets[near])
                secants.append((move, other.responses[near] - anchor.responses[near], doubt))
        moves, answers, doubts = (np.stack(part, 1) for part in zip(*secants, strict=True))
        trust = 1 / doubts[..., None]
        scalar = float(((trust * moves * answers).sum() - 1e-3) / ((trust * moves**2).sum() + 1e-3))
        directions = moves.transpose(0, 2, 1)
        gram = moves @ directions + doubts[..., None] * np.eye(len(secants))
        images = np.linalg.inv(gram) @ (answers - scalar * moves)
        return scalar, directions.astype(np.float32), images.astype(np.float32)


def _squares(vectors: Array) -> Array:
    return np.einsum("...i,...i", vectors, vectors)
