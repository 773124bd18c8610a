"""What the library's annotations mean."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, SupportsFloat, TypeAlias

Array: TypeAlias = Any
"""An array of NumPy, torch or JAX, which share no static type."""
DType: TypeAlias = Any
State: TypeAlias = Any
"""A number, an array, or tuples and dicts of them."""
Time: TypeAlias = Any
"""A time as a model receives it: a float or, beside a torch state, a 0-d tensor."""
Times: TypeAlias = Iterable[SupportsFloat]
"""A list or a 1-D array of times."""
Span: TypeAlias = tuple[float, float]
Field: TypeAlias = Callable[[State, float], State]
"""The whole velocity, as a function of a state in the working dtype."""


class Model(Protocol):
    """`model(x, t, **kwargs)`. It may have four attributes more.

    `takes_float_time` asks for t as a Python float on every backend. `prepared()` is a context
    that gives the model for a run of calls, with what they share done once. `compute_dtype` names
    a precision that is lower than that of its outputs. `copies_state` promises that it never writes
    to x, and so needs no copy.
    """

    def __call__(self, x: State, t: Time, /, *args: Any, **kwargs: Any) -> State: ...
