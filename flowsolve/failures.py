# MOVED
from flowsolve.errors import non_finite_start_error as bad_start  # noqa: F401
