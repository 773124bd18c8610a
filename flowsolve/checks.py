"""Argument checks whose errors name the cause and the fix."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from flowsolve.arrays.host import wants_gradient


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be {limits}, not {value}")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def finite_numbers(name: str, values: Any) -> tuple[float, ...]:
    """The floats in a list, or in a 1-D array of any backend."""
    refuse_gradient(name, values)
    if isinstance(values, Iterable) and not hasattr(values, "tolist"):
        values = values if isinstance(values, Collection) else tuple(values)
        refuse_gradient(name, *[value for value in values if type(value) is not float])
    try:
        numbers = tuple(map(float, values.tolist() if hasattr(values, "tolist") else values))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a flat sequence of numbers, not {values!r}") from None
    if not all(map(math.isfinite, numbers)):
        index = [math.isfinite(number) for number in numbers].index(False)
        raise ValueError(f"{name} must be finite, but index {index} is {numbers[index]}")
    return numbers


def refuse_gradient(name: str, *values: object) -> None:
    """For values that are about to become Python floats."""
    if any(map(wants_gradient, values)):
        raise ValueError(
            f"{name} is read on the host, so it cannot be traced or get a gradient; detach it or "
            "pass plain numbers. Only span= gets one, from an adaptive solver (rtol=) "
            "with a torch or JAX state"
        )


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value
