"""The choice of a backend for a state."""

import sys
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend
from flowsolve.arrays.jax_backend import JaxBackend
from flowsolve.arrays.nested import NestedBackend, PytreeBackend
from flowsolve.arrays.numpy_backend import NumberBackend, NumpyBackend
from flowsolve.arrays.torch_backend import TorchBackend
from flowsolve.arrays.types import Array, State


def backend_for(x: State) -> Backend:
    """Return a new backend for a state. It holds a copy of the state as `start`."""
    # A library that has not been imported cannot have made x, so neither is imported here.
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        return TorchBackend(x)
    jax = sys.modules.get("jax")
    if jax and isinstance(x, jax.Array):
        return JaxBackend(x)
    if jax and not isinstance(x, (np.ndarray, Number)) and _is_general_pytree(x, jax):
        arrays, treedef = jax.tree.flatten(x)
        return PytreeBackend(treedef, [JaxBackend(jax.numpy.asarray(array)) for array in arrays])

    if isinstance(x, (Mapping, tuple)) and not is_one_array(x):
        return _nested_backend_for(x)
    if type(x) in (bool, int, float, complex):
        return NumberBackend(x)
    return NumpyBackend(x)


def is_one_array(node: object) -> bool:
    """Return whether a container in a state is one array: a list, or a tuple of numbers."""
    if isinstance(node, tuple):
        return all(isinstance(entry, Number) for entry in node)
    return isinstance(node, list)


def _is_general_pytree(x: State, jax: Any) -> bool:
    """Return whether a state holds JAX arrays in other containers than tuples and dicts."""
    nodes = trees.leaves(x, is_one_array)
    containers = [
        node for node in nodes if not hasattr(node, "shape") and not isinstance(node, Number)
    ]
    if not containers:
        return False
    in_containers = jax.tree.leaves(x if any(node is None for node in containers) else containers)
    return any(isinstance(leaf, jax.Array) for leaf in in_containers)


def _nested_backend_for(x: State) -> NestedBackend:
    """Return the backend for a tuple or dict of arrays, which must all be of one library."""
    arrays: list[Array] = trees.leaves(x, is_one_array)
    if not arrays:
        raise ValueError(f"the state holds no array: {x!r}")

    leaves = [backend_for(array) for array in arrays]
    not_numpy = [leaf for leaf in leaves if leaf.library != "numpy"]
    if not_numpy:
        leaves = [
            _in_library_of(not_numpy[0], array, leaf)
            for array, leaf in zip(arrays, leaves, strict=True)
        ]

    structure = trees.with_leaves(x, range(len(leaves)), is_one_array)
    return NestedBackend(structure, leaves)


def _in_library_of(main: Backend, array: Array, leaf: Backend) -> Backend:
    """Return an array's backend `leaf`, or for a number or a list one in the library of `main`."""
    if hasattr(array, "shape"):
        if leaf.library != main.library:
            raise TypeError(
                f"the state mixes {main.library} and {leaf.library} arrays; convert them to one"
            )
        return leaf

    dtype = main.xp.complex64 if leaf.is_complex else main.xp.float32
    if main.is_double:
        dtype = main.xp.promote_types(dtype, main.xp.float64)
    return backend_for(main.cast(array, dtype))
