"""The coefficients that multiply a state.

On the host a weight is a Python number, a NumPy array (a diagonal) or a `Matrix`. All three add
and compose with + and *, so one formula serves every kind of A.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Weight: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Diagonal:
    """An array of any shape that multiplies the state entry by entry, with broadcasting."""

    values: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.values, dtype=dtype)


class Matrix:
    """A square matrix that acts on the state's last axis. A number added is that multiple of I."""

    __slots__ = ("values",)
    __array_ufunc__ = None  # NumPy scalars defer to the operators below

    def __init__(self, values: Any) -> None:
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


def as_operator(value: Any) -> Weight:
    """Read a user's A or G as a weight, leaving its arrays on their backend."""
    if isinstance(value, Diagonal):
        return value.values if hasattr(value.values, "shape") else np.asarray(value.values)
    if isinstance(value, int | float | complex):
        return value * 1.0
    array = value if hasattr(value, "ndim") else np.asarray(value)
    if hasattr(array, "toarray"):  # a SciPy sparse matrix
        array = array.toarray()
    if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
        raise TypeError(f"A must be a number, an array or fs.Diagonal(array), not {value!r}")
    if array.ndim < 2:
        return array
    if array.ndim > 2 or array.shape[0] != array.shape[1]:
        raise ValueError(
            f"A has shape {tuple(array.shape)}, which is no square matrix; "
            "to multiply entry by entry, pass fs.Diagonal(A)"
        )
    return Matrix(np.asarray(array) if isinstance(array, np.matrix) else array)


def entries(weight: Weight) -> Any:
    return weight.values if isinstance(weight, Matrix) else weight


def like(weight: Weight, values: Any) -> Weight:
    """`values` as the same kind of weight."""
    return Matrix(values) if isinstance(weight, Matrix) else values


def apply(weight: Weight, x: Any) -> Any:
    return x @ weight.values.T if isinstance(weight, Matrix) else weight * x


def check_fits(weight: Weight, shape: tuple[int, ...]) -> None:
    own = tuple(np.shape(entries(weight)))
    if isinstance(weight, Matrix):
        fits = shape[-1:] == own[-1:]
    else:
        pairs = zip(own[::-1], shape[::-1], strict=False)
        fits = len(own) <= len(shape) and all(size in (1, full) for size, full in pairs)
    if not fits:
        raise ValueError(
            f"A has shape {own} and cannot act on a state of shape {shape}: a matrix acts on "
            "the last axis, and a diagonal must broadcast to the state"
        )
