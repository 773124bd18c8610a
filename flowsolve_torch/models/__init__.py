"""Networks as models for `flowsolve.solve`."""
