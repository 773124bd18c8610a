from collections import UserDict, namedtuple

import numpy as np
import pytest

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import check_lengths, take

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
def test_other_structures_are_refused(other):
    with pytest.raises(ValueError, match="needs the entries"):
        trees.map_leaves(max, {"a": [1, 2]}, other)
    with pytest.raises(ValueError, match="needs the entries"):
        trees.overlay({"a": [1, 2]}, other)


def test_torch_compiles_the_walk_into_one_graph():
    torch = pytest.importorskip("torch")

    def join(tree):
        blank = trees.overlay(tree, {"a": 1.0})
        return trees.leaves(trees.map_leaves(lambda x, y: x + y, tree, blank))

    one = torch.ones(())
    compiled = torch.compile(join, fullgraph=True, backend="eager")
    assert compiled({"a": [one, Pair(2 * one, 3 * one)], "b": 4 * one}) == [2, 3, 4, 8]


def test_nested_columns_are_sliced_and_plain_lists_are_columns():
    rows = np.arange(3)
    conditions = {
        "nested": {"maps": [rows, 2 * rows], "three": (rows, rows, rows), "absent": None},
        "prompts": ["a", "b", "c"],
        "ragged": [np.ones(1), np.ones(2), np.ones(3)],
    }
    check_lengths(conditions, 3)
    expected = {
        "nested": {"maps": [[2], [4]], "three": ([2], [2], [2]), "absent": None},
        "prompts": ["c"],
        "ragged": [np.ones(3)],
    }
    np.testing.assert_equal(take(conditions, slice(2, 3), 3), expected)


def test_wrong_and_ambiguous_lengths_are_refused():
    with pytest.raises(ValueError, match=r"conditions\['a'\]\[1\] has shape \(2,\)"):
        check_lengths({"a": (np.ones(3), np.ones(2))}, 3)
    with pytest.raises(ValueError, match="stack them"):
        check_lengths({"a": [np.ones(2), np.ones(2)]}, 2)
