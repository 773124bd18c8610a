"""Green's functions of x' = A(t) x, on the host in float64.

`integrals(s, t, count)` gives all that an exponential method needs for a step from s to t:

    G(t, s),  and  M_k = integral from s to t of G(t, u) ((u - s) / (t - s))^k du  for k < count
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.operators import Matrix, Weight, entries, same_entries
from flowsolve.equations.sums import ArraySums, ModalSums, Sums
from flowsolve.results import SolveError

Integrals = tuple[Weight, list[Weight]]


def phi_moments(z: Array, count: int) -> list[Array]:
    """m_k = integral over [0, 1] of exp(z (1 - s)) s^k ds = k! phi_(k+1)(z), entry by entry."""
    if not isinstance(z, np.ndarray):
        return _series(z, count, abs(z)) if abs(z) < 2 else _recurrence(z, count)
    near = np.abs(z) < 2
    moments = np.empty((count, *z.shape), z.dtype)
    moments[:, near] = _series(z[near], count, 2.0)
    moments[:, ~near] = _recurrence(z[~near], count)
    return list(moments)


def _series(z: Array, count: int, size: float) -> list[Array]:
    """For |z| <= size <= 2, where the recurrence cancels: Taylor's series, then recur downwards."""
    moments = [0.0 * z]
    for k in range(count + 10 + int(7 * size), 0, -1):
        moments.append((z * moments[-1] + 1.0) / k)
    return moments[: -count - 1 : -1]


def _recurrence(z: Array, count: int) -> list[Array]:
    moments = [np.expm1(z) / z]
    for k in range(1, count):
        moments.append((k * moments[-1] - 1) / z)
    return moments


class ConstantGreen:
    """G = exp((t - s) A). A matrix is diagonalised once, unless it is close to defective."""

    has_array_weights = True
    """Whether a backend's `constant` and `combine` serve its weights, as well as `sums`."""

    def __init__(self, A: Weight) -> None:
        self.A = A

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ConstantGreen) or type(other) is not type(self):
            return False
        return self is other or same_entries(self.A, other.A)

    def sample(self, t: float) -> Weight:
        """A at the time t."""
        return self.A

    def pinned(self, times: Sequence[float]) -> "ConstantGreen":
        return self

    def sums(self, backend: Backend) -> Sums:
        if self.modes:
            return ModalSums(backend, self.modes.into, self.modes.back)
        return Sums(backend) if type(self.A) is float else ArraySums(backend)

    def propagator(self, t: float, s: float) -> Weight:
        if not isinstance(self.A, Matrix):
            return np.exp((t - s) * self.A)
        if self._spectrum is None or t == s:
            from scipy.linalg import expm

            return Matrix(expm((t - s) * self.A.values))
        return self._from_spectrum(np.exp((t - s) * self._spectrum[0]))

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        h = t - s
        if not isinstance(self.A, Matrix):
            moments = phi_moments(h * self.A, count)
        elif self._spectrum is None:
            moments = _doubled_moments(h * self.A, count)
        else:
            moments = [self._from_spectrum(m) for m in phi_moments(h * self._spectrum[0], count)]
        return self.propagator(t, s), [h * moment for moment in moments]

    @cached_property
    def modes(self) -> "Modes | None":
        """Where a matrix A is diagonal, if the state can go there without loss and stay real."""
        if not isinstance(self.A, Matrix) or self._spectrum is None:
            return None
        values, vectors, inverse = self._spectrum
        stays_real = np.iscomplexobj(self.A.values) or not np.iscomplexobj(vectors)
        # The columns of `vectors` have length 1, so long rows of the inverse amplify round-off.
        if not stays_real or np.einsum("ij,ij->i", inverse, inverse.conj()).real.max() > 10**2:
            return None
        return Modes(ConstantGreen(values), Matrix(inverse), Matrix(vectors))

    @cached_property
    def _spectrum(self) -> tuple[Array, Array, Array] | None:
        matrix = self.A.values
        if len(matrix) >= 100 and _is_real_symmetric_tridiagonal(matrix):
            from scipy.linalg import eigh_tridiagonal  # three times as fast as `eigh`

            values, vectors = eigh_tridiagonal(matrix.diagonal(), matrix.diagonal(1))
            return values, vectors, vectors.T
        if np.abs(matrix - matrix.conj().T).max() <= 1e-15 * np.abs(matrix).max():
            values, vectors = np.linalg.eigh(matrix)
            return values, vectors, vectors.conj().T
        values, vectors = np.linalg.eig(matrix)
        if np.linalg.cond(vectors) > 1e3:
            return None
        return values, vectors, np.linalg.inv(vectors)

    def _from_spectrum(self, values: Array) -> Matrix:
        assert self._spectrum is not None
        _, vectors, inverse = self._spectrum
        matrix = (vectors * values) @ inverse
        return Matrix(matrix if np.iscomplexobj(self.A.values) else matrix.real.copy())


