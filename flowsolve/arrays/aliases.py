# MOVED
from flowsolve.arrays.types import Array as Array
from flowsolve.arrays.types import DType as DType
from flowsolve.arrays.types import Model as Model
from flowsolve.arrays.types import Span as Span
from flowsolve.arrays.types import State as State
from flowsolve.arrays.types import Time as Time
from flowsolve.arrays.types import Times as Times
from flowsolve.arrays.types import VectorField as Field  # noqa: F401
