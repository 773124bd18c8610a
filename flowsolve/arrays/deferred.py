# MOVED
from flowsolve.arrays.operators import Deferred as Deferred
from flowsolve.arrays.operators import DeferredEvaluator as Evaluator  # noqa: F401
