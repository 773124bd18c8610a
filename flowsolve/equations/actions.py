"""The Green's function of a constant A that is only ever applied: sparse, or an operator.

Its weights are formal sums of G(g) M_k(h). A whole row of them is applied as a few polynomials in
A: Faber's series on an ellipse around A's field of values, which for a symmetric A is Chebyshev's.
That takes some sqrt(|h A|) products where Taylor's series takes |h A|. It is linear in the state
and reads nothing back, so it runs on every backend, with gradients.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend, Terms
from flowsolve.arrays.constants import DeviceCopy
from flowsolve.arrays.operators import Sparse, Weight
from flowsolve.equations.propagators import ConstantGreen, Integrals, phi_moments
from flowsolve.equations.sums import Sums

_MAX_PRODUCTS = 10**6

Key = tuple[float, float, int]
"""(g, h, k) stands for G(g) M_k(h), where M_k(h) weighs s^k over a step of h. k = -1 is no M."""
_ONE: Key = (0.0, 0.0, -1)


class Action:
    """A weight that is a function of A. It adds and composes as a `Matrix` does."""

    __slots__ = ("terms",)
    __array_ufunc__ = None  # NumPy scalars defer to the operators below

    def __init__(self, terms: Mapping[Key, float]) -> None:
        self.terms = terms

    def __add__(self, other: Weight) -> "Action":
        terms = dict(self.terms)
        for key, share in _terms(other).items():
            terms[key] = terms.get(key, 0.0) + share
        return Action(terms)

    def __mul__(self, other: Weight) -> "Action":
        terms: dict[Key, float] = defaultdict(float)
        for (g, h, k), share in self.terms.items():
            for (other_g, other_h, other_k), other_share in _terms(other).items():
                if min(k, other_k) >= 0:
                    raise TypeError("with a sparse A, a weight may hold no product of two moments")
                terms[g + other_g, h + other_h, max(k, other_k)] += share * other_share
        return Action(terms)

    def __neg__(self) -> "Action":
        return self * -1.0

    def __sub__(self, other: Weight) -> "Action":
        return self.__add__(-other)

    def __truediv__(self, number: float) -> "Action":
        return self * (1 / number)

    __radd__ = __add__
    __rmul__ = __mul__


def _terms(weight: Weight) -> Mapping[Key, float]:
    return weight.terms if isinstance(weight, Action) else {_ONE: float(weight)}


class ActionGreen(ConstantGreen):
    has_array_weights = False
    modes = None

    def __init__(self, A: Sparse) -> None:
        self.A, self._on_device = A, DeviceCopy()
        self._probe = np.random.default_rng(0).normal(size=A.values.shape[0])
        self._image = np.asarray(A.values @ self._probe)
        """By which a change of A is noticed, as an operator has no entries to compare."""
        if not np.isfinite(self._image).all():
            raise ValueError("A must be finite, but holds NaN or infinity")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActionGreen) and np.array_equal(self._image, other._image)

    def sample(self, t: float) -> Weight:
        return Action({})

    def propagator(self, t: float, s: float) -> Action:
        return Action({(t - s, 0.0, -1): 1.0})

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        return self.propagator(t, s), [Action({(0.0, t - s, k): 1.0}) for k in range(count)]

    def sums(self, backend: Backend) -> Sums:
        return _ActionSums(backend, self._on_device.on(backend, self.A), self._ellipse)

    @cached_property
    def _ellipse(self) -> "_Ellipse":
        A = self.A.values
        real, imaginary = _gershgorin(A) if hasattr(A, "toarray") else _arnoldi(A, self._probe)
        centre = sum(real) / 2 + (0.5j * sum(imaginary) if np.iscomplexobj(self._image) else 0.0)
        a, b = (real[1] - real[0]) / 2, (imaginary[1] - imaginary[0]) / 2
        # Of the ellipses through the corners of that rectangle, this has the least capacity.
        both = math.sqrt(a ** (2 / 3) + b ** (2 / 3))
        width = max(a ** (2 / 3) * both, 1e-3 * abs(centre)) or 1e-10
        return _Ellipse(centre, width, b ** (2 / 3) * both)


Bounds = tuple[tuple[float, float], tuple[float, float]]
"""Of the real and the imaginary parts of a field of values."""


def _gershgorin(A: Any) -> Bounds:
    def interval(hermitian: Any) -> tuple[float, float]:
        middles = hermitian.diagonal().real
        radii = abs(hermitian) @ np.ones(len(middles)) - abs(middles)
        return float((middles - radii).min()), float((middles + radii).max())

    adjoint = A.conj().T.tocsr()
    return interval((A + adjoint) / 2), interval((A - adjoint) / 2j)


def _arnoldi(A: Any, start: Array, steps: int = 40) -> Bounds:
    """Those of A on a Krylov space, which lie a little inside A's own, and a margin."""
    basis = np.zeros((steps + 1, len(start)), np.result_type(A.dtype, float))
    small = np.zeros((steps + 1, steps), basis.dtype)
    basis[0] = start / np.linalg.norm(start)
    for j in range(steps):
        fresh = A @ basis[j]
        for _ in range(2):  # a second pass restores what round-off lost
            overlaps = (basis[: j + 1] @ fresh.conj()).conj()
            small[: j + 1, j] += overlaps
            fresh = fresh - overlaps @ basis[: j + 1]
        small[j + 1, j] = length = np.linalg.norm(fresh)
        if length <= 1e-10 * abs(small[:, j]).max():
            break
        basis[j + 1] = fresh / length
    small = small[: j + 1, : j + 1]

    def interval(hermitian: Array) -> tuple[float, float]:
        low, high = np.linalg.eigvalsh(hermitian)[[0, -1]].tolist()
        return low - (high - low) / 100, high + (high - low) / 100

    return interval((small + small.conj().T) / 2), interval((small - small.conj().T) / 2j)