class Modes(NamedTuple):
    """A's eigenbasis. Plans are made there, so that their weights are diagonals."""

    green: ConstantGreen
    into: Matrix
    back: Matrix


def _is_real_symmetric_tridiagonal(matrix: Array) -> bool:
    """As second differences on a line are."""
    below, main, above = (matrix.diagonal(k) for k in (-1, 0, 1))
    if np.iscomplexobj(matrix) or not np.array_equal(below, above):
        return False
    return bool(np.count_nonzero(matrix != 0) == sum(map(np.count_nonzero, (below, main, above))))


def _doubled_moments(z: Matrix, count: int) -> list[Matrix]:
    """`phi_moments` of any matrix: the series at z / 2^n, then n doublings of the interval."""
    doublings = max(0, math.frexp(np.linalg.norm(z.values, 1))[1])
    z = z / 2.0**doublings
    moments = _series(z, count, 1.0)
    growth = z * moments[0]  # exp(z) - I, which keeps slow modes that exp(z) would round away
    for _ in range(doublings):
        exponential = growth + 1.0
        moments = [
            sum((math.comb(k, j) * moments[j] for j in range(k + 1)), exponential * moments[k])
            / 2 ** (k + 1)
            for k in range(count)
        ]
        growth = growth * (growth + 2.0)
    return moments


