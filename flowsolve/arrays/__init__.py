"""All that the library does to arrays, on NumPy, torch and JAX."""
