"""The Green's function of a constant sparse matrix or `LinearOperator`, which is never formed.

A plan's weights are kept as symbolic sums of G and the moments M_k. When a step is taken, they are
applied to the states as polynomials in A. The polynomials are Faber series on an ellipse around A's
field of values; for a symmetric A these are Chebyshev series. They take about sqrt(|h A|) products
with A, where a Taylor series takes |h A|. The method is linear in the state and reads no value
back, so it runs on every backend and passes gradients.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from flowsolve.arrays.backend import Backend, Terms
from flowsolve.arrays.operators import Sparse, Weight, is_scipy_sparse
from flowsolve.arrays.torch_backend import DeviceCache
from flowsolve.arrays.types import Array, State
from flowsolve.equations.propagators import Combiner, Green, Integrals, phi_moments

_MAX_PRODUCTS = 10**6  # in one step
_ARNOLDI_STEPS = 40
# |exp(z)| stays below exp(3) on a substep's ellipse, so cancellation costs little over one digit.
_MAX_EXPONENT = 3

_NO_MOMENT = -1


class _Symbol(NamedTuple):
    """The matrix function exp(duration A) M_k, where M_k is a moment of a step of length h."""

    duration: float = 0.0
    h: float = 0.0
    k: int = _NO_MOMENT


_IDENTITY = _Symbol()


class MatrixFunction:
    """A weight that is a symbolic function of A. It adds and composes as a `Matrix` does.

    Args:
        terms: the coefficient of each symbol in the sum.
    """

    __slots__ = ("terms",)
    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators below

    def __init__(self, terms: Mapping[_Symbol, float]) -> None:
        self.terms = terms

    def __add__(self, other: Weight) -> "MatrixFunction":
        terms = dict(self.terms)
        for symbol, coefficient in _terms_of(other).items():
            terms[symbol] = terms.get(symbol, 0.0) + coefficient
        return MatrixFunction(terms)

    def __mul__(self, other: Weight) -> "MatrixFunction":
        terms: dict[_Symbol, float] = defaultdict(float)
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in _terms_of(other).items():
                if left.k != _NO_MOMENT and right.k != _NO_MOMENT:
                    raise TypeError("with a sparse A, a weight may hold no product of two moments")
                moment = right if left.k == _NO_MOMENT else left
                product = _Symbol(left.duration + right.duration, moment.h, moment.k)
                terms[product] += left_coefficient * right_coefficient
        return MatrixFunction(terms)

    def __neg__(self) -> "MatrixFunction":
        return self * -1.0

    def __sub__(self, other: Weight) -> "MatrixFunction":
        return self.__add__(-other)

    def __truediv__(self, number: float) -> "MatrixFunction":
        return self * (1 / number)

    __radd__ = __add__
    __rmul__ = __mul__


def _terms_of(weight: Weight) -> Mapping[_Symbol, float]:
    """Return the terms of a `MatrixFunction`, or of a number as a multiple of the identity."""
    return weight.terms if isinstance(weight, MatrixFunction) else {_IDENTITY: float(weight)}


class SparseGreen(Green):
    """G(t, s) = exp((t - s) A) as a `MatrixFunction`, for an A that can only be applied."""

    has_array_weights = False

    def __init__(self, A: Sparse) -> None:
        self.A = A
        self._device_A = DeviceCache()

        # An operator has no entries to compare, so A is recognised by its product with a vector.
        self._probe = np.random.default_rng(0).normal(size=A.values.shape[0])
        self._probe_product = np.asarray(A.values @ self._probe)
        if not np.isfinite(self._probe_product).all():
            raise ValueError("A must be finite, but holds NaN or infinity")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SparseGreen):
            return False
        return np.array_equal(self._probe_product, other._probe_product)

    def A_at(self, t: float) -> Weight:
        """Return an empty weight, because the weights of this A hold none of its entries."""
        return MatrixFunction({})

    def propagator(self, t: float, s: float) -> MatrixFunction:
        return MatrixFunction({_Symbol(duration=t - s): 1.0})

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        moments = [MatrixFunction({_Symbol(h=t - s, k=k): 1.0}) for k in range(count)]
        return self.propagator(t, s), moments

    def combiner(self, backend: Backend) -> Combiner:
        return _FaberCombiner(backend, self._device_A.get(backend, self.A), self._ellipse)

    @cached_property
    def _ellipse(self) -> "_Ellipse":
        """An ellipse that contains A's field of values."""
        A = self.A.values
        if is_scipy_sparse(A):
            real, imaginary = _gershgorin_bounds(A)
        else:
            real, imaginary = _arnoldi_bounds(A, self._probe)

        centre: complex = sum(real) / 2
        if np.iscomplexobj(self._probe_product):
            centre += 0.5j * sum(imaginary)
        a = (real[1] - real[0]) / 2
        b = (imaginary[1] - imaginary[0]) / 2

        # Of the ellipses through the corners of that rectangle, this one has the smallest sum of
        # half-axes, and so the shortest series. The series divides by it, so it must not be zero.
        factor = math.sqrt(a ** (2 / 3) + b ** (2 / 3))
        width = max(a ** (2 / 3) * factor, 1e-3 * abs(centre)) or 1e-10
        return _Ellipse(centre, width, height=b ** (2 / 3) * factor)