class VaryingGreen:
    """The time-ordered G of a function A(t), which need not commute with itself or be smooth.

    Y = [G, M_0, M_1, ...] solves one linear system, marched here by an L-stable implicit method
    of order 12 with step doubling. Its cost grows with the logarithm of the stiffness.
    """

    TOLERANCE = 1e-12
    MAX_TRIALS = 20_000
    modes = None
    has_array_weights = True

    def __init__(
        self,
        A: Callable[[float], Weight],
        closed_form: Callable[[float, float], Weight] | None,
        noise: Callable[[float], float],
    ) -> None:
        """`noise(t)` is the round-off in A(t), below which no tolerance can be met."""
        self.A, self.closed_form, self.noise = A, closed_form, noise
        self._pins: list[tuple[float, Weight]] = []

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, VaryingGreen) or self.A != other.A:
            return False
        return all(same_entries(A, self.A(t)) for t, A in self._pins + other._pins)

    def sample(self, t: float) -> Weight:
        return self.A(t)

    def sums(self, backend: Backend) -> Sums:
        return ArraySums(backend)

    def pinned(self, times: Sequence[float]) -> "VaryingGreen":
        """A copy for a plan. It stops being equal to this once A(t) changes at a few times."""
        twin, (start, end) = copy.copy(self), (times[0], times[-1])
        probes = [start + share * (end - start) for share in (0.01, 0.23, 0.47, 0.71, 0.99)]
        twin._pins = [(t, self.A(t)) for t in probes]
        return twin

    def propagator(self, t: float, s: float) -> Weight:
        if self.closed_form:
            return self.closed_form(t, s)
        # Errors count relative to |G| however small, as G may dip and recover over a long span.
        return self._march(s, t, 0, floor=1e-100, longest=1 / 32)[0]

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        G, *moments = self._march(s, t, count, floor=1.0, longest=1.0)
        return self.closed_form(t, s) if self.closed_form else G, [(t - s) * m for m in moments]

    def _march(self, s: float, t: float, count: int, floor: float, longest: float) -> list[Weight]:
        """`longest` bounds a step, as a share of the span, so that brief changes of A are seen."""
        jitter = math.ulp(s) / abs(t - s) if t != s else 0.0  # of the times at which A is read
        tolerance = max(self.TOLERANCE, self.noise((s + t) / 2), min(jitter, 1e-6))
        sample = self.A((s + t) / 2)
        is_matrix = isinstance(sample, Matrix)
        shape = np.shape(entries(sample))
        size = shape[0] if is_matrix else 1  # a diagonal is a batch of 1 x 1 matrices
        nodes, tableau = _lobatto()

        def advance(Y: Array, start: float, h: float) -> Array:
            # Just inside the step, so that a jump of A at its edge is seen from the proper side.
            where = start + h * np.clip(nodes, 1e-13, 1 - 1e-13)
            samples = [self.A(s + (t - s) * u) for u in where.tolist()]
            if any(np.shape(entries(A)) != shape for A in samples):
                raise ValueError(f"A(t) must keep one shape, {shape}, from t = {s} to {t}")
            A = np.array([entries(A) for A in samples]).reshape(len(nodes), -1, size, size)
            ends = _end_weights(h * (t - s) * A, tableau)
            forcing = h * tableau @ where[:, None] ** np.arange(count)
            following = (ends.sum(0) @ Y.reshape(len(Y), size, -1)).reshape(Y.shape)
            following[:, :, 1:] += ends.transpose(1, 2, 3, 0).dot(forcing).swapaxes(2, 3)
            return following

        Y = np.zeros((math.prod(shape) // size**2, size, 1 + count, size))
        Y[:, :, 0] = np.eye(size)
        done, h = 0.0, 1.0
        for _ in range(self.MAX_TRIALS):
            h = min(h, longest, 1 - done)
            rough, fine = advance(Y, done, h), advance(advance(Y, done, h / 2), done + h / 2, h / 2)
            scale = np.maximum(np.abs(fine).max(axis=(1, 2, 3), keepdims=True), floor)
            error = float((np.abs(fine - rough) / scale).max()) / tolerance
            if not math.isfinite(error):
                break
            if error <= 1 or h < 1e-14:
                if h == 1 - done:
                    parts = [fine[:, :, k].reshape(shape)[()] for k in range(1 + count)]
                    return [Matrix(part) for part in parts] if is_matrix else parts
                Y, done = fine, done + h
            h *= min(4.0, max(0.1, 0.8 * (error + 1e-30) ** (-1 / 12)))
        raise SolveError(
            f"the propagator of A(t) overflows or varies too fast near t = {s + (t - s) * done}; "
            "use shorter steps, or pass LinearODE(..., propagator=G)",
            s + (t - s) * done,
        )


def _end_weights(Z: Array, tableau: Array) -> Array:
    """The W_i that give an implicit step's end as sum_i W_i (start + forcing_i), for Z_j = h A_j.

    They solve W_j = [j is last] + sum_i W_i a_ij Z_j. Both are indexed [stage, batch, row, column].
    """
    stages, batch, size, _ = Z.shape
    last = np.zeros_like(Z)
    last[-1] = np.eye(size)
    if size >= 8 and np.abs(Z).sum(-1).max() < 2:  # iterating then costs less than factorising
        W = change = last
        while np.abs(change).max() > 1e-17:
            change = (tableau.T @ change.reshape(stages, -1)).reshape(Z.shape) @ Z
            W = W + change
        return W
    system = np.einsum("ij,jbpq->bjqip", -tableau, Z).reshape(batch, stages * size, -1)
    known = last.swapaxes(0, 1).reshape(batch, -1, size)
    solved = np.linalg.solve(system + np.eye(stages * size), known)
    return solved.reshape(batch, stages, size, size).transpose(1, 0, 3, 2)


@cache
def _lobatto(stages: int = 7) -> tuple[Array, Array]:
    """Nodes and tableau of Lobatto IIIC: a_i1 = b_1, and each row integrates degree stages - 2."""
    inner = np.polynomial.Legendre.basis(stages - 1, domain=[0, 1]).deriv().roots()
    nodes = np.array([0.0, *inner, 1.0])
    degrees = np.arange(stages - 1)[:, None]
    first = 1 / (stages * (stages - 1))
    centred = 2 * nodes - 1
    integrals = (centred ** (degrees + 1) - (-1.0) ** (degrees + 1)) / (2 * (degrees + 1))
    rest = np.linalg.solve(centred[1:] ** degrees, integrals - first * (-1.0) ** degrees)
    return nodes, np.column_stack([np.full(stages, first), rest.T])


Green = ConstantGreen | VaryingGreen
