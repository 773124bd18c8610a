import numpy as np
import pytest
import torch

from flowsolve.arrays.conditions import check_lengths, is_per_sample, take


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.ones((3, 2)), True),
        (torch.ones(3), True),
        (["a", "b", "c"], True),
        (np.ones((2, 3)), False),
        (torch.tensor(3), False),
        ("abc", False),
        (None, False),
    ],
)
def test_what_has_one_entry_for_each_of_three_samples(value, expected):
    assert is_per_sample(value, 3) is expected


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


def test_wrong_and_ambiguous_lengths_raise():
    with pytest.raises(ValueError, match=r"conditions\['a'\]\[1\] has shape \(2,\)"):
        check_lengths({"a": (np.ones(3), np.ones(2))}, 3)
    with pytest.raises(ValueError, match="stack them"):
        check_lengths({"a": [np.ones(2), np.ones(2)]}, 2)
