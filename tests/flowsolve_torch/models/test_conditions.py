"""Guidance against uncond + w (cond - uncond), whatever shape the conditions have."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft

Pair = namedtuple("Pair", "first second")
NESTINGS = {
    "list of one": (lambda c: [c], lambda c: c[0]),
    "list": (lambda c: [c, 0 * c], lambda c: c[0] + c[1]),
    "tuple": (lambda c: (0 * c, c), lambda c: c[1]),
    "namedtuple": (lambda c: Pair(c, None), lambda c: c.first),
    "deep": (lambda c: {"a": [{"b": (c,)}, c]}, lambda c: c["a"][0]["b"][0]),
    "one a sample": (list, torch.stack),
    "numbers": (lambda c: c.tolist(), torch.tensor),
}


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.batches = read, []

    def forward(self, x, t, **conditions):
        self.batches.append(len(x))
        return 0 * x + self.read(**conditions)


def guided(net, samples, kwargs, **options):
    ode = ft.wrap(net, guidance=3, **options)
    x = torch.zeros(samples, 1)
    return fs.solve(ode, x, solver="euler", steps=1, kwargs=kwargs).x.flatten().tolist()


@pytest.mark.parametrize("samples", [1, 2, 3])
@pytest.mark.parametrize("as_number", [False, True])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_any_nesting_is_guided(nesting, as_number, samples):
    nest, read = NESTINGS[nesting]
    values = torch.arange(1.0, samples + 1)[:, None]
    uncond = {"c": 0 if as_number else nest(0 * values)}
    result = guided(Reader(lambda c: read(c)), samples, {"c": nest(values)}, uncond=uncond)
    assert result == [3, 6, 9][:samples]


def test_nested_tensors_take_one_call():
    net, ones = Reader(lambda c: c["a"][0] + c["b"]), torch.ones(3, 1)
    assert guided(net, 3, {"c": {"a": [ones], "b": ones}}, uncond={"c": {"a": 0}}) == [4] * 3
    assert net.batches == [6]


@pytest.mark.parametrize(
    ("given", "null", "read"),
    [
        (["a", "b"], "", lambda c: torch.tensor([[len(each)] for each in c])),
        ("a", "", len),
        (torch.ones(2, 1), None, lambda c: 0 if c is None else c),
        (torch.ones(2, 3), torch.zeros(2, 5), lambda c: c.mean(1, keepdim=True)),
        ([1, 1], 0, lambda c: c[:, None]),
        (1, 0, lambda c: c[:, None]),
        ([torch.ones(3), torch.ones(5)], [torch.zeros(4)] * 2, lambda c: c[1].mean()),
    ],
)
def test_conditions_that_are_not_batched_tensors(given, null, read):
    assert guided(Reader(lambda c: read(c)), 2, {"c": given}, uncond={"c": null}) == [3, 3]


@pytest.mark.parametrize("extra", [[10.0, 20.0], np.array([10.0, 20.0])])
def test_what_both_halves_have_for_each_sample_stays_with_it(extra):
    net = Reader(lambda c, extra: c + torch.tensor(extra)[:, None])
    assert guided(net, 2, {"c": torch.ones(2, 1), "extra": extra}, uncond={"c": 0}) == [13, 23]


@pytest.mark.parametrize("shared", ["extra", ["extra['table']"]])
def test_a_table_as_long_as_the_batch_can_be_shared(shared):
    net = Reader(lambda c, extra: c + extra["table"].sum())
    kwargs = {"c": torch.ones(4, 1), "extra": {"table": torch.ones(4)}}
    assert guided(net, 4, kwargs, uncond={"c": 0}, shared=shared) == [7] * 4
    assert net.batches == [8]
    assert guided(net, 4, kwargs, uncond={"extra": 0}, shared=shared) == [13] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uncond": {"c": 0}, "shared": "d"}, "shared names 'd'"),
        ({"uncond": {"c": {"b": 0}}}, r"needs the entries \['a'\]"),
        ({"uncond": {"c": {"a": torch.zeros(3)}}}, "broadcasts"),
        ({"uncond": {"c": 0.5}}, "holds integers"),
        ({"uncond": {"c": torch.tensor(0.5)}}, "has fractions"),
    ],
)
def test_bad_conditions_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        guided(Reader(lambda c: 0), 2, {"c": {"a": torch.arange(2)}}, **options)
