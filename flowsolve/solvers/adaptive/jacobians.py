"""The Jacobian of an implicit method: reading the user's, and finding and using its sparsity."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowsolve.arrays.host import to_host
from flowsolve.arrays.operators import is_scipy_sparse
from flowsolve.arrays.types import Array

MAX_SMALL_SIZE = 50
"""Up to this many values, a dense Jacobian costs too little to look for anything better."""
_PROBED_COLUMNS = 12
"""Enough neighbours to include each variable of a sample, or of a grid point, in most models."""
_MAX_BAND_FILL = 20
"""A band is used if it has at most this many entries for each one that the pattern has."""
_RELATIVE_STEP = 3e-4
"""The square root of float32's precision."""


def read_matrix(name: str, matrix: Any, size: int) -> Any:
    """Return the user's Jacobian or pattern as a SciPy sparse matrix or a NumPy array.

    It has a row and a column for each entry of the flattened state. A stack of matrices, one for
    each sample, is the block diagonal of that.
    """
    if not is_scipy_sparse(matrix):
        matrix = to_host(matrix)
        if matrix.size == size**2:
            return matrix.reshape(size, size)
        if matrix.ndim == 3 and matrix.shape[1] == matrix.shape[2]:
            from scipy import sparse

            samples, width, _ = matrix.shape
            layout = (matrix, np.arange(samples), np.arange(samples + 1))
            matrix = sparse.bsr_array(layout, shape=(samples * width, samples * width)).tocsc()

    if matrix.shape != (size, size):
        raise ValueError(
            f"{name} has shape {matrix.shape}, but the state has {size} values; give a matrix of "
            f"shape ({size}, {size}), or a stack with one square matrix for each sample"
        )
    return matrix


def as_dense(matrix: Any) -> Array:
    """Return a matrix as a NumPy array."""
    return matrix.toarray() if is_scipy_sparse(matrix) else matrix


def as_real(matrix: Any, is_complex: bool, pattern: bool = False) -> Any:
    """Return the matrix that acts on a vector of alternating real and imaginary parts."""
    from scipy import sparse

    if pattern:
        matrix = sparse.csc_array(matrix).astype(bool)
        return sparse.kron(matrix, np.ones((2, 2)), "csc") if is_complex else matrix
    if not is_complex:
        return matrix
    kron: Any = sparse.kron if is_scipy_sparse(matrix) else np.kron
    return kron(matrix.real, np.eye(2)) + kron(matrix.imag, np.array([[0.0, -1.0], [1.0, 0.0]]))


def find_band(f: Callable[[Array], Array], y: Array, floors: Array) -> tuple[int, int] | None:
    """Return how far the Jacobian reaches below and above its diagonal, or None if that is far.

    A batch of independent samples has such a band, and so has a one-dimensional PDE. Only the
    first, the last and a few middle columns are measured. A Jacobian that misses some entries slows
    Newton's iteration down, but the solver still tests each step's error.
    """
    size = len(y)
    if size <= MAX_SMALL_SIZE:
        return None

    # Move away from zeros, at which a product such as y_1 y_2 would hide what it depends on.
    steps = _RELATIVE_STEP * (abs(y) + floors)
    y = y + steps
    slope = f(y)

    lower = upper = 0
    for column in (0, size - 1, *range(size // 2, size // 2 + _PROBED_COLUMNS)):
        moved = y.copy()
        moved[column] += 10 * steps[column]
        rows = np.flatnonzero(f(moved) != slope)
        lower = max(lower, int(rows.max(initial=column)) - column)
        upper = max(upper, column - int(rows.min(initial=column)))
        if lower + upper > size / 4:
            return None
    return lower, upper


def band_pattern(size: int, lower: int, upper: int) -> Any:
    """Return the pattern of a band."""
    from scipy import sparse

    offsets = range(-lower, upper + 1)
    return sparse.diags_array([1.0] * len(offsets), offsets=offsets, shape=(size, size)).tocsc()


def reorder_to_band(pattern: Any) -> tuple[Array, int, int] | None:
    """Return an order of the entries that makes a pattern a narrow band, and its two widths.

    The order is None if the entries' own is as good as that of reverse Cuthill-McKee. The result is
    None if the band would be mostly empty.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size = pattern.shape[0]
    rows, columns = pattern.nonzero()

    def widths(offsets: Array) -> tuple[int, int]:
        return int(offsets.max(initial=0)), -int(offsets.min(initial=0))

    order = reverse_cuthill_mckee(pattern)
    places = np.argsort(order)
    own = widths(rows - columns)
    reordered = widths(places[rows] - places[columns])
    lower, upper = min(own, reordered, key=sum)
    if (lower + upper + 1) * size > _MAX_BAND_FILL * max(len(rows), size):
        return None
    return None if (lower, upper) == own else order, lower, upper


class CoarseDifferences:
    """Computes a Jacobian by forward differences whose steps suit a model in float32.

    Columns of the pattern that have no row in common take one model call together.
    """

    def __init__(self, f: Callable[[float, Array], Array], floors: Array, pattern: Any) -> None:
        self._f = f
        self._floors = floors
        self._pattern = pattern
        self._groups = np.arange(len(floors)) if pattern is None else _group_columns(pattern)

    def __call__(self, time: float, y: Array) -> Any:
        from scipy import sparse

        steps = _RELATIVE_STEP * (abs(y) + self._floors)
        slope = self._f(time, y)
        moves = (steps * (self._groups == group) for group in range(self._groups.max() + 1))
        changes = np.array([self._f(time, y + move) - slope for move in moves], float).T
        if self._pattern is None:
            return changes / steps

        rows, columns = self._pattern.nonzero()
        entries = changes[rows, self._groups[columns]] / steps[columns]
        return sparse.csc_array((entries, (rows, columns)), shape=self._pattern.shape)


def _group_columns(pattern: Any) -> Array:
    """Give each column the lowest group in which no other column has one of its rows."""
    overlaps = (pattern.T @ pattern).tocsr()
    groups = np.full(pattern.shape[1], -1)
    for column in range(len(groups)):
        neighbours = overlaps.indices[overlaps.indptr[column] : overlaps.indptr[column + 1]]
        taken = set(groups[neighbours].tolist())
        groups[column] = min(set(range(len(taken) + 1)) - taken)
    return groups
