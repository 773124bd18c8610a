"""An Adams predictor-corrector that trusts each divided difference only so far.

In Newton's form, a step of y' = N(u), with s from 0 to 1 over its length h, is

    y <- y + h (N(s_0) + sum_k trust_k N[s_0, ..., s_k] ∫ (s - s_0) ... (s - s_(k-1)) ds)

The predictor's nodes are 0 and those before it, and the corrector's begin with 1. With every trust
at 1 they are Adams-Bashforth and Adams-Moulton. All steps of a grid are weighed at once.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.backends import Terms
from flowsolve.equations.frames import Form
from flowsolve.plans.tape import STATE, Row, output_lags

# Gauss-Legendre on [0, 1], which is exact up to degree 9.
_GAUSS_POINTS = np.array([0.04691007703066800, 0.23076534494715845, 0.5])
_GAUSS_POINTS = np.concatenate([_GAUSS_POINTS, 1 - _GAUSS_POINTS[1::-1]])
_GAUSS_WEIGHTS = np.array([0.11846344252809454, 0.23931433524968324, 64 / 225])[[0, 1, 2, 1, 0]]
_LARGEST_GAIN = 4
"""Over a difference's gain on equal steps, which for the k-th is less than 2^k."""
_JUMP = 1.5
"""No built-in grid is this rough."""


class Trust(NamedTuple):
    """Arrays of the shape (steps, differences). The corrector has at most one difference more."""

    predictor: Array
    corrector: Array
    carried: Array | float = 1.0
    """Of the shape (steps, 1): the share of the last step's correction that outlasts this one."""


def adams_rows(u: Array, scales: Array, form: Form, trust: Trust) -> list[Row]:
    """The rows for y = x / scale on the nodes u.

    A step's correction is folded into the next row: the corrected state is the predicted one plus
    (corrector - predictor) weights.
    """
    h, index = (u[1:] - u[:-1])[:, None], np.arange(1, len(u))[:, None]
    index = index - np.arange(trust.predictor.shape[1] + 3)
    exists = index >= 0
    nodes = (u[index * exists] - u[:-1, None]) / h + index * ~exists  # the others only keep apart
    both = np.zeros((2, len(h), index.shape[1] - 2))
    both[0, :, :-1] = trust.predictor * exists[:, 2:-1]
    both[1, :, : trust.corrector.shape[1]] = trust.corrector
    both[1] *= exists[:, 1:-1]
    constant, terms = _newton(np.array([nodes[:, 1:], nodes[:, :-1]]))
    limits = _largest_gains(u, h, both.shape[-1])
    both *= np.logical_and.accumulate(abs(terms).sum(-2) < limits, -1)
    predicted, corrected = h * (constant + (terms @ both[..., None])[..., 0])
    corrections = np.zeros(corrected.shape)
    corrections[1:] = corrected[:-1]
    corrections[1:, 1:] -= predicted[:-1, :-1]
    advances = trust.carried * corrections + predicted

    following = _terms(scales[1:] / scales[:-1], scales[1:, None] * advances)
    at_nodes = _terms(np.ones(len(h)), scales[:-1, None] * corrections)
    reached: list[tuple[Terms | None, ...]] = [(), *zip(at_nodes[1:], strict=True)]
    reached[-1] += (None,)
    return [Row(form, *sums) for sums in zip(following, reached, strict=True)]


def is_rough(nodes: Sequence[float], jump: float) -> bool:
    """Whether steps shrink and then jump up, by this factor. The first and last are exempt."""
    longest, dip = 0.0, math.inf
    for s, t in pairwise(nodes[1:-1]):
        step = abs(t - s)
        if step > dip:
            return True
        if step > longest:
            longest = step
        dip = jump * step if jump * step < longest else math.inf
    return False


def _largest_gains(u: Array, h: Array, count: int) -> Array:
    """By how much each difference may magnify errors in the outputs. Beyond that it is left out.

    Across a short step between long ones, outputs differ by the last correction more than by their
    slope, and extrapolating that is unstable. On a smooth grid the danger is only round-off, which
    a short step does not feel.
    """
    if is_rough(u.tolist(), _JUMP):
        _, on_equal_steps = _newton(np.array([[[0.0]], [[1.0]]]) - np.arange(count + 1))
        return _LARGEST_GAIN * abs(on_equal_steps).sum(-2)
    return np.maximum(_tables(count + 1)[2], 10 * (u[-1] - u[0]) / h)


def _newton(nodes: Array) -> tuple[Array, Array]:
    """Each step's weights on its outputs, newest first: in N(s_0), and in each further term."""
    diagonal, upper, _ = _tables(nodes.shape[-1])
    integrals = (_GAUSS_POINTS - nodes[..., :-1, None]).cumprod(-2) @ _GAUSS_WEIGHTS
    gaps = nodes[..., None] - nodes[..., None, :] + diagonal
    differences = upper / gaps.cumprod(-1)  # [step, output, k] in N[s_0, ..., s_k]
    return differences[..., 0], differences[..., 1:] * integrals[..., None, :]


@cache
def _tables(size: int) -> tuple[Array, Array, Array]:
    """A diagonal and an upper triangle of ones, and each difference's largest gain."""
    return np.eye(size), np.tri(size).T.copy(), _LARGEST_GAIN * 2.0 ** np.arange(1, size)


def _terms(states: Array, outputs: Array) -> list[Terms]:
    lags = output_lags(outputs.shape[1])
    return [
        ((STATE, state), *compress(zip(lags, weights, strict=True), weights))
        for state, weights in zip(states.tolist(), outputs.tolist(), strict=True)
    ]
