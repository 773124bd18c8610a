"""The error that a step may make, atol + rtol |x|, and the defaults of both tolerances.

The loop holds atol as `floors` = atol / rtol: the size below which an entry's error no longer
shrinks with the entry.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.host import to_host
from flowsolve.arrays.types import Array, State
from flowsolve.checks import check_no_gradient, positive_number
from flowsolve.solvers.adaptive.blocks import Blocks
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.method import Method

PROBE_FRACTIONS = (0.03, 0.41, 0.83)
"""Where in a segment to measure the velocity of a state that starts from nothing. They are
irregular, so that a periodic forcing does not vanish at all three."""
_NEGLIGIBLE_STATE = 1e-6
"""A state this small may be meant as zero."""
_NEGLIGIBLE_BESIDE_DRIFT = 1e-9
_ROUNDED_ZERO = 1e-14
"""An entry this small beside the largest counts as zero."""
_SMALLEST_SIZE = 1e-7
"""Beside the largest. A smaller atol could not be met where the entry's velocity jumps."""

_MIN_REGROWTH = 100.0
_FEW_VALUES = 100
# How far under its floor an entry must have been. Of many entries, some pass near zero by chance.
_DIP_AMONG_FEW = 1e-2
_DIP_AMONG_MANY = 1e-5


class Tolerance(NamedTuple):
    """rtol, and atol / rtol for each block of the state."""

    rtol: float
    floors: Blocks


def given_atols(atol: State, backend: Backend) -> list[Array]:
    """Return the user's atol for each array of the state, or None where there is none."""
    is_structured = backend.is_nested and not (
        atol is None or np.isscalar(atol) or hasattr(atol, "shape")
    )
    each = backend.split(atol) if is_structured else [atol] * len(backend.leaves)
    return [_checked(atol, leaf.shape) for atol, leaf in zip(each, backend.leaves, strict=True)]


def _checked(atol: Array, shape: tuple[int, ...]) -> Array:
    if atol is None:
        return None
    if not (hasattr(atol, "shape") or isinstance(atol, list | tuple)):
        return positive_number("atol", atol)

    check_no_gradient("atol", atol)
    values = to_host(atol)
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"atol must be positive and finite in every entry, not {atol}")
    try:
        np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"atol has shape {values.shape}, which does not broadcast to the state's {shape}"
        ) from None
    return values


class Defaults:
    """Fills in the tolerances that the user left out.

    Args:
        method: The method, which has its own defaults.
        backend: The state's backend.
        rtol: The user's rtol, or None.
        model_roundoff: That of a model in half precision, and else 0.
    """

    def __init__(
        self, method: Method, backend: Backend, rtol: float | None, model_roundoff: float
    ) -> None:
        self._method = method
        self._leaves = backend.leaves
        self._follows_noise = rtol is None and model_roundoff > 0
        if rtol is None:
            rtol = method.default_rtol(model_roundoff)

        # Below the state's own round-off, shorter steps only add more of it.
        roundoff = 2.0**-53 if any(leaf.is_double for leaf in self._leaves) else 2.0**-24
        self.rtol = max(rtol, roundoff)
        self._rtol_for_atol = max(rtol or method.default_rtol(), roundoff)

    def floors(
        self,
        xp: Any,
        atols: Sequence[Array],
        x: Sequence[Array],
        reach: Sequence[Array],
        probe: Callable[[Value], Sequence[Array]],
        alone: bool = False,
    ) -> list[Array]:
        """Return atol / rtol for each array of the state, in that array's shape.

        Args:
            xp: NumPy or `jax.numpy`, to which all the arrays belong.
            atols: The user's, from `given_atols`.
            x: The absolute values of the initial state.
            reach: How far each entry would move over the span, at its initial velocity.
            probe: A function that returns the largest reach at `PROBE_FRACTIONS`. Its argument says
                whether that is needed, as it costs model calls.
            alone: Whether each sample is to be treated as if there were no others.
        """
        matrices = [array.reshape(*array.shape[:1] or [1], -1) for array in x]
        is_negligible = False
        for atol, matrix in zip(atols, matrices, strict=True):
            if atol is None:
                is_negligible |= (_largest(matrix, alone) <= _NEGLIGIBLE_STATE).any()
        drifts = probe(is_negligible)

        floors = []
        for i, leaf in enumerate(self._leaves):
            atol = atols[i]
            if atol is None:
                shape = matrices[i].shape
                moves = (reach[i].reshape(shape), drifts[i].reshape(shape))
                atol = self._default_atol(xp, leaf, matrices[i], *moves, alone).reshape(leaf.shape)
            floors.append(atol / self.rtol + 0 * x[i])
        return floors

    def _default_atol(
        self, xp: Any, leaf: Backend, x: Array, reach: Array, drift: Array, alone: bool
    ) -> Array:
        """Return the method's factor times each entry's size. A row of x is a sample.

        The size is the sample's largest entry, up to 1. An entry that is small and also moves
        little has its own smaller size, since it may be the seed of something large.
        """
        # A state that starts from nothing has the size by which it drifts.
        largest = _largest(x, alone)
        is_nothing = largest <= _NEGLIGIBLE_BESIDE_DRIFT * _largest(drift, alone)
        is_nothing = is_nothing & (largest <= _NEGLIGIBLE_STATE)
        size = xp.where(is_nothing, drift, x).max(1, keepdims=True, initial=0)

        largest = xp.minimum(_largest(size, alone), 1.0)
        largest = xp.where(largest > 0, largest, 1.0)
        size = xp.where(size > _ROUNDED_ZERO * largest, xp.minimum(size, largest), largest)

        if self._follows_noise:  # round-off is relative to a sample, as a network mixes its entries
            factor = self.rtol
            size = size + 0 * x
        else:
            factor = self._method.atol_factor(self._rtol_for_atol, x.shape[1])
            has_own_size = (x > _ROUNDED_ZERO * largest) & (reach < math.inf) & ~is_nothing
            size = xp.where(has_own_size, xp.minimum(size, x + reach), size)

        size = xp.maximum(size, _SMALLEST_SIZE * largest)
        return xp.maximum(factor * size, 1e-305 if leaf.is_double else 1e-36)


