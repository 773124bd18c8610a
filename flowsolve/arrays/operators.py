"""Weights: the coefficients that multiply a state.

On the host, a weight is a Python number, a NumPy array (a diagonal) or a `Matrix`. All three add
with + and compose with *, so that one formula for a solver's coefficients serves every kind of A.
A `Deferred` weight does so too, but is only computed when its step is taken.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from flowsolve.arrays.types import Array, DType

Weight: TypeAlias = Any

_MAX_DENSE_ROWS = 5000  # 200 MB in float64


@dataclass(frozen=True, eq=False)
class Diagonal:
    """An A for a `LinearODE` that multiplies the state entry by entry, with broadcasting.

    A plain 2-D array counts as a matrix. Wrap it in `Diagonal` if it holds one rate for each entry
    of the state instead.

    Args:
        values: the rates, as an array of any shape that broadcasts to the state's.

    Example:
        >>> import numpy as np
        >>> import flowsolve as fs
        >>> rates = np.array([[0.0, -1.0], [-2.0, -3.0]])
        >>> fs.solve(fs.LinearODE(fs.Diagonal(rates)), np.ones((2, 2)), steps=1).x.round(3)
        array([[1.   , 0.368],
               [0.135, 0.05 ]])
    """

    values: Array

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype)


class Matrix:
    """A square matrix that acts on the state's last axis.

    `*` between two matrices is the matrix product. Adding a number adds that multiple of I.
    """

    __slots__ = ("values",)
    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators below

    def __init__(self, values: Array) -> None:
        self.values = values

    def __add__(self, other: Weight) -> "Matrix":
        if isinstance(other, Matrix):
            return Matrix(self.values + other.values)
        return Matrix(self.values + other * np.eye(len(self.values)))

    def __sub__(self, other: Weight) -> "Matrix":
        if isinstance(other, Matrix):
            return Matrix(self.values - other.values)
        return self.__add__(-other)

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
    """A sparse matrix or a SciPy `LinearOperator`. It can be applied, but not added or composed."""

    values: Array


def as_weight(value: Array) -> Weight:
    """Return a user's A or G as a weight. Its arrays stay in their own library."""
    if isinstance(value, Diagonal):
        return value.values if hasattr(value.values, "shape") else np.asarray(value.values)
    if isinstance(value, int | float | complex):
        return value * 1.0  # an integer becomes a float

    array: Array = value if hasattr(value, "ndim") else np.asarray(value)
    if isinstance(array, np.ndarray) and not is_numeric(array):
        raise TypeError(f"A must be a number, an array or fs.Diagonal(array), not {value!r}")
    if array.ndim < 2:
        return array.toarray() if is_scipy_sparse(array) else array
    if array.ndim > 2 or array.shape[0] != array.shape[1]:
        raise ValueError(
            f"A has shape {tuple(array.shape)}, which is not a square matrix; "
            "to multiply entry by entry, pass fs.Diagonal(A)"
        )

    if is_scipy_sparse(array):
        return Sparse(array.tocsr())
    if is_operator(array):
        return Sparse(array)
    return Matrix(np.asarray(array) if isinstance(array, np.matrix) else array)


def is_numeric(array: Array) -> bool:
    """Return whether a NumPy array holds booleans, integers, floats or complex numbers."""
    return array.dtype.kind in "biufc"


