# MOVED
from flowsolve.errors import SolveError as SolveError
from flowsolve.solution import Solution as Solution
from flowsolve.solution import Step as Step
