"""Checks of arguments, whose errors name the argument and say what it must be."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from flowsolve.arrays.host import wants_gradient


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return the argument as an int, or raise unless it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be {limits}, not {value}")
    return int(value)


def positive_number(name: str, value: object) -> float:
    """Return the argument as a float, or raise unless it is positive and finite."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def finite_numbers(name: str, values: Any) -> tuple[float, ...]:
    """Return an iterable or a 1-D array as floats, or raise unless they are all finite."""
    check_no_gradient(name, values)
    if hasattr(values, "tolist"):
        items = values.tolist()
    elif isinstance(values, Iterable):
        items = tuple(values)
        check_no_gradient(name, *[item for item in items if type(item) is not float])
    else:
        items = values

    try:
        numbers = tuple(map(float, items))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a flat sequence of numbers, not {values!r}") from None

    if not all(map(math.isfinite, numbers)):
        index = [math.isfinite(number) for number in numbers].index(False)
        raise ValueError(f"{name} must be finite, but index {index} is {numbers[index]}")
    return numbers


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return the argument, or raise unless it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def check_no_gradient(name: str, *values: object) -> None:
    """Raise if turning the values into Python floats would silently lose a gradient."""
    if any(map(wants_gradient, values)):
        raise ValueError(
            f"{name} is read on the host, so it cannot be traced or get a gradient; detach it or "
            "pass plain numbers. Only span= and save_at= get a gradient, and only from an adaptive "
            "solver (rtol=) with a torch or JAX state"
        )
