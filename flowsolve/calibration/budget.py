"""Chooses the runs that a calibration makes, so that its cost is known before it starts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flowsolve.checks import whole_number

MAX_CALLS = 50
"""The most model calls in a fitted plan."""

PROBE_CALLS = 2
"""The calls of the short run that learns a pipeline's grid, or checks a folder for resuming."""

_MAX_SAMPLES = 1024
_FEW_SAMPLES = 16  # up to this many suggest a costly model, which gets fewer runs
_REFINEMENT_RUNS = 14  # for each plan, with few samples; more samples get up to twice as many
_REFERENCE_RATIO = 5  # a refined plan's reference solve has at least this many times its calls


class CalibrationConfig(NamedTuple):
    """The runs of one calibration, each given by its number of model calls.

    Attributes:
        reference_calls: The reference solve, which every sample gets.
        fit_calls: The runs on the fitting samples. Each is planned from those before it.
        check_calls: The counts at which a plan and the default run on the held-out samples.
        refines: Whether the result is one plan for each checked count, and not a profile.
    """

    reference_calls: int
    fit_calls: tuple[int, ...]
    check_calls: tuple[int, ...]
    refines: bool = False

    def cost(self, fit_samples: int, held_out_samples: int, resumable: bool) -> int:
        """Return the number of single-sample model calls that these runs make."""
        shared_calls = self.reference_calls + (PROBE_CALLS if resumable else 0)
        fit_cost = fit_samples * (shared_calls + sum(self.fit_calls))
        held_out_cost = held_out_samples * (shared_calls + 2 * sum(self.check_calls))
        return fit_cost + held_out_cost


BRIEF = CalibrationConfig(
    reference_calls=48,
    fit_calls=(8, 5, 12, 3, 20, 4, 7, 10, 5),
    check_calls=(5, 10, 20),
)
THOROUGH = CalibrationConfig(
    reference_calls=100,
    fit_calls=(8, 5, 12, 3, 4, 7, 20, 10, 6, 16, 30, 5, 10, 20),
    check_calls=(3, 5, 10, 20, 30, 50),
)


def read_call_counts(calls: int | Iterable[int] | None) -> list[int]:
    """Return the argument `calls` as a checked list, which is empty for None."""
    if calls is None:
        return []
    counts = list(calls) if isinstance(calls, Iterable) else [calls]
    if not counts:
        raise ValueError("calls is empty; give at least one number of model calls")
    return [whole_number("calls", count, 1, MAX_CALLS) for count in counts]


def held_out_count(count: int) -> int:
    """Return how many of `count` samples or runs are held out: a quarter, and at least one."""
    return max(1, round(count / 4))


def choose_config(
    call_counts: Sequence[int],
    groups: int,
    max_cost: int | None,
    min_groups: int,
    group_size: int,
    resumable: bool,
    spent: int = 0,
) -> tuple[CalibrationConfig, int]:
    """Return the best config that `max_cost` allows, and how many groups of samples to use.

    To lower the cost, it first makes fewer runs, and then leaves groups out.

    Args:
        call_counts: The counts to refine a plan for. If it is empty, a profile is made.
        groups: How many groups there are. A group is one sample, or one run of a pipeline.
        max_cost: The most single-sample model calls to spend, or None for no limit.
        min_groups: The fewest groups that may be used.
        group_size: The number of samples in a group.
        resumable: Whether the runs are stored, which costs a short extra run.
        spent: The calls that were made already, and count towards `max_cost`.

    Raises:
        ValueError: If even the cheapest calibration costs more than `max_cost`.
    """
    groups = min(groups, max(_MAX_SAMPLES // group_size, min_groups))
    preferred, cheapest = _configs_for(call_counts, groups * group_size)
    if max_cost is None:
        return preferred, groups

    max_cost = whole_number("max_cost", max_cost)
    choices = [(preferred, groups), (cheapest, groups)]
    choices += [(cheapest, fewer) for fewer in range(groups - 1, min_groups - 1, -1)]
    for config, used in choices:
        held_out = held_out_count(used)
        cost = spent + group_size * config.cost(used - held_out, held_out, resumable)
        if cost <= max_cost:
            return config, used
    raise ValueError(
        f"the cheapest calibration takes {cost:,} single-sample calls, which is over "
        f"max_cost={max_cost}; raise it"
    )


def _configs_for(
    call_counts: Sequence[int], samples: int
) -> tuple[CalibrationConfig, CalibrationConfig]:
    """Return the preferred config for this many samples, and the cheapest one."""
    if not call_counts:
        preferred = THOROUGH if samples > _FEW_SAMPLES else BRIEF
        return preferred, BRIEF

    # More samples can take more runs before the plan overfits them.
    factor = min(max(samples / _FEW_SAMPLES, 1) ** (1 / 3), 2)
    preferred = _refinement(call_counts, round(_REFINEMENT_RUNS * factor))
    return preferred, _refinement(call_counts, _REFINEMENT_RUNS)


def _refinement(call_counts: Sequence[int], runs: int) -> CalibrationConfig:
    """Return the config that makes this many runs at each distinct call count."""
    distinct = tuple(dict.fromkeys(call_counts))
    return CalibrationConfig(
        reference_calls=max(BRIEF.reference_calls, _REFERENCE_RATIO * max(distinct)),
        fit_calls=tuple(calls for calls in distinct for _ in range(runs)),
        check_calls=distinct,
        refines=True,
    )
