"""The solvers that choose their own steps, to meet a tolerance.

To follow a solve, read `solver.py`, `loop.py`, `method.py` and `adams.py`, in that order.

Three times appear here. The user's is t. A flow is solved in the coordinate u, in which its paths
are nearly straight, and for any other ODE u = t. A method sees only the position s = |u - u_0|,
which rises from 0 at the start of each segment between breaks.
"""
