"""The coefficients that multiply a state.

On the host a weight is a Python number, a NumPy array (a diagonal) or a `Matrix`. All three add
and compose with + and *, so one formula serves every kind of A.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from flowsolve.arrays.aliases import Array, DType

Weight: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Diagonal:
    """An array of any shape that multiplies the state entry by entry, with broadcasting."""

    values: Array

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype)


class Matrix:
    """A square matrix that acts on the state's last axis. A number added is that multiple of I."""

    __slots__ = ("values",)
    __array_ufunc__ = None  # NumPy scalars defer to the operators below

    def __init__(self, values: Array) -> None:
        self.values = values

    def __add__(self, other: Weight) -> "Matrix":
        if isinstance(other, Matrix):
            return Matrix(self.values + other.values)
        return Matrix(self.values + other * np.eye(len(self.values)))

    def __sub__(self, other: Weight) -> "Matrix":
        return Matrix(self.values - other.values) if isinstance(other, Matrix) else self + -other

    def __mul__(self, other: Weight) -> "Matrix":
        if isinstance(other, Matrix):
            return Matrix(self.values @ other.values)
        return Matrix(self.values * other)

    def __truediv__(self, number: float) -> "Matrix":
        return Matrix(self.values / number)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Sparse:
    """SciPy's sparse matrix or `LinearOperator`, on the state's last axis. It is only applied."""

    values: Array


def dense(weight: Weight, limit: int = 5000) -> Weight:
    """A weight that functions of a matrix can be taken of. A sparse one may have `limit` rows."""
    if not isinstance(weight, Sparse):
        return weight
    if (size := weight.values.shape[0]) > limit:
        raise ValueError(
            f"A is sparse with {size:,} rows, and this needs it dense, which is done up to "
            f'{limit:,} rows. Use a constant A with `propagate` or `solve`, or solver="rk4" or '
            '"adams", which keep it sparse'
        )
    A = weight.values
    return Matrix(np.asarray(A @ np.eye(size)) if is_operator(A) else A.toarray())


def is_operator(A: object) -> bool:
    """SciPy's `LinearOperator` is callable, but is no function of time."""
    return hasattr(A, "matvec")


def as_operator(value: Array) -> Weight:
    """Read a user's A or G as a weight, leaving its arrays on their backend."""
    if isinstance(value, Diagonal):
        return value.values if hasattr(value.values, "shape") else np.asarray(value.values)
    if isinstance(value, int | float | complex):
        return value * 1.0
    array: Array = value if hasattr(value, "ndim") else np.asarray(value)
    is_sparse = hasattr(array, "toarray")  # SciPy's
    if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
        raise TypeError(f"A must be a number, an array or fs.Diagonal(array), not {value!r}")
    if array.ndim < 2:
        return array.toarray() if is_sparse else array
    if array.ndim > 2 or array.shape[0] != array.shape[1]:
        raise ValueError(
            f"A has shape {tuple(array.shape)}, which is no square matrix; "
            "to multiply entry by entry, pass fs.Diagonal(A)"
        )
    if is_sparse or is_operator(array):
        return Sparse(array.tocsr() if is_sparse else array)
    return Matrix(np.asarray(array) if isinstance(array, np.matrix) else array)


def entries(weight: Weight) -> Array:
    return weight.values if isinstance(weight, (Matrix, Sparse)) else weight


def like(weight: Weight, values: Array) -> Weight:
    """`values` as the same kind of weight."""
    return Matrix(values) if isinstance(weight, Matrix) else values


def same_entries(ours: Weight, theirs: Weight) -> bool:
    """Whether two weights on the host are equal."""
    a, b = entries(ours), entries(theirs)
    if type(ours) is not type(theirs) or np.shape(a) != np.shape(b):
        return False
    return bool((a != b).nnz == 0 if isinstance(ours, Sparse) else np.all(np.asarray(a == b)))


def apply(weight: Weight, x: Array) -> Array:
    if type(weight) is Sparse:
        if type(x) is np.ndarray and x.ndim == 1:
            return weight.values @ x
        return (weight.values @ x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape)
    return x @ weight.values.T if isinstance(weight, Matrix) else weight * x


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    # torch.compile finds no dynamic size `in` a tuple.
    return len(shape) <= len(target) and not any(size != 1 and size != to for size, to in pairs)


def check_fits(weight: Weight, shape: tuple[int, ...]) -> None:
    own = tuple(np.shape(entries(weight)))
    fits = shape[-1:] == own[-1:] if isinstance(weight, Matrix | Sparse) else broadcasts(own, shape)
    if not fits:
        raise ValueError(
            f"A has shape {own} and cannot act on a state of shape {shape}: a matrix acts on "
            "the last axis, and a diagonal must broadcast to the state"
        )