def _largest(matrix: Array, alone: bool) -> Array:
    return matrix.max(1 if alone else None, keepdims=True, initial=0)


class Dips(NamedTuple):
    """Finds the entries that fell far under the default atol, and then grew back.

    Such an entry was not followed accurately while it was small, and the growth has magnified that
    error. Nothing can foresee this, and following every decay to the end would be wasteful. So the
    solve is repeated with a lower atol for those entries.

    Each field has an array for each array of the state. An entry's level is |x| at two nodes, added
    up, so that passing through zero is no dip.

    Attributes:
        previous: |x| at the node before.
        highest: The highest level so far.
        lowest: The lowest level after a fall, or that of an entry that began small but not at zero.
        regrew: Whether the entry has grown back from a dip.
    """

    previous: list[Array]
    highest: list[Array]
    lowest: list[Array]
    regrew: list[Array]

    @classmethod
    def begin(cls, xp: Any, x: Sequence[Array], reach: Sequence[Array]) -> "Dips":
        """Return the record for the absolute values of the initial state."""
        lowest = [xp.where(a > 0, a + b, math.inf) for a, b in zip(x, reach, strict=True)]
        return cls(list(x), list(x), lowest, [array < 0 for array in x])

    def after(
        self,
        xp: Any,
        x: Sequence[Array],
        floors: Sequence[Array],
        rtol: float,
        is_new: Value = True,
    ) -> "Dips":
        """Return the record after a node with the absolute values x, unless it is no new node."""
        dips = Dips(list(x), [], [], [])
        for i, floor in enumerate(floors):
            level = x[i] + self.previous[i]
            has_fallen = is_new & (_MIN_REGROWTH * level < self.highest[i])
            lowest = xp.where(has_fallen, xp.minimum(self.lowest[i], level), self.lowest[i])

            depth = _DIP_AMONG_FEW if math.prod(floor.shape) <= _FEW_VALUES else _DIP_AMONG_MANY
            has_grown = level > _MIN_REGROWTH * (lowest + 10 * rtol * floor)
            dips.highest.append(xp.maximum(self.highest[i], level))
            dips.lowest.append(lowest)
            dips.regrew.append(self.regrew[i] | (has_grown & (lowest < depth * floor)))
        return dips

    def lower_floors(self, xp: Any, floors: Sequence[Array], rtol: float) -> list[Array]:
        """Return floors under each dip. A dip's true depth is unknown if it lay in the noise."""
        lowered = []
        for floor, lowest, regrew in zip(floors, self.lowest, self.regrew, strict=True):
            under_dip = _DIP_AMONG_FEW * xp.maximum(lowest, rtol**2 * floor)
            smallest = xp.finfo(floor.dtype).tiny / rtol
            lowered.append(xp.where(regrew, xp.maximum(under_dip, smallest), floor))
        return lowered