_Interval = tuple[float, float]


def _gershgorin_bounds(A: Any) -> tuple[_Interval, _Interval]:
    """Return bounds on the real and the imaginary part of a sparse matrix's field of values."""

    def eigenvalue_bounds(hermitian: Any) -> _Interval:
        centres = hermitian.diagonal().real
        radii = abs(hermitian) @ np.ones(len(centres)) - abs(centres)
        return float((centres - radii).min()), float((centres + radii).max())

    adjoint = A.conj().T.tocsr()
    return eigenvalue_bounds((A + adjoint) / 2), eigenvalue_bounds((A - adjoint) / 2j)


def _arnoldi_bounds(A: Any, start: Array) -> tuple[_Interval, _Interval]:
    """Return estimates of the same bounds for an operator, from a Krylov space.

    The field of values on that space lies a little inside A's own, so a margin of 1% is added.
    """
    basis = np.zeros((_ARNOLDI_STEPS + 1, len(start)), np.result_type(A.dtype, float))
    hessenberg = np.zeros((_ARNOLDI_STEPS + 1, _ARNOLDI_STEPS), basis.dtype)
    basis[0] = start / np.linalg.norm(start)
    for j in range(_ARNOLDI_STEPS):
        vector = A @ basis[j]
        for _ in range(2):  # a second pass restores the orthogonality that round-off lost
            overlaps = (basis[: j + 1] @ vector.conj()).conj()
            hessenberg[: j + 1, j] += overlaps
            vector = vector - overlaps @ basis[: j + 1]

        length = np.linalg.norm(vector)
        hessenberg[j + 1, j] = length
        if length <= 1e-10 * abs(hessenberg[:, j]).max():  # the space is invariant under A
            break
        basis[j + 1] = vector / length

    def eigenvalue_bounds(hermitian: Array) -> _Interval:
        low, high = np.linalg.eigvalsh(hermitian)[[0, -1]].tolist()
        margin = (high - low) / 100
        return low - margin, high + margin

    H = hessenberg[: j + 1, : j + 1]
    return eigenvalue_bounds((H + H.conj().T) / 2), eigenvalue_bounds((H - H.conj().T) / 2j)


class _Ellipse(NamedTuple):
    """The curve z = centre + radius (w + flatness / w) for |w| = 1, given by its half-axes."""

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
        """Return into how many parts a step must be cut, so that the series does not cancel."""
        largest_exponent = h * self.centre.real + abs(h) * self.width
        return max(1, math.ceil(largest_exponent / _MAX_EXPONENT))

    def products(self, h: float) -> float:
        """Return an estimate of the products with A that a step of length h takes."""
        # On a real interval, the n-th coefficient falls as exp(-n^2 / (2 |h| width)). It reaches
        # float64's round-off where the exponent is about 35.
        return abs(h) * self.height + math.sqrt(70 * self.substeps(h) * abs(h) * self.width)


