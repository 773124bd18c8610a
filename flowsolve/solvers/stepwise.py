# MOVED
from flowsolve.solvers.step_solver import StepSolver as StepSolver
