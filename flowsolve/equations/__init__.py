"""The kinds of ODE that can be solved, with their noise schedules and Green's functions.

`ode.ODE` is the interface, and serves a bare callable. `FlowODE` and `LinearODE` extend it.
"""
