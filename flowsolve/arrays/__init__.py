"""Everything that the library does to arrays, for NumPy, torch and JAX.

A solve asks `dispatch.backend_for` for the `Backend` of its state, and uses only that interface.
"""
