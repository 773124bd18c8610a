"""The one engine: plan on the surrogate, run the plan on the model, learn from it, and repeat."""

import math
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.checking import Check, ProfileReport, Trial
from flowsolve.calibration.evidence import Evidence, distances, reduced
from flowsolve.calibration.fitting import Task
from flowsolve.calibration.forecasts import bearable_roundoff
from flowsolve.calibration.profile import Profile, seed_plan
from flowsolve.calibration.recipes import MAX_CALLS, PROBE_CALLS, Recipe
from flowsolve.calibration.running import Batch, Folder, ResumingRunner, Runner
from flowsolve.calibration.surrogate import Secants, Surrogate
from flowsolve.equations.base import ODE
from flowsolve.equations.settings import Setting
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.report import Report, Scope
from flowsolve.results import SolveError
from flowsolve.solving import make_plan

_SIZE_SLACK = 1.25
_FIRST_CAUTION, _CAUTIONS = 0.15, (0.005, 0.5)
_CAUTION_SHARE = 1 / 3  # the rest of a shortfall is not for a fit to avoid
_PATH_ROUNDS = 2  # of a refinement, before it keeps near its best run
_NEARER = 5  # a stray from a real run costs this much less than one from the path
_WARIER = 1.6  # and this much more after each run that was no better
_RAMP, _RAMP_DEPTH = 0.15, 0.8  # over this share of the reference, its steps are this much shorter


@dataclass
class _Best:
    """The best real run with some number of calls."""

    plan: Plan
    run: Secants
    error: float
    caution: float
    """The price of straying from it. It falls while the surrogate's proposals come true."""


