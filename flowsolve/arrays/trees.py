"""Trees: nested tuples, lists and mappings. Anything else in them, even None, is a leaf.

Pytree libraries treat a mapping of an unregistered class, such as a tokenizer's output, as a leaf.
These functions open every mapping and keep its order, and `torch.compile` can trace them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flowsolve.arrays.types import Array

IsLeaf = Callable[[Any], bool] | None
"""A predicate for the tuples, lists or mappings that are to count as leaves."""


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of a tree, depth first."""
    keys = _keys(tree, is_leaf)
    if keys is None:
        return [tree]
    return [leaf for key in keys for leaf in leaves(tree[key], is_leaf)]


def named_leaves(tree: Any, name: str = "", is_leaf: IsLeaf = None) -> dict[str, Any]:
    """Return the leaves in order, keyed by paths such as `name['a'][0]`."""
    keys = _keys(tree, is_leaf)
    if keys is None:
        return {name: tree}

    found: dict[str, Any] = {}
    for key in keys:
        found.update(named_leaves(tree[key], f"{name}[{key!r}]", is_leaf))
    return found


def matching_leaves(tree: Any, other: Any, name: str = "", is_leaf: IsLeaf = None) -> list[Any]:
    """Return what `other` holds at the path of each leaf of `tree`.

    Raises:
        ValueError: if the two differ in structure. The message calls `other` by `name`.
    """
    keys = _keys(tree, is_leaf)
    if keys is None:
        return [other]

    other_keys = _keys(other) or []
    if other_keys != keys and set(other_keys) != set(keys):  # the first test is the quick one
        raise _structure_error(name, keys, other)

    found = []
    for key in keys:
        found += matching_leaves(tree[key], other[key], f"{name}[{key!r}]", is_leaf)
    return found


def with_leaves(tree: Any, new: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """Return a tree of the same structure that holds the `new` leaves, in the order of `leaves`.

    Tuples, namedtuples and lists keep their type, and mappings become dicts.
    """
    remaining = iter(new)
    keys = _keys(tree, is_leaf)
    if keys is None:
        return next(remaining)
    return _rebuild(tree, keys, [with_leaves(tree[key], remaining, is_leaf) for key in keys])


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None
) -> Any:
    """Return the tree with each leaf replaced by `function(leaf, *the matching other leaves)`."""
    other_leaves = [matching_leaves(tree, other, is_leaf=is_leaf) for other in others]
    arguments = zip(leaves(tree, is_leaf), *other_leaves, strict=True)
    return with_leaves(tree, [function(*each) for each in arguments], is_leaf)


def map_named(
    function: Callable[[str, Any], Any], tree: Any, name: str = "", is_leaf: IsLeaf = None
) -> Any:
    """Return the tree with each leaf replaced by `function(path, leaf)`."""
    named = named_leaves(tree, name, is_leaf)
    return with_leaves(tree, [function(path, leaf) for path, leaf in named.items()], is_leaf)


def overlay(tree: Any, changes: Any, name: str = "", is_leaf: IsLeaf = None) -> Any:
    """Return a tree with the structure of `tree` and the leaves of `changes`.

    A leaf of `changes` replaces all leaves below its path. Where a mapping in `changes` omits a
    key, `tree` keeps its own value.
    """
    keys = _keys(tree, is_leaf)
    if keys is None:
        return changes
    changed_keys = _keys(changes)
    if changed_keys is None:
        return map_leaves(lambda _: changes, tree, is_leaf=is_leaf)

    is_mapping = isinstance(changes, Mapping)
    matches = set(changed_keys) <= set(keys) if is_mapping else changed_keys == keys
    if not matches:
        raise _structure_error(name, keys, changes)

    children = []
    for key in keys:
        if key in changed_keys:
            children.append(overlay(tree[key], changes[key], f"{name}[{key!r}]", is_leaf))
        else:
            children.append(tree[key])
    return _rebuild(tree, keys, children)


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
    """Split a result of `flatten_arrays` into arrays of these shapes, as views if possible."""
    batch_ndim = flat.ndim - 1
    arrays = []
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape[batch_ndim:])
        arrays.append(flat[..., start:stop].reshape(shape))
        start = stop
    return arrays


def _keys(node: Any, is_leaf: IsLeaf = None) -> list[Any] | None:
    """Return the keys or indices of a node's children, or None if it is a leaf."""
    if isinstance(node, (tuple, list)):
        keys = list(range(len(node)))
    elif hasattr(node, "keys") and isinstance(node, Mapping):  # the second test is slow
        keys = list(node.keys())
    else:
        return None
    return None if is_leaf is not None and is_leaf(node) else keys


def _rebuild(node: Any, keys: list[Any], children: list[Any]) -> Any:
    """Return a container like `node` that holds other children."""
    if not isinstance(node, (tuple, list)):
        return dict(zip(keys, children, strict=True))
    is_namedtuple = hasattr(node, "_fields")
    return type(node)(*children) if is_namedtuple else type(node)(children)


def _structure_error(name: str, keys: list[Any], other: Any) -> ValueError:
    other_keys = _keys(other)
    found = f"a {type(other).__name__}" if other_keys is None else f"the entries {other_keys}"
    return ValueError(f"{name or 'the structure'} needs the entries {keys}, not {found}")
