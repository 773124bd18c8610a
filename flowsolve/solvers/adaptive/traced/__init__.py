"""Adaptive solves under `jax.jit`, `jax.vmap` and `jax.grad`. Importing its modules imports JAX."""
