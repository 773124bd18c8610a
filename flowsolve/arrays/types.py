"""The type aliases and the model protocol that the library's annotations use."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, SupportsFloat, TypeAlias

Array: TypeAlias = Any
"""A NumPy, torch or JAX array. The three have no static type in common."""

DType: TypeAlias = Any
"""The dtype of such an array."""

State: TypeAlias = Any
"""A number, an array, or nested tuples and dicts of them."""

Time: TypeAlias = Any
"""A time as a model receives it: a 0-d tensor if the state is a torch tensor, and else a float."""

Times: TypeAlias = Iterable[SupportsFloat]
"""A list or a 1-D array of times."""

Span: TypeAlias = tuple[float, float]
"""The start and the end of a solve. The end may be the smaller."""

VectorField: TypeAlias = Callable[[State, float], State]
"""A function from (x, t) to x', with both states in the working dtype."""


class Model(Protocol):
    """A function `model(x, t, **kwargs)` whose output has the shape of x.

    The solvers also read these optional attributes:

    - `takes_float_time`: if true, t is a Python float on every backend.
    - `copies_state`: if true, the model never writes to x, so the solver need not copy it.
    - `compute_dtype`: the precision that it computes in, if that is lower than its output's.
    - `for_grid(nodes, schedule)`: returns the model to use in a solve on these nodes.
    - `prepared()`: a context manager that does the setup for a series of calls once, and yields
      the function to call.
    """

    def __call__(self, x: State, t: Time, /, *args: Any, **kwargs: Any) -> State: ...
