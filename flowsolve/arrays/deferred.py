"""Weights that are computed when their step is taken, so that a long plan holds no arrays."""

import operator
from collections.abc import Callable
from typing import Any

from flowsolve.arrays.operators import Weight


def _operation(function: Callable[[Weight, Weight], Weight], *, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: Deferred(function, other, self)
    return lambda self, other: Deferred(function, self, other)


class Deferred:
    """`function(*arguments)`, not yet called. It adds and composes as any weight does."""

    __slots__ = ("arguments", "function")
    __array_ufunc__ = None  # NumPy defers to the operators below

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    __add__, __radd__ = _operation(operator.add), _operation(operator.add, reflected=True)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, reflected=True)
    __mul__, __rmul__ = _operation(operator.mul), _operation(operator.mul, reflected=True)
    __truediv__ = _operation(operator.truediv)

    def __neg__(self) -> "Deferred":
        return Deferred(operator.mul, -1.0, self)


class Costly(Deferred):
    """A value that is worth keeping from one row of a plan to the next."""

    __slots__ = ()


class Evaluator:
    """Computes the weights of one row after another. What they share is computed once."""

    def __init__(self) -> None:
        self._known: dict[Deferred, Weight] = {}
        self._carried: dict[Deferred, Weight] = {}

    def __call__(self, weight: Weight) -> Weight:
        if not isinstance(weight, Deferred):
            return weight
        if weight in self._carried:
            self._known[weight] = self._carried.pop(weight)
        elif weight not in self._known:
            self._known[weight] = weight.function(*map(self, weight.arguments))
        return self._known[weight]

    def end_row(self) -> None:
        self._carried = {key: value for key, value in self._known.items() if type(key) is Costly}
        self._known = {}
