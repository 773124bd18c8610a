"""The kinds of ODE, with their schedules and Green's functions."""
