# MOVED
from flowsolve.arrays.backend import Backend as Backend
from flowsolve.arrays.backend import Operands as Operands
from flowsolve.arrays.backend import RunningMean as Mean  # noqa: F401
from flowsolve.arrays.backend import Terms as Terms