@lru_cache(maxsize=16)
def _faber_coefficients(ellipse: _Ellipse, h: float, count: int, precision: float) -> Array:
    """Return the Faber coefficients of exp(h A) in row 0, and those of M_k in row 1 + k.

    They are the Fourier coefficients of each function along the ellipse. The number of points is
    doubled until the series has decayed to `precision` well within it.
    """
    precision = max(precision, 1e-15 * (1 + math.sqrt(abs(h) * ellipse.radius)))
    for points in 2 ** np.arange(6, 24):
        w = np.exp(2j * np.pi * np.arange(points) / points)
        z = h * (ellipse.centre + ellipse.radius * (w + ellipse.flatness / w))
        moments = phi_moments(z, count) if count else []
        values = np.array([np.exp(z), *moments])
        series = np.fft.fft(values)[:, : points // 2] / points

        is_significant = abs(series) > precision * abs(values).max(1, keepdims=True)
        length = max(2, 1 + np.flatnonzero(is_significant.any(0)).max(initial=0))
        has_decayed = length < 3 * points // 8
        resolves_peak = points**2 > abs(h) * ellipse.radius
        if has_decayed and resolves_peak:
            break

    series[1:] *= h
    return (series if isinstance(ellipse.centre, complex) else series.real)[:, :length]


class _FaberCombiner(Combiner):
    """A `Combiner` for `MatrixFunction` weights."""

    def __init__(self, backend: Backend, A: Weight, ellipse: _Ellipse) -> None:
        super().__init__(backend)
        self._A = A
        self._ellipse = ellipse
        self._precision = 1e-15 if backend.is_double else 1e-8

    def combine(self, terms: Terms, values: Sequence[State]) -> State:
        # First add up all states that one symbol acts on, as that takes no product with A.
        terms_by_symbol: dict[_Symbol, list[tuple[int, float]]] = defaultdict(list)
        for index, weight in terms:
            for symbol, coefficient in _terms_of(weight).items():
                terms_by_symbol[symbol].append((index, float(coefficient)))

        # Symbols that differ only in k share one series: groups[duration, h][k] is M_k's vector.
        groups: dict[tuple[float, float], dict[int, State]] = defaultdict(dict)
        for (duration, h, k), scalar_terms in terms_by_symbol.items():
            groups[duration, h][k] = self.backend.combine(tuple(scalar_terms), values)

        # Apply the moments inside each exp(duration A). That exponential then shares the series
        # of the moments whose step has the same length.
        inner: dict[float, State] = {}
        for duration, h in list(groups):
            if duration != 0:
                x = self._apply_series(h, groups.pop((duration, h)))
                inner[duration] = inner[duration] + x if duration in inner else x
        for duration, x in inner.items():
            groups[0.0, duration][_NO_MOMENT] = x

        parts = [self._apply_series(h, vectors) for (_, h), vectors in groups.items()]
        return sum(parts[1:], start=parts[0])

    def _apply_series(self, h: float, vectors: Mapping[int, State]) -> State:
        """Return exp(h A) vectors[_NO_MOMENT] plus the sum over k of M_k vectors[k]."""
        x = vectors.get(_NO_MOMENT)
        if h == 0:  # then exp(h A) = I and every moment is 0
            return x if x is not None else 0.0 * next(iter(vectors.values()))
        if self._ellipse.products(h) > _MAX_PRODUCTS:
            raise ValueError(
                f"a step of {h:.3g} with this A, of norm about {2 * self._ellipse.radius:.3g}, "
                f'takes over {_MAX_PRODUCTS:,} products; pass a dense A, or use solver="bdf"'
            )

        powers = [k for k in vectors if k != _NO_MOMENT]
        substeps = self._ellipse.substeps(h)
        series = _faber_coefficients(self._ellipse, h / substeps, max(vectors) + 1, self._precision)
        for substep in range(substeps):
            coefficients = [_substep_moment(series, k, substep, substeps) for k in powers]
            operands = [vectors[k] for k in powers]
            if x is not None:
                coefficients.append(series[0])
                operands.append(x)
            x = self._clenshaw(np.transpose(coefficients).tolist(), operands)
        return x

    def _clenshaw(self, coefficients: list[list[complex]], operands: list[State]) -> State:
        """Return the sum over n and i of coefficients[n][i] F_n(A) operands[i].

        With Z = (A - centre) / radius, the Faber polynomials of the ellipse are

            F_0 = 1,  F_1 = Z,  F_2 = Z^2 - 2 flatness,  F_(n+1) = Z F_n - flatness F_(n-1)

        Clenshaw's recurrence runs from the highest n down, with one product with A for each:

            b_n = (sum over i of coefficients[n][i] operands[i]) + Z b_(n+1) - flatness b_(n+2)
        """
        backend = self.backend
        radius = self._ellipse.radius
        flatness = self._ellipse.flatness
        shift = -self._ellipse.centre / radius
        count = len(operands)

        b_1 = backend.combine(tuple(enumerate(coefficients[-1])), operands)
        b_2 = None
        for n in range(len(coefficients) - 2, -1, -1):
            values = [*operands, backend.apply(self._A, b_1), b_1, b_2]
            terms = [*enumerate(coefficients[n]), (count, 1 / radius), (count + 1, shift)]
            if b_2 is not None:
                terms.append((count + 2, -flatness if n > 0 else -2 * flatness))
            b_2 = b_1
            b_1 = backend.combine(tuple(terms), values)
        return b_1


def _substep_moment(series: Array, k: int, substep: int, substeps: int) -> Array:
    """Return the series of one substep's part of the whole step's moment M_k.

    The fraction of the whole step is (substep + r) / substeps, where r is that of the substep.
    The binomial theorem expands its k-th power in the substep's own moments.
    """
    return sum(
        math.comb(k, m) * substep ** (k - m) / substeps**k * series[1 + m] for m in range(k + 1)
    )
