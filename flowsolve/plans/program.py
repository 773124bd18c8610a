# MOVED
from flowsolve.plans.compiled import CompiledPlan as Program  # noqa: F401
