"""Wrap torch networks as models for `flowsolve.solve`."""
