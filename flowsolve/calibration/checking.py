"""The verdict of the held-out samples on fitted plans, and a profile's report of it."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import NamedTuple

from flowsolve.plans.report import Report

Errors = Mapping[Hashable, Sequence[float]]
"""Of each variant's held-out samples."""
_CLEAR_LOSS, _FEWEST_JUDGED = 1.25, 4  # on one variant: a ratio of errors, and its fewest samples
_MOST_CREDIT, _CREDIT_SAMPLES = 1.5, 2  # for gains at other counts, and the samples that it equals


class Trial(NamedTuple):
    """A plan and the default, on the held-out samples."""

    calls: int
    ours: Errors
    default: Errors

    def means(self) -> tuple[float, float]:
        ours, default = (statistics.fmean(chain(*each.values())) for each in self[1:])
        return ours, default

    def log_gain(self) -> float:
        ours, default = (math.log(error + 1e-300) for error in self.means())
        return default - ours

    def loses_on_a_variant(self) -> bool:
        return any(
            len(errors) >= _FEWEST_JUDGED and sum(errors) > _CLEAR_LOSS * sum(self.default[variant])
            for variant, errors in self.ours.items()
        )

    def check(self, others: Sequence["Trial"] = ()) -> "Check":
        """One hard sample among few can hide a gain, so that at other counts earns some credit."""
        elsewhere = statistics.fmean([other.log_gain() for other in others] or [0])
        credit = min(max(elsewhere, 0), math.log(_MOST_CREDIT))
        credit *= min(_CREDIT_SAMPLES / sum(map(len, self.ours.values())), 1)
        ours, default = self.means()
        passed = ours != default and self.log_gain() + credit > 0 and not self.loses_on_a_variant()
        return Check(self.calls, ours if passed else default, default, passed)


class Check(NamedTuple):
    """Unless it is `passed`, the default stands in for the plan, and gives both errors."""

    calls: int
    error: float
    default_error: float
    passed: bool

    def fill(self, report: Report) -> Report:
        known = {each.name: getattr(report, each.name) for each in fields(Report)}
        errors = {"error": self.error, "default_error": self.default_error}
        return Report(**{**known, **errors, "fitted": self.passed})

    def __str__(self) -> str:
        outcome = f"{self.error:.3g} against" if self.passed else "the default is kept, with"
        return f"{self.calls:4} calls: {outcome} {self.default_error:.3g}"


@dataclass(frozen=True)
class ProfileReport(Report):
    """Its errors are the geometric means over `checks`."""

    checks: tuple[Check, ...] = ()

    @classmethod
    def of(cls, report: Report, checks: Sequence[Check]) -> "ProfileReport":
        checks = [Check(int(calls), *others) for calls, *others in checks]  # type: ignore[arg-type]
        error, default = (
            statistics.geometric_mean([max(check[column], 1e-300) for check in checks] or [1])
            for column in (1, 2)
        )
        whole = Check(0, error, default, any(check.passed for check in checks))
        return cls(**vars(whole.fill(report)), checks=tuple(checks))

    def around(self, calls: int) -> list[Check]:
        """The nearest check on each side, the nearer first."""
        fewer = [check for check in self.checks if check.calls <= calls][-1:]
        more = [check for check in self.checks if check.calls >= calls][:1]
        return sorted(fewer + more, key=lambda check: abs(math.log(check.calls / calls)))

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(str, self.checks)])