class _Ellipse(NamedTuple):
    """z = centre + radius (w + flatness / w) for |w| = 1."""

    centre: complex
    width: float
    height: float

    @property
    def radius(self) -> float:
        return (self.width + self.height) / 2

    @property
    def flatness(self) -> float:
        return (self.width - self.height) / (self.width + self.height)

    def substeps(self, h: float) -> int:
        """So many that exp stays small on the ellipse, or the series would cancel."""
        return max(1, math.ceil((h * self.centre.real + abs(h) * self.width) / 3))

    def products(self, h: float) -> float:
        """About how many a step takes."""
        return abs(h) * self.height + math.sqrt(70 * self.substeps(h) * abs(h) * self.width)


@lru_cache(maxsize=16)
def _series(ellipse: _Ellipse, h: float, count: int, precision: float) -> Array:
    """Faber's coefficients of G(h) and of each M_k(h), a row each."""
    precision = max(precision, 1e-15 * (1 + math.sqrt(abs(h) * ellipse.radius)))
    for points in 2 ** np.arange(6, 24):
        w = np.exp(2j * np.pi * np.arange(points) / points)
        z = h * (ellipse.centre + ellipse.radius * (w + ellipse.flatness / w))
        values = np.array([np.exp(z), *(phi_moments(z, count) if count else ())])
        series = np.fft.fft(values)[:, : points // 2] / points
        matters = abs(series) > precision * abs(values).max(1, keepdims=True)
        length = max(2, 1 + np.flatnonzero(matters.any(0)).max(initial=0))
        if length < 3 * points // 8 and points**2 > abs(h) * ellipse.radius:
            break
    series[1:] *= h
    return (series if isinstance(ellipse.centre, complex) else series.real)[:, :length]


class _ActionSums(Sums):
    def __init__(self, backend: Backend, A: Weight, ellipse: _Ellipse) -> None:
        super().__init__(backend)
        self._A, self._ellipse = A, ellipse
        self._precision = 1e-15 if backend.is_double else 1e-8

    def combine(self, terms: Terms, values: Sequence[State]) -> State:
        shares: dict[Key, list[tuple[int, float]]] = defaultdict(list)
        for index, weight in terms:
            for key, share in _terms(weight).items():
                shares[key].append((index, float(share)))
        # (g, h) -> k -> the vector that G(g) M_k(h) acts on
        groups: dict[tuple[float, float], dict[int, State]] = defaultdict(dict)
        for (g, h, k), each in shares.items():
            groups[g, h][k] = self.backend.combine(tuple(each), values)
        carried: dict[float, State] = {}
        for g, h in [key for key in groups if key[0]]:
            inner = self._evolve(h, groups.pop((g, h)))
            carried[g] = carried[g] + inner if g in carried else inner
        for g, x in carried.items():  # G(g) x joins the moments of the same step
            groups[0.0, g][-1] = x
        parts = [self._evolve(h, vectors) for (_, h), vectors in groups.items()]
        return sum(parts[1:], parts[0])

    def _evolve(self, h: float, vectors: Mapping[int, State]) -> State:
        """G(h) vectors[-1] + sum over k of M_k(h) vectors[k]."""
        if not h:
            return vectors[-1] if -1 in vectors else 0.0 * next(iter(vectors.values()))
        x, powers = vectors.get(-1), [k for k in vectors if k >= 0]
        count, substeps = max(vectors) + 1, self._ellipse.substeps(h)
        if self._ellipse.products(h) > _MAX_PRODUCTS:
            raise ValueError(
                f"a step of {h:.3g} with this A, of norm about {2 * self._ellipse.radius:.3g}, "
                f'takes over {_MAX_PRODUCTS:,} products; pass a dense A, or use solver="bdf"'
            )
        series = _series(self._ellipse, h / substeps, count, self._precision)
        for j in range(substeps):
            # s^k, in powers of the fraction of this substep
            rows = [
                sum(
                    math.comb(k, m) * j ** (k - m) / substeps**k * series[1 + m]
                    for m in range(k + 1)
                )
                for k in powers
            ]
            operands = [vectors[k] for k in powers]
            if x is not None:
                rows, operands = [*rows, series[0]], [*operands, x]
            x = self._clenshaw(np.transpose(rows).tolist(), operands)
        return x

    def _clenshaw(self, coefficients: list[list[complex]], operands: list[State]) -> State:
        """Sum over n and i of coefficients[n][i] F_n(A) operands[i], where F_0 = 1, F_1 = Z,
        F_2 = Z^2 - 2 flatness, F_(n+1) = Z F_n - flatness F_(n-1) and Z = (A - centre) / radius."""
        backend, ellipse, size = self.backend, self._ellipse, len(operands)
        shift, flatness = -ellipse.centre / ellipse.radius, ellipse.flatness
        later, latest = None, backend.combine(tuple(enumerate(coefficients[-1])), operands)
        for n in range(len(coefficients) - 2, -1, -1):
            terms = [*enumerate(coefficients[n]), (size, 1 / ellipse.radius), (size + 1, shift)]
            if later is not None:
                terms.append((size + 2, -flatness if n else -2 * flatness))
            values = [*operands, backend.apply(self._A, latest), latest, later]
            later, latest = latest, backend.combine(tuple(terms), values)
        return latest
