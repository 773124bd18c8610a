"""Which real runs a calibration makes, so that its cost is known before it starts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flowsolve.checks import whole_number

MAX_CALLS = 50
PROBE_CALLS = 2
"""Of the short run that tells a pipeline's grid, or that a folder holds this model's runs."""
_ROUNDS = 14  # of a refinement on few samples; more samples bear up to twice as many
_MOST_SAMPLES, _FEW_SAMPLES = 1024, 16


class Recipe(NamedTuple):
    """Numbers of calls."""

    reference: int
    ladder: tuple[int, ...]
    """The runs on the fitting samples. Each is planned from those before it."""
    checks: tuple[int, ...]
    """On the held-out samples, a plan and the default are run at each."""
    refines: bool = False
    """Whether the result is a plan for each check, and not the profile."""

    def cost(self, fit: int, held_out: int) -> int:
        runs = fit * sum(self.ladder) + held_out * 2 * sum(self.checks)
        return (fit + held_out) * self.reference + runs


BRIEF = Recipe(48, (8, 5, 12, 3, 20, 4, 7, 10, 5), (5, 10, 20))
THOROUGH = Recipe(100, (8, 5, 12, 3, 4, 7, 20, 10, 6, 16, 30, 5, 10, 20), (3, 5, 10, 20, 30, 50))


def read_budgets(calls: int | Iterable[int] | None) -> list[int]:
    budgets = list(calls) if isinstance(calls, Iterable) else [] if calls is None else [calls]
    if calls is not None and not budgets:
        raise ValueError("calls is empty; give at least one budget")
    return [whole_number("calls", budget, 1, MAX_CALLS) for budget in budgets]


def held_out_of(count: int) -> int:
    return max(1, round(count / 4))


def _refinement(budgets: Sequence[int], rounds: int) -> Recipe:
    counts = tuple(dict.fromkeys(budgets))
    ladder = tuple(calls for calls in counts for _ in range(rounds))
    return Recipe(max(BRIEF.reference, 5 * max(counts)), ladder, counts, refines=True)


def afford(
    budgets: Sequence[int],
    count: int,
    max_cost: int | None,
    least: int,
    each: int,
    resumes: bool,
    spent: int = 0,
) -> tuple[Recipe, int]:
    """The recipe, and how many of `count` units to use: at least `least`, of `each` samples.

    Few samples mean a costly model, which gets the brief recipe. `spent` counts to the cost.
    """
    count = min(count, max(_MOST_SAMPLES // each, least))
    recipes = [THOROUGH, BRIEF] if count * each > _FEW_SAMPLES else [BRIEF]
    if budgets:
        rounds = round(_ROUNDS * min(max(count * each / _FEW_SAMPLES, 1) ** (1 / 3), 2))
        recipes = [_refinement(budgets, rounds), _refinement(budgets, _ROUNDS)]
    if max_cost is None:
        return recipes[0], count
    max_cost = whole_number("max_cost", max_cost)
    choices = [(recipe, count) for recipe in recipes]
    for recipe, used in choices + [(recipes[-1], n) for n in range(count - 1, least - 1, -1)]:
        held_out = held_out_of(used)
        cost = spent + each * (
            recipe.cost(used - held_out, held_out) + used * resumes * PROBE_CALLS
        )
        if cost <= max_cost:
            return recipe, used
    raise ValueError(
        f"the cheapest calibration takes {cost:,} single-sample calls, which is over "
        f"max_cost={max_cost}; raise it"
    )
