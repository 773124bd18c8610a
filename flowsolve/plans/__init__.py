"""What a solver is, and how its plan of coefficients is made, stored, compiled and run.

Each module imports only those before it: cache, lazy, grids, report, coefficients, plan_file,
compiled, recording, ivp, solver, stepper, plan.
"""
