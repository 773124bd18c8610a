"""Nested tuples, lists and mappings. Whatever else they hold, None included, is a leaf.

Pytree libraries take a mapping of an unregistered class, such as a tokenizer's output, for a leaf.
These functions open every mapping, keep its order, and are traced by `torch.compile`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flowsolve.arrays.aliases import Array

IsLeaf = Callable[[Any], bool] | None
"""Says which tuples, lists or mappings to leave whole."""


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None
) -> Any:
    """`tree` with each leaf replaced by `function(leaf, *the same leaf of the others)`.

    Tuples, namedtuples and lists keep their type, and mappings become dicts.
    """
    columns = [leaves_beside(tree, other, is_leaf=is_leaf) for other in others]
    mapped = [function(*each) for each in zip(leaves(tree, is_leaf), *columns, strict=True)]
    return with_leaves(tree, mapped, is_leaf)


def map_named(
    function: Callable[[str, Any], Any], tree: Any, name: str = "", is_leaf: IsLeaf = None
) -> Any:
    """`map_leaves`, with the leaf's place for a first argument."""
    named = named_leaves(tree, name, is_leaf)
    return with_leaves(tree, [function(place, leaf) for place, leaf in named.items()], is_leaf)


def named_leaves(tree: Any, name: str = "", is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves in order, by their places, as in `name['a'][0]`."""
    keys = _keys(tree, is_leaf)
    if keys is None:
        return {name: tree}
    found: dict[str, Any] = {}
    for key in keys:
        found.update(named_leaves(tree[key], f"{name}[{key!r}]", is_leaf))
    return found


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    keys = _keys(tree, is_leaf)
    return [tree] if keys is None else [leaf for key in keys for leaf in leaves(tree[key], is_leaf)]


def leaves_beside(tree: Any, other: Any, name: str = "", is_leaf: IsLeaf = None) -> list[Any]:
    """What `other` holds in the places of `tree`'s leaves."""
    keys = _keys(tree, is_leaf)
    if keys is None:
        return [other]
    if (theirs := _keys(other) or []) != keys and set(theirs) != set(keys):
        raise _mismatch(name, keys, other)
    found = []
    for key in keys:
        found += leaves_beside(tree[key], other[key], f"{name}[{key!r}]", is_leaf)
    return found


def with_leaves(tree: Any, new: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """The structure of `tree` around other leaves, given in the order of `leaves`."""
    remaining, keys = iter(new), _keys(tree, is_leaf)
    if keys is None:
        return next(remaining)
    return _rebuild(tree, keys, [with_leaves(tree[key], remaining, is_leaf) for key in keys])


def overlay(tree: Any, changes: Any, name: str = "", is_leaf: IsLeaf = None) -> Any:
    """The structure of `tree` with the leaves of `changes`.

    A leaf of `changes` stands for all leaves below its place. A key that it omits is left as it is.
    """
    keys = _keys(tree, is_leaf)
    if keys is None:
        return changes
    changed = _keys(changes)
    if changed is None:
        return map_leaves(lambda _: changes, tree, is_leaf=is_leaf)
    if not (set(changed) <= set(keys) if isinstance(changes, Mapping) else changed == keys):
        raise _mismatch(name, keys, changes)
    children = [
        overlay(tree[key], changes[key], f"{name}[{key!r}]", is_leaf)
        if key in changed
        else tree[key]
        for key in keys
    ]
    return _rebuild(tree, keys, children)


def _keys(node: Any, is_leaf: IsLeaf = None) -> list[Any] | None:
    """What indexes the node's children, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        keys = list(range(len(node)))
    elif hasattr(node, "keys") and isinstance(node, Mapping):  # the second test is slow
        keys = list(node.keys())
    else:
        return None
    return None if is_leaf is not None and is_leaf(node) else keys


def _rebuild(node: Any, keys: list[Any], children: list[Any]) -> Any:
    if not isinstance(node, (tuple, list)):
        return dict(zip(keys, children, strict=True))
    return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)


def _mismatch(name: str, keys: list[Any], other: Any) -> ValueError:
    found = _keys(other)
    described = f"a {type(other).__name__}" if found is None else f"the entries {found}"
    return ValueError(f"{name or 'the structure'} needs the entries {keys}, not {described}")


def flatten_arrays(arrays: Sequence[Array], xp: Any, batch_ndim: int = 0) -> Array:
    """Return the arrays joined end to end along one last axis, in the widest of their dtypes.

    The first `batch_ndim` axes, which all arrays share, are kept. `xp` is their array library.
    """
    rows = [
        xp.reshape(array, (*array.shape[:batch_ndim], math.prod(array.shape[batch_ndim:])))
        for array in arrays
    ]
    return xp.concatenate(rows, -1)


def unflatten_array(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Split a result of `flatten_arrays` into arrays of these shapes. They are views if possible."""
    batch_ndim = flat.ndim - 1
    arrays = []
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape[batch_ndim:])
        arrays.append(flat[..., start:stop].reshape(shape))
        start = stop
    return arrays
