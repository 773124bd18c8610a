# MOVED
from flowsolve.plans.grids import MAX_STEPS as MAX_STEPS
from flowsolve.plans.grids import GridSpec as Layout  # noqa: F401
