"""Which backend serves a state."""

import sys
from collections.abc import Mapping
from numbers import Number

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend, NumberBackend
from flowsolve.arrays.jax_backend import JaxBackend
from flowsolve.arrays.nested import NestedBackend
from flowsolve.arrays.torch_backend import TorchBackend


def backend_for(x: State) -> Backend:
    """Neither torch nor JAX is imported here: whoever holds such an array has done it."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return TorchBackend(x)
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return JaxBackend(x)
    if isinstance(x, (Mapping, tuple)) and not is_one_array(x):
        return _nested(x)
    return NumberBackend(x) if type(x) in (bool, int, float, complex) else Backend(x)


def is_one_array(node: object) -> bool:
    """Whether a list, tuple or mapping in a state stands for one array."""
    if isinstance(node, tuple):
        return all(isinstance(entry, Number) for entry in node)
    return isinstance(node, list)


def _nested(x: State) -> NestedBackend:
    """Plain numbers and lists join the library of the arrays beside them."""
    arrays: list[Array] = trees.leaves(x, is_one_array)
    if not arrays:
        raise ValueError(f"the state holds no array: {x!r}")
    leaves = [backend_for(array) for array in arrays]
    if main := next((leaf for leaf in leaves if leaf.library != "numpy"), None):
        for index, (array, leaf) in enumerate(zip(arrays, leaves, strict=True)):
            if not hasattr(array, "shape"):
                dtype = main.xp.complex64 if leaf.is_complex else main.xp.float32
                dtype = main.xp.promote_types(dtype, main.xp.float64) if main.is_double else dtype
                leaves[index] = backend_for(main.cast(array, dtype))
            elif leaf.library != main.library:
                raise TypeError(
                    f"the state mixes {main.library} and {leaf.library} arrays; convert them to one"
                )
    return NestedBackend(trees.with_leaves(x, range(len(leaves)), is_one_array), leaves)
