"""Hypothesis strategies. What they draw is smooth and not stiff, so that orders show on it."""

from collections.abc import Sequence

from flowsolve.checks import one_of
from flowsolve.equations.schedules import RF, VP, Schedule
from flowsolve.plans.grids import Grid, Karras, LogSNR, Shifted, uniform
from flowsolve.testing.convergence import Uneven
from flowsolve.testing.problems import KINDS, Problem

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("the strategies need Hypothesis: pip install hypothesis") from error

__all__ = ["grids", "problems", "schedules"]


def schedules() -> st.SearchStrategy[Schedule]:
    """Return a strategy that draws noise schedules.

    Returns:
        A strategy for RF, cosine and linear VP, and power laws that are given by alpha and sigma
        without their derivatives.

    Example:
        >>> from hypothesis import given, settings
        >>> from flowsolve.testing import assert_order, strategies
        >>> @settings(max_examples=2, deadline=None, derandomize=True)
        ... @given(strategies.schedules())
        ... def test_ddim(schedule):
        ...     assert_order("ddim", problem="flow", schedule=schedule)
        >>> test_ddim()
    """
    return st.one_of(
        st.sampled_from([RF(), VP("cosine")]),
        st.builds(VP, beta_min=st.floats(0.05, 0.5), beta_max=st.floats(5, 20)),
        st.builds(_power_law, st.floats(1, 2), st.floats(1, 2)),
    )


def grids() -> st.SearchStrategy[Grid]:
    """Return a strategy that draws grids.

    Returns:
        A strategy for the built-in grids, and for uneven ones whose neighbouring steps differ up
        to threefold.

    Example:
        >>> from hypothesis import given, settings
        >>> from flowsolve.testing import assert_order, strategies
        >>> @settings(max_examples=2, deadline=None, derandomize=True)
        ... @given(strategies.grids())
        ... def test_heun(grid):
        ...     assert_order("heun", problem="bare", grid=grid)
        >>> test_heun()
    """
    lengths = st.floats(0.5, 1.5)
    return st.one_of(
        st.builds(Uneven, st.tuples(lengths, lengths, lengths, lengths)),
        st.builds(Shifted, st.floats(0.5, 3)),
        st.sampled_from([uniform, Karras(), LogSNR()]),
    )


def problems(
    kinds: str | Sequence[str] = ("bare", "flow", "linear"),
    schedule: st.SearchStrategy[Schedule] | None = None,
) -> st.SearchStrategy[Problem]:
    """Return a strategy that draws from `Problem.random`, with spans that run either way.

    Args:
        kinds: One kind of `Problem.random`, or several.
        schedule: The strategy for the schedules of flows. By default `schedules()`.

    Returns:
        The strategy.

    Raises:
        ValueError: If a kind is unknown.

    Example:
        >>> from hypothesis import given, settings
        >>> from flowsolve.testing import assert_order, strategies
        >>> @settings(max_examples=2, deadline=None, derandomize=True)
        ... @given(strategies.problems("bare"))
        ... def test_heun(problem):
        ...     assert_order("heun", problem=problem)
        >>> test_heun()
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds
    early = st.floats(0.1, 0.2)
    late = st.floats(0.8, 0.9)
    return st.builds(
        Problem.random,
        st.sampled_from([one_of("kind of problem", kind, KINDS) for kind in kinds]),
        st.integers(0, 2**16),
        schedule=schedules() if schedule is None else schedule,
        span=st.tuples(early, late) | st.tuples(late, early),
    )


def _power_law(p: float, q: float) -> Schedule:
    return Schedule(lambda t: t**p, lambda t: (1 - t) ** q, name=f"t^{p:g}, (1 - t)^{q:g}")