@dataclass
class Calibration:
    ode: ODE
    scale: float
    """The data's, for the flow rule that gives the reference and the first times."""
    name: str
    recipe: Recipe
    history: int
    default: Callable[[int], Plan]
    cost: int = 0
    max_cost: int | None = None
    _best: dict[int, _Best] = field(default_factory=dict)
    _rounds: Counter[int] = field(default_factory=Counter)
    _fair_cautions: list[float] = field(default_factory=list)

    def run(
        self, fit: Sequence[Batch], held_out: Sequence[Batch], progress: bool, resume: Folder | None
    ) -> Profile | dict[int, Plan]:
        """The profile, or the plans that the recipe refines."""
        from tqdm.auto import tqdm

        def spend(samples: int) -> None:
            self.cost += samples
            bar.update(samples)
            if self.max_cost is not None and self.cost > self.max_cost:
                raise ValueError("max_cost is spent: later runs have more samples than the first")

        reference = self._reference()
        kind = Runner if resume is None else ResumingRunner
        self._fit, self._held_out = runners = [
            kind(self.ode, reference.rows[0].form, batches, spend) for batches in (fit, held_out)
        ]
        samples = [runner.samples for runner in runners]
        total = self.cost + self.recipe.cost(*samples)
        total += 0 if resume is None else PROBE_CALLS * sum(samples)
        if progress:
            print(f"calibrating with {total:,} single-sample calls", file=sys.stderr, flush=True)
        with tqdm(total=total, initial=self.cost, disable=None if progress else True) as bar:
            for runner, part in zip(runners, ("fit", "held-out"), strict=True):
                if isinstance(runner, ResumingRunner):
                    probe = make_plan(self.ode, solver="ddim", steps=PROBE_CALLS)
                    runner.keep_in(Path(resume or "", part), probe)
            truth = self._held_out.trace(reference).end
            self._evidence = Evidence(self._fit.trace(reference), self.ode.schedule)
            first, *others = self.recipe.ladder
            self._evidence.add(self._fit.trace(self._seed(Layout(first))))
            for calls in others:
                self._learn(calls)
            return self._refined(truth) if self.recipe.refines else self._profile(truth)

    def _seed(self, layout: Layout) -> Plan:
        return seed_plan(self.ode, self.scale, layout)

    def _reference(self) -> Plan:
        """On the flow rule's grid, but finer at the start, whose errors the flow magnifies."""
        from scipy.interpolate import PchipInterpolator

        last = self.ode.schedule.last_time
        s = np.linspace(0, 1, self.recipe.reference + (last == 1))
        shares = s - _RAMP_DEPTH * _RAMP * (1 - (1 - s) ** (1 / _RAMP))
        fine = self._seed(Layout(len(s) - 1, span=(0, last))).times
        times = PchipInterpolator(s, fine)(shares / shares[-1])[1:-1].tolist()
        if last == 1:
            return self._seed(Layout(times=(0.0, *times, 1.0)))
        # A table's model knows nothing past its first index, whose predicted data is the answer.
        plan = self._seed(Layout(times=(0.0, *times, last, 1.0)))
        finish = make_plan(self.ode, solver="ddim", times=(last, 1))
        return replace(plan, rows=plan.rows[:-1] + finish.rows)

    @property
    def _caution(self) -> float:
        """The price of straying from the path, by how real runs fell short of their forecasts."""
        fair = statistics.median(self._fair_cautions or [_FIRST_CAUTION])
        return min(max(_CAUTION_SHARE * fair, _CAUTIONS[0]), _CAUTIONS[1])

    def _learn(self, calls: int) -> None:
        """Make one real run: the best that can be planned, near the path or near the best run."""
        seed, basis = self._seed(Layout(calls)), self._evidence.basis()
        surrogate, best = self._evidence.surrogate(basis), self._best.get(calls)
        task = Task.near_path(surrogate, self.history, seed.query_times, self._caution)
        self._rounds[calls] += 1
        anchor = best if self.recipe.refines and self._rounds[calls] > _PATH_ROUNDS else None
        if anchor:
            task = task.near_run(reduced(anchor.run, basis), anchor.caution)
        draft = task.fit(steps=5) if anchor else task.search(steps=5)
        plan = draft.plan(seed)
        try:
            trace = self._fit.trace(plan)
        except SolveError:
            if best:
                best.caution *= 10
            return
        if not anchor:
            self._fair_cautions.append(draft.fair_caution(self._evidence.squared_error(trace.end)))
        run = self._evidence.add(trace)
        error = distances(trace.end, self._evidence.truth).mean()
        if best is None or error < best.error:
            self._best[calls] = _Best(plan, run, error, task.caution / (2 if anchor else _NEARER))
        elif anchor:
            anchor.caution = min(_WARIER * anchor.caution, _CAUTIONS[1])

    def _trial(self, plan: Plan, truth: Array) -> Trial:
        errors = (self._held_out.errors(each, truth) for each in (plan, self.default(plan.calls)))
        return Trial(plan.calls, *errors)

    @property
    def _settings(self) -> list[Setting]:
        return [*self._fit.settings, *self._held_out.settings]

    @property
    def _roundoff(self) -> float:
        return max(setting.roundoff for setting in self._settings)

    def _report(self, slack: float = 1.0) -> Report:
        """All but the errors."""
        fit, held_out = self._fit, self._held_out
        shapes = [*fit.coordinates, *held_out.coordinates]
        sizes = [math.prod(shape) for shape in shapes]
        has_range = slack > 1 or len(set(shapes)) > 1
        scope = Scope.covering(
            self._settings, (min(sizes) / slack, max(sizes) * slack) if has_range else ()
        )
        counts = fit.samples, held_out.samples, self.cost
        return Report(0, 0, True, self.name, shapes[0], *counts, scope)

    def _refined(self, truth: Array) -> dict[int, Plan]:
        plans = {
            calls: self._best[calls].plan if calls in self._best else self.default(calls)
            for calls in self.recipe.checks
        }
        checks = [self._trial(plan, truth).check() for plan in plans.values()]
        surrogate = self._evidence.surrogate(self._evidence.basis())
        return {check.calls: self._judged(plans[check.calls], check, surrogate) for check in checks}

    def _judged(self, plan: Plan, check: Check, surrogate: Surrogate) -> Plan:
        report = check.fill(self._report())
        if not check.passed:
            return replace(self.default(check.calls), report=report)
        bearable = bearable_roundoff(plan, self._seed(Layout(plan.calls)), surrogate, self.ode)
        return replace(plan, report=report.with_max_roundoff(max(bearable, self._roundoff)))

    def _profile(self, truth: Array) -> Profile:
        schedule = self.ode.schedule
        unchecked = Profile(
            self._evidence.surrogate(self._evidence.basis()),
            self.scale,
            self._caution,
            self._roundoff,
            self.history,
            min(self.recipe.reference // 2, MAX_CALLS),
            *(schedule.name, schedule.fingerprint, ProfileReport.of(self._report(), ())),
        )
        plans = [unchecked.fitted_plan(self.ode, Layout(calls)) for calls in self.recipe.checks]
        trials = [
            self._trial(plan or self.default(calls), truth)
            for plan, calls in zip(plans, self.recipe.checks, strict=True)
        ]
        checks = [each.check([other for other in trials if other is not each]) for each in trials]
        return replace(unchecked, report=ProfileReport.of(self._report(_SIZE_SLACK), checks))
