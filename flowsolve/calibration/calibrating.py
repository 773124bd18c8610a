"""`calibrate`: record references, fit a plan to them, and check it on other samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, Model, State
from flowsolve.arrays.conditions import check_lengths, take
from flowsolve.arrays.dispatch import backend_for, is_one_array
from flowsolve.calibration.fitting import ROUNDS, Candidate, fit_candidate
from flowsolve.calibration.running import Batch, Runner, Show
from flowsolve.calibration.surrogate import Path, Trace
from flowsolve.checks import whole_number
from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.records import record_of
from flowsolve.plans.plan import Plan
from flowsolve.plans.report import Report
from flowsolve.plans.stepper import Stepper
from flowsolve.plans.tape import Row, by_lag, output_of, state_of
from flowsolve.solvers.default.flows import FlowRule
from flowsolve.solving import make_plan

MAX_CALLS = 50
HELD_OUT = 0.25


@overload
def calibrate(model: ODE | Model, noise: State, calls: int, **options: Any) -> Plan: ...
@overload
def calibrate(
    model: ODE | Model, noise: State, calls: Iterable[int], **options: Any
) -> list[Plan]: ...
def calibrate(  # type: ignore[misc]
    model: ODE | Model,
    noise: State,
    calls: int | Iterable[int],
    *,
    conditions: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    history: int = 8,
    progress: bool = True,
) -> Plan | list[Plan]:
    """Fit the grid and the coefficients of a solver with `calls` calls to one model.

    Args:
        noise: a batch of initial states. The last quarter is held out, for `plan.report`.
        calls: a budget, or several, which share one set of references and give a list of plans.
        conditions: keyword arguments of the model with one entry a sample; `kwargs` go whole.
        batch_size: the most samples in one model call.
        history: the most past outputs that the plan holds.

    Returns the default solver's plan where the fit is no better on the held-out samples.
    """
    ode, conditions = as_ode(model), conditions or {}
    if ode.kind == "linear":
        raise TypeError("calibrate is for flows; for a LinearODE use a high-order fs.UniPC")
    if "sample_steps" in record_of(ode.model):
        raise ValueError("this model is distilled for its own plan, so there is nothing to fit")
    noise = trees.map_leaves(
        lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf),
        noise,
        is_leaf=is_one_array,
    )
    whole = backend_for(noise)
    whole.start = None
    samples = whole.shape[0] if len(whole.shape) > (len(whole.leaves) > 1) else 0
    if samples < 4 or whole.is_complex or not math.prod(whole.shape):
        raise ValueError(
            f"noise must be a real batch of 4 or more samples along its first axis, not "
            f"{whole.dtype} of shape {whole.shape}; 16 images or 128 small samples do well"
        )
    check_lengths(conditions, samples)
    ode = ode.for_shape(whole.shape)
    size = samples if batch_size is None else whole_number("batch_size", batch_size)

    def batch(index: slice) -> Batch:
        def run(plan: Plan, show: Show) -> Array:
            start = trees.map_leaves(lambda leaf: leaf[index], noise)
            arguments = {**(kwargs or {}), **take(conditions, index, samples)}
            backend, stepper = backend_for(start), Stepper(ode, start, solver=plan)
            while not stepper.done:
                x = stepper.state
                output = backend.accept(backend.call(ode.model, x, stepper.t, arguments))
                project = ode.projector(backend)
                used = project(x, float(stepper.t), output) if project else output
                show(backend.as_array(x), backend.as_array(used))
                stepper.advance(output)
            return backend.as_array(stepper.solution.x)

        return run

    split = samples - round(samples * HELD_OUT)
    fit, held_out = (
        [batch(slice(i, min(i + size, stop))) for i in range(start, stop, size)]
        for start, stop in ((0, split), (split, samples))
    )
    budgets = read_budgets(calls)
    defaults = [make_plan(ode, steps=budget) for budget in budgets]
    name = getattr(ode.model, "__name__", type(ode.model).__name__)
    with whole.no_grad():
        plans = fit_plans(ode, fit, held_out, defaults, history, progress, name)
    return plans if isinstance(calls, Iterable) else plans[0]


def read_budgets(calls: int | Iterable[int]) -> list[int]:
    budgets = list(calls) if isinstance(calls, Iterable) else [calls]
    if not budgets:
        raise ValueError("calls is empty; give at least one budget")
    return [whole_number("calls", budget, 1, MAX_CALLS) for budget in budgets]


def fit_plans(
    ode: ODE,
    fit: Sequence[Batch],
    held_out: Sequence[Batch],
    defaults: Sequence[Plan],
    history: int,
    progress: bool,
    name: str,
) -> list[Plan]:
    """For each default plan, a fitted one with as many calls, or the default if that is better."""
    from tqdm.auto import tqdm

    history = min(whole_number("history", history), MAX_CALLS)
    budgets = [plan.calls for plan in defaults]
    steps = max(60, 6 * max(budgets))
    reference = _reference_plan(ode, steps)
    total = len(fit) * (steps + (ROUNDS + 1) * sum(budgets)) + len(held_out) * (
        steps + 2 * sum(budgets)
    )
    with tqdm(total=total, desc="calibrating", unit="call", disable=not progress) as bar:
        runner = Runner(ode, FlowRule().frame(ode).form, bar.update)
        truth = runner.ends(held_out, reference)
        # A fixed random part of each sample gives the same inner products at a bounded cost.
        count = min(max(8192 // len(truth), 256), 4096, truth.shape[1])
        coordinates = np.sort(np.random.default_rng(0).choice(truth.shape[1], count, replace=False))

        def trace(plan: Plan) -> Trace:
            return runner.trace(fit, plan, coordinates)

        def row(call: int, weights: list[float]) -> Row:
            entries = state_of(call), *map(output_of, range(call, -1, -1))
            return Row(runner.form, by_lag(dict(zip(entries, weights, strict=False)), call))

        def as_plan(candidate: Candidate) -> Plan:
            times = tuple(path.time(position) for position in candidate.positions)
            rows = tuple(row(call, each.tolist()) for call, each in enumerate(candidate.weights))
            return replace(reference, times=(0.0, *times[1:], 1.0), query_times=times, rows=rows)

        path = Path(trace(reference), ode.schedule)
        plans, shared_cost = [], runner.cost
        for default in defaults:
            runner.cost = shared_cost
            candidate = fit_candidate(
                path, trace(default), lambda each: trace(as_plan(each)), history
            )
            plan = default if candidate is None else as_plan(candidate)
            error, default_error = (runner.error(held_out, each, truth) for each in (plan, default))
            is_better = error < default_error
            report = Report(
                error=min(error, default_error),
                default_error=default_error,
                fitted=is_better,
                model=name,
                state_shape=runner.shape,
                fit_samples=len(path.end),
                validation_samples=len(truth),
                cost=runner.cost,
            )
            plans.append(replace(plan if is_better else default, report=report))
    return plans


def _reference_plan(ode: ODE, steps: int) -> Plan:
    last = ode.schedule.last_time
    if last == 1:
        return make_plan(ode, steps=steps)
    # A table's model knows nothing past its first index, where its predicted data is the answer.
    times = (*make_plan(ode, steps=steps - 1, span=(0, last)).times, 1.0)
    plan, finish = make_plan(ode, times=times), make_plan(ode, solver="ddim", times=(last, 1))
    return replace(plan, rows=plan.rows[:-1] + finish.rows)
