from collections import UserDict, namedtuple

import pytest

from flowsolve.arrays import trees

Pair = namedtuple("Pair", "left right")


def test_structures_keep_their_types_and_order():
    tree = UserDict(z=[1, (2,)], a=Pair(3, {"b": 4}))
    summed = trees.map_leaves(lambda x, y: x + y, tree, tree)
    assert summed == {"z": [2, (4,)], "a": (6, {"b": 8})}
    assert type(summed["a"]) is Pair
    assert trees.leaves(tree) == [1, 2, 3, 4]
    assert trees.with_leaves(tree, [2, 4, 6, 8]) == summed
    assert trees.named_leaves(tree, "x")["x['a'][1]['b']"] == 4


def test_overlay_spreads_a_leaf_and_keeps_omitted_keys():
    assert trees.overlay({"a": [1, 2], "b": 3}, {"a": 0}) == {"a": [0, 0], "b": 3}


@pytest.mark.parametrize("other", [{"a": [1]}, {"a": [1, 2], "c": 0}])
def test_other_structures_raise(other):
    with pytest.raises(ValueError, match="needs the entries"):
        trees.map_leaves(max, {"a": [1, 2]}, other)
    with pytest.raises(ValueError, match="needs the entries"):
        trees.overlay({"a": [1, 2]}, other)


def test_torch_compiles_the_walk_into_one_graph():
    torch = pytest.importorskip("torch")

    def join(tree):
        offsets = trees.overlay(tree, {"a": 1.0})
        return trees.leaves(trees.map_leaves(lambda x, y: x + y, tree, offsets))

    one = torch.ones(())
    compiled = torch.compile(join, fullgraph=True, backend="eager")
    assert compiled({"a": [one, Pair(2 * one, 3 * one)], "b": 4 * one}) == [2, 3, 4, 8]