def is_scipy_sparse(A: object) -> bool:
    """Return whether A is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(A, "toarray")


def is_operator(A: object) -> bool:
    """Return whether A is a SciPy `LinearOperator`, which is callable but not a function of t."""
    return hasattr(A, "matvec")


def entries(weight: Weight) -> Array:
    """Return the number or array that a weight holds."""
    return weight.values if isinstance(weight, (Matrix, Sparse)) else weight


def with_entries(weight: Weight, values: Array) -> Weight:
    """Return `values` as a `Matrix` if the weight is one, and else as they are."""
    return Matrix(values) if isinstance(weight, Matrix) else values


def same_entries(first: Weight, second: Weight) -> bool:
    """Return whether two weights on the host are equal."""
    a, b = entries(first), entries(second)
    if type(first) is not type(second) or np.shape(a) != np.shape(b):
        return False
    if isinstance(first, Sparse):
        return bool((a != b).nnz == 0)
    return bool(np.all(np.asarray(a == b)))


def to_dense(weight: Weight, max_rows: int = _MAX_DENSE_ROWS) -> Weight:
    """Return a `Sparse` weight as a `Matrix`, and any other as it is."""
    if not isinstance(weight, Sparse):
        return weight

    A = weight.values
    rows = A.shape[0]
    if rows > max_rows:
        raise ValueError(
            f"A is sparse with {rows:,} rows, and this needs it dense, which is done up to "
            f'{max_rows:,} rows. Use a constant A with `propagate` or `solve`, or solver="rk4" or '
            '"adams", which keep it sparse'
        )
    return Matrix(np.asarray(A @ np.eye(rows)) if is_operator(A) else A.toarray())


def apply(weight: Weight, x: Array) -> Array:
    """Return a weight times a NumPy or torch array. Callers use `Backend.apply`."""
    if type(weight) is Sparse:
        if type(x) is np.ndarray and x.ndim == 1:
            return weight.values @ x
        vectors = x.reshape(-1, x.shape[-1]).T
        return (weight.values @ vectors).T.reshape(x.shape)
    if isinstance(weight, Matrix):
        return x @ weight.values.T
    return weight * x


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Return whether an array of `shape` can be broadcast to `target`."""
    if len(shape) > len(target):
        return False
    # Not `size in (1, wanted)`, because torch.compile gets that wrong for a dynamic size.
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return not any(size != 1 and size != wanted for size, wanted in pairs)


def check_fits(weight: Weight, state_shape: tuple[int, ...]) -> None:
    """Raise unless the weight can multiply a state of this shape."""
    shape = tuple(np.shape(entries(weight)))
    if isinstance(weight, Matrix | Sparse):
        fits = shape[-1:] == state_shape[-1:]
    else:
        fits = broadcasts(shape, state_shape)
    if not fits:
        raise ValueError(
            f"A has shape {shape} and cannot act on a state of shape {state_shape}: a matrix acts "
            "on the last axis, and a diagonal must broadcast to the state"
        )


class Deferred:
    """The weight `function(*arguments)`, not yet computed. Its arguments may be deferred too.

    A long plan for a large A holds these in place of arrays, which would fill the memory.
    """

    __slots__ = ("arguments", "function")
    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators below

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __add__(self, other: Weight) -> "Deferred":
        return Deferred(operator.add, self, other)

    def __radd__(self, other: Weight) -> "Deferred":
        return Deferred(operator.add, other, self)

    def __sub__(self, other: Weight) -> "Deferred":
        return Deferred(operator.sub, self, other)

    def __rsub__(self, other: Weight) -> "Deferred":
        return Deferred(operator.sub, other, self)

    def __mul__(self, other: Weight) -> "Deferred":
        return Deferred(operator.mul, self, other)

    def __rmul__(self, other: Weight) -> "Deferred":
        return Deferred(operator.mul, other, self)

    def __truediv__(self, number: float) -> "Deferred":
        return Deferred(operator.truediv, self, number)

    def __neg__(self) -> "Deferred":
        return Deferred(operator.mul, -1.0, self)


class CachedDeferred(Deferred):
    """A deferred value that is expensive enough to keep for the next step."""

    __slots__ = ()


class DeferredEvaluator:
    """Computes the deferred weights of one step after another, and each shared value once."""

    def __init__(self) -> None:
        self._this_step: dict[Deferred, Weight] = {}
        self._last_step: dict[Deferred, Weight] = {}

    def __call__(self, weight: Weight) -> Weight:
        """Return the value of a weight, whether it is deferred or not."""
        if not isinstance(weight, Deferred):
            return weight
        if weight in self._last_step:
            self._this_step[weight] = self._last_step.pop(weight)
        elif weight not in self._this_step:
            arguments = [self(argument) for argument in weight.arguments]
            self._this_step[weight] = weight.function(*arguments)
        return self._this_step[weight]

    def end_step(self) -> None:
        """Drop all values except the `CachedDeferred` ones that this step used."""
        self._last_step = {
            weight: value
            for weight, value in self._this_step.items()
            if type(weight) is CachedDeferred
        }
        self._this_step = {}
