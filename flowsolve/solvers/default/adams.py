"""An Adams predictor-corrector that trusts each divided difference only so far.

In Newton's form, a step of y' = N(u), with s from 0 to 1 over its length h, is

    y <- y + h (N(s_0) + sum_k trust_k N[s_0, ..., s_k] ∫ (s - s_0) ... (s - s_(k-1)) ds)

The predictor's nodes are 0 and those before it, and the corrector's begin with 1. With every trust
at 1 they are Adams-Bashforth and Adams-Moulton. All steps of a grid are weighed at once.
"""

from itertools import compress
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
"""On equal steps the k-th difference magnifies a model's round-off by less than 2^k. Where crowded
nodes make that this many times more, and the step is long enough to feel it, it is left out."""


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
    predicted, corrected = h * _weights(np.array([nodes[:, 1:], nodes[:, :-1]]), both, h / h.sum())
    corrections = np.zeros(corrected.shape)
    corrections[1:] = corrected[:-1]
    corrections[1:, 1:] -= predicted[:-1, :-1]
    advances = trust.carried * corrections + predicted

    following = _terms(scales[1:] / scales[:-1], scales[1:, None] * advances)
    at_nodes = _terms(np.ones(len(h)), scales[:-1, None] * corrections)
    reached: list[tuple[Terms | None, ...]] = [(), *zip(at_nodes[1:], strict=True)]
    reached[-1] += (None,)
    return [Row(form, *sums) for sums in zip(following, reached, strict=True)]


def _weights(nodes: Array, trust: Array, shares: Array) -> Array:
    """Each step's weights on its outputs, newest first. `shares` are the steps' of the span."""
    k = np.arange(nodes.shape[-1])
    integrals = (_GAUSS_POINTS - nodes[..., :-1, None]).cumprod(-2) @ _GAUSS_WEIGHTS
    gaps = nodes[..., None] - nodes[..., None, :] + (k[:, None] == k)
    differences = (k[:, None] <= k) / gaps.cumprod(-1)  # [step, output, k] in N[s_0, ..., s_k]
    terms = differences[..., 1:] * integrals[..., None, :]
    is_safe = abs(terms).sum(-2) < np.maximum(_LARGEST_GAIN * 2.0 ** k[1:], 10 / shares)
    trust = trust * np.logical_and.accumulate(is_safe, axis=-1)
    return differences[..., 0] + (terms @ trust[..., None])[..., 0]


def _terms(states: Array, outputs: Array) -> list[Terms]:
    lags = output_lags(outputs.shape[1])
    return [
        ((STATE, state), *compress(zip(lags, weights, strict=True), weights))
        for state, weights in zip(states.tolist(), outputs.tolist(), strict=True)
    ]
