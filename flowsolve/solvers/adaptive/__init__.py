"""Solvers that choose their own steps. `base.py` says how the parts meet."""
