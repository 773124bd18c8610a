"""The error that a step may make: atol + rtol |x|, by the RMS of each sample."""

import math
from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from flowsolve.arrays.aliases import Array, Span, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import to_host
from flowsolve.checks import positive_number, refuse_gradient
from flowsolve.solvers.adaptive.calls import Call
from flowsolve.solvers.adaptive.roundoff import model_roundoff

if TYPE_CHECKING:
    from flowsolve.solvers.adaptive.course import Course


class Tolerance:
    def __init__(self, backend: Backend, rtol: float, atols: Sequence[Array]) -> None:
        """`atols` has a float or a NumPy array for each array of the state."""
        self.backend, self.rtol, self.atols = backend, rtol, atols

    @cached_property
    def floors(self) -> list[Array]:
        """The allowed error is rtol (|x| + floor), which saves a pass over x."""
        return [
            atol / self.rtol if type(atol) is float else leaf.cast(atol / self.rtol, _real(leaf))
            for leaf, atol in zip(self.backend.leaves, self.atols, strict=True)
        ]

    def norms(self, errors: Sequence[State], x: State) -> list[float]:
        """Each error as a share of what is allowed at x. The worst sample and array count."""
        backend, each = self.backend, []
        columns = zip(*map(backend.split, errors), strict=True)
        parts = zip(backend.leaves, backend.split(x), self.floors, columns, strict=True)
        with backend.no_grad():
            for leaf, state, floor, arrays in parts:
                if size := math.prod(leaf.shape):
                    samples = leaf.shape[0] if leaf.shape else 1
                    shares = abs(leaf.xp.stack(arrays)) / (abs(state) + floor)
                    squares = (shares * shares).reshape(len(errors), samples, -1).sum(-1)
                    worst = leaf.detach(leaf.xp.amax(squares, 1)).tolist()
                    each.append([math.sqrt(w * samples / size) / self.rtol for w in worst])
        return each[0] if len(each) == 1 else np.max(each, axis=0).tolist()


def _real(leaf: Backend) -> Array:
    return leaf.xp.float64 if leaf.is_double else leaf.xp.float32


def given_atols(atol: State, backend: Backend) -> list[Array]:
    """The user's atol for each array of the state, or None where it is left to us."""
    is_nested = backend.is_nested and isinstance(atol, Mapping | tuple)
    each = backend.split(atol) if is_nested else [atol] * len(backend.leaves)
    return [_checked(atol, leaf.shape) for atol, leaf in zip(each, backend.leaves, strict=True)]


def _checked(atol: Array, shape: tuple[int, ...]) -> Array:
    if atol is None:
        return None
    if not (hasattr(atol, "shape") or isinstance(atol, list | tuple)):
        return positive_number("atol", atol)
    refuse_gradient("atol", atol)
    values = to_host(atol)
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"atol must be positive and finite in every entry, not {atol}")
    try:
        np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"atol has shape {values.shape}, which does not broadcast to the state's {shape}"
        ) from None
    return values if values.ndim else values.item()


def choose_tolerance(
    course: "Course", opening: Call, span: Span
) -> Generator[Call, None, Tolerance]:
    """Fill in the defaults, from the state's size and from the model's dtypes."""
    solver, backend, rtol = course.solver, course.backend, course.settings.rtol
    noise = 0.0
    if rtol is None:
        model = course.ivp.ode.model
        noise = course.known_roundoff or model_roundoff(model, backend, opening.output)
    # Below the state's own round-off, shorter steps only add more of it.
    roundoff = 2.0**-53 if any(leaf.is_double for leaf in backend.leaves) else 2.0**-24
    rtol = solver.default_rtol(noise) if rtol is None else rtol
    relative = max(rtol or solver.default_rtol(), roundoff)  # rtol=0 would give an atol of 0
    rtol = max(rtol, roundoff)
    atols = list(course.atols)
    if all(atol is not None for atol in atols):
        return Tolerance(backend, rtol, atols)

    sizes = _sample_sizes(backend, opening.x)
    unknown = [i for i, atol in enumerate(atols) if atol is None]
    if faint := [i for i in unknown if sizes[i].max() <= 1e-6]:
        # A state that starts from nothing has the size by which it drifts.
        speeds, length = [], span[1] - span[0]
        for fraction in (0.03, 0.41, 0.83):
            yield (probe := course.caller.ask(opening.x, span[0] + fraction * length))
            speeds.append(_sample_sizes(backend, course.caller.read(probe, "velocity")))
        for i in faint:
            drifts = np.nan_to_num(np.max([each[i] for each in speeds], 0) * abs(length), nan=1.0)
            sizes[i] = sizes[i] if sizes[i].max() > 1e-9 * drifts.max() else drifts
    for i in unknown:
        leaf = backend.leaves[i]
        # Round-off is relative to a whole sample, as a network mixes its entries.
        share = rtol if noise else solver.default_atol(relative, math.prod(leaf.shape[1:]))
        atols[i] = _atol_for(share, sizes[i], leaf)
    return Tolerance(backend, rtol, atols)


def _sample_sizes(backend: Backend, x: State) -> list[Array]:
    """For each array, each sample's largest entry."""
    sizes = []
    for leaf, array in zip(backend.leaves, backend.split(x), strict=True):
        if math.prod(leaf.shape):
            rows = leaf.xp.reshape(abs(leaf.detach(array)), (*leaf.shape[:1], -1))
            sizes.append(np.array(leaf.xp.amax(rows, -1).tolist()))
        else:
            sizes.append(np.ones(1))
    return sizes


def _atol_for(share: float, sizes: Array, leaf: Backend) -> Array:
    """A share of each sample's size, up to a size of 1, and above the largest one's round-off."""
    largest = min(float(sizes.max()), 1.0) or 1.0
    sizes = np.where(sizes > 1e-14 * largest, sizes, largest).clip(1e-7 * largest, largest)
    atol = np.maximum(share * sizes, 1e-305 if leaf.is_double else 1e-36)
    if atol.min() == atol.max():
        return float(atol.min())
    return atol.reshape(-1, *[1] * (len(leaf.shape) - 1))
