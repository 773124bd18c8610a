"""A stand-in for the model near its reference path, learnt from real runs of any length.

All samples share a plan's weights, so they are treated as one long vector. A call's place is a
position p in [0, 1] along the reference's calls. With x_ref and N_ref the reference's state and
output there, the model is taken to be linear in the offset from that path:

    sigma (N - N_ref) = J(p) (x - x_ref)

Every real call gives one secant of J. It is a multiple of I, plus a Gaussian process in p through
those secants, whose variance tells in which directions J is still unknown.

A few samples may be far stiffer than the whole, as under strong guidance. So the last `PROBES`
coordinates are test equations: their path is 0, and their J is up to twice the most negative slope
that any one sample showed. A fit shakes them, and pays for what it magnifies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array

PROBES = 12
_STIFFNESS = np.linspace(0.5, 2, PROBES)  # a secant shows only a part of the stiffest direction
_MEMORY = 0.2  # the change of position over which J is forgotten
_SCALAR_MEMORY = 0.1  # the same for its multiple of I, which one secant settles
_ROUGH = 0.3  # the share of a fourth difference that a cubic may miss at a kink
_NOISE = 0.001  # the variance of a unit secant, as the model is not quite linear


@dataclass(frozen=True)
class Path:
    """The reference run, at any position between its calls. Arrays have one row a call."""

    times: Array
    sigmas: Array
    states: Array
    outputs: Array
    end: Array

    def time(self, position: float) -> float:
        return float(self._cubic(position, self.times)[0])

    def position(self, t: float) -> float:
        from scipy.optimize import brentq

        t = min(max(t, self.time(0)), self.time(1))
        return float(brentq(lambda position: self.time(position) - t, 0, 1))

    def at(self, position: float) -> list[Array]:
        """The state, the output and sigma."""
        return self._cubic(position, self.states, self.outputs, self.sigmas)

    def roughness(self, positions: Array) -> Array:
        """How far sigma times the output may be off between the calls, by its fourth difference."""
        fourth = np.linalg.norm(np.diff(self.outputs, 4, axis=0), axis=1) * self.sigmas[2:-2]
        return _ROUGH * np.interp(positions * (len(self.times) - 1) - 2, range(len(fourth)), fourth)

    def _cubic(self, position: float, *tables: Array) -> list[Array]:
        place = position * (len(self.times) - 1)
        first = min(max(int(place) - 1, 0), len(self.times) - 4)
        a, b, c, d = (place - first - i for i in range(4))
        weights = np.array([-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6])
        return [weights @ table[first : first + 4] for table in tables]


class Secants(NamedTuple):
    """How real calls strayed from the path: x - x_ref, and sigma (N - N_ref)."""

    positions: Array
    offsets: Array
    responses: Array
    stiffest: Array
    """The least slope of any one sample."""

    @classmethod
    def of(cls, path: Path, times: Array, states: Array, outputs: Array) -> "Secants":
        """From arrays of (calls, samples, coordinates)."""
        positions = np.array([path.position(t) for t in times])
        x, output, sigma = map(np.array, zip(*map(path.at, positions), strict=True))
        offsets = states - x.reshape(states.shape)
        responses = sigma[:, None, None] * (outputs - output.reshape(states.shape))
        # A short offset tells no slope, as the path's own error is in its response.
        squares = np.sum(offsets**2, axis=2)
        floor = 0.1 * np.median(squares, axis=1) + path.roughness(positions) ** 2 / len(states[0])
        slopes = np.sum(offsets * responses, axis=2) / (squares + floor[:, None] + 1e-20)
        tables = (each.reshape(x.shape).astype(np.float32) for each in (offsets, responses))
        return cls(positions, next(tables), next(tables), slopes.min(axis=1))

    def mapped(self, change: Callable[[Array], Array]) -> "Secants":
        return self._replace(offsets=change(self.offsets), responses=change(self.responses))


class Surrogate:
    def __init__(self, path: Path, secants: Secants) -> None:
        self.path, self.secants = path, secants
        positions, offsets, responses, _ = (each.astype(float) for each in secants)
        least = 1e-10 * np.sum(path.states[0] ** 2) + 1e-300  # shorter offsets are round-off
        lengths = np.sqrt(np.sum(offsets**2, axis=1, keepdims=True) + least)
        self._moves, answers = offsets / lengths, responses / lengths
        self._products = np.sum([self._moves * answers, self._moves**2], axis=2)
        noise = _NOISE + (path.roughness(positions) / lengths[:, 0]) ** 2
        covariance = self._moves @ self._moves.T * self._correlation(positions)
        self._precision = np.linalg.inv(covariance + np.diag(noise))
        self._images = self._precision @ (
            answers - self.mean_slope(positions)[:, None] * self._moves
        )

    def respond(self, position: float, offsets: Array) -> Array:
        """J times an offset, or times each row of several."""
        shares = offsets @ self._moves.T * self._correlation(position)
        responses = self.mean_slope(position) * offsets + shares @ self._images
        stiffest = np.min(self._nearness(position) * self.secants.stiffest, initial=0)
        responses[..., -PROBES:] = _STIFFNESS * stiffest * offsets[..., -PROBES:]
        return responses

    def mean_slope(self, positions: Array) -> Array:
        """J's multiple of I. Where no secant tells, it is -1: an offset is taken for noise."""
        answered, moved = self._products @ self._nearness(positions).T
        return (answered - 1e-3) / (moved + 1e-3)

    def ignorance(self, position: float) -> Array:
        """The matrix Q for which offset Q offset is the variance of the response."""
        seen = self._correlation(position)[:, None] * self._moves
        return np.eye(seen.shape[1]) - seen.T @ self._precision @ seen

    def _correlation(self, positions: Array) -> Array:
        """Matérn 3/2, with each secant."""
        gaps = abs(np.subtract.outer(positions, self.secants.positions)) * (3**0.5 / _MEMORY)
        return (1 + gaps) * np.exp(-gaps)

    def _nearness(self, positions: Array) -> Array:
        gaps = np.subtract.outer(positions, self.secants.positions) / _SCALAR_MEMORY
        return np.exp(-(gaps**2))
