# MOVED
from flowsolve.equations.propagators import Combiner as Sums  # noqa: F401
