"""Nested tuples, lists and mappings. Whatever else they hold, None included, is a leaf.

Pytree libraries take a mapping of an unregistered class, such as a tokenizer's output, for a leaf.
These functions open every mapping, keep its order, and are traced by `torch.compile`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

IsLeaf = Callable[[Any], bool] | None
"""Says which tuples, lists or mappings to leave whole."""


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None
) -> Any:
    """`tree` with each leaf replaced by `function(leaf, *the same leaf of the others)`."""
    return map_named(lambda _, *each: function(*each), tree, *others, is_leaf=is_leaf)


def map_named(
    function: Callable[..., Any], tree: Any, *others: Any, name: str = "", is_leaf: IsLeaf = None
) -> Any:
    """`map_leaves`, with the leaf's place, as in `name['a'][0]`, for a first argument.

    Tuples, namedtuples and lists keep their type, and mappings become dicts.
    """
    keys = _keys(tree, is_leaf)
    if keys is None:
        return function(name, tree, *others)
    for other in others:
        if set(_keys(other) or ()) != set(keys):
            raise _mismatch(name, keys, other)
    children = [
        map_named(
            function,
            tree[key],
            *[other[key] for other in others],
            name=f"{name}[{key!r}]",
            is_leaf=is_leaf,
        )
        for key in keys
    ]
    return _rebuild(tree, keys, children)


def named_leaves(tree: Any, name: str = "", is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves in order, by their places."""
    found: dict[str, Any] = {}
    map_named(lambda place, leaf: found.update({place: leaf}), tree, name=name, is_leaf=is_leaf)
    return found


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return list(named_leaves(tree, is_leaf=is_leaf).values())


def with_leaves(tree: Any, new: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """The structure of `tree` around other leaves, given in the order of `leaves`."""
    remaining = iter(new)
    if _keys(tree, is_leaf) is None:
        return next(remaining)
    return map_leaves(lambda _: next(remaining), tree, is_leaf=is_leaf)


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
    if not isinstance(node, (Mapping, tuple, list)) or (is_leaf is not None and is_leaf(node)):
        return None
    return list(node.keys()) if isinstance(node, Mapping) else list(range(len(node)))


def _rebuild(node: Any, keys: list[Any], children: list[Any]) -> Any:
    if isinstance(node, Mapping):
        return dict(zip(keys, children, strict=True))
    return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)


def _mismatch(name: str, keys: list[Any], other: Any) -> ValueError:
    found = _keys(other)
    described = f"a {type(other).__name__}" if found is None else f"the entries {found}"
    return ValueError(f"{name or 'the structure'} needs the entries {keys}, not {described}")
