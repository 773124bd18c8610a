"""`calibrate`: its arguments, and the batches in which a model's samples are run."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, Model, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.conditions import check_lengths, take
from flowsolve.arrays.dispatch import backend_for, is_one_array
from flowsolve.calibration.learning import Calibration
from flowsolve.calibration.profile import Profile
from flowsolve.calibration.recipes import afford, held_out_of, read_budgets
from flowsolve.calibration.running import Batch, Folder, Show
from flowsolve.checks import whole_number
from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.records import record_of
from flowsolve.equations.settings import Setting, setting_of
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.stepper import Stepper
from flowsolve.solving import make_plan

Models = ODE | Model | Sequence[ODE | Model]
_BATCH_VALUES = 2**16  # 21 of CIFAR's images, or one latent of SDXL


@overload
def calibrate(model: Models, noise: State, calls: None = None, **options: Any) -> Profile: ...
@overload
def calibrate(model: Models, noise: State, calls: int, **options: Any) -> Plan: ...
@overload
def calibrate(model: Models, noise: State, calls: Iterable[int], **options: Any) -> list[Plan]: ...
def calibrate(  # type: ignore[misc]
    model: Models,
    noise: State,
    calls: int | Iterable[int] | None = None,
    *,
    conditions: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    history: int = 8,
    max_cost: int | None = None,
    resume: Folder | None = None,
    progress: bool = True,
) -> Profile | Plan | list[Plan]:
    """Learn a model's `Profile`, which is a solver for any step count.

    Args:
        model: or a list of its variants, such as guidance scales, which take turns at the samples.
        noise: a batch of initial states. The last quarter is held out, for the report.
        calls: a count to refine with real runs, which gives a `Plan`; several give a list.
        conditions: keyword arguments of the model with one entry a sample; `kwargs` go whole.
        batch_size: the most samples in one model call; by default 65,536 values' worth.
        history: the most past outputs that a plan holds.
        max_cost: the most single-sample calls to spend. Samples are left out to stay below it.
        resume: a folder that keeps each finished run, for the same call after an interruption.

    Where a fit is no better on the held-out samples, the plan is the default solver's.
    """
    odes = [_read_model(each) for each in (model if isinstance(model, Sequence) else [model])]
    if len({(ode.schedule.fingerprint, ode.prediction) for ode in odes}) != 1:
        raise ValueError("give one model, or a list of models with one schedule and prediction")
    noise = trees.map_leaves(
        lambda leaf: leaf if hasattr(leaf, "shape") else np.asarray(leaf),
        noise,
        is_leaf=is_one_array,
    )
    samples, first = _read_noise(noise)
    check_lengths(conditions or {}, samples)
    least = 4 * len(odes)  # so that each has one held out
    if samples < least:
        raise ValueError(f"{len(odes)} models need {least} or more samples, not {samples}")
    odes = [ode.for_shape(first.shape) for ode in odes]
    size = max(_BATCH_VALUES // math.prod(first.shape), 1) if batch_size is None else batch_size
    stride = whole_number("batch_size", size) * len(odes)
    budgets = read_budgets(calls)
    recipe, used = afford(budgets, samples, max_cost, least, 1, resume is not None)

    def batch(turn: int, index: slice) -> Batch:
        ode = _for_samples(odes[turn], index, samples)

        def run(plan: Plan, show: Show) -> tuple[Array, Setting]:
            start = trees.map_leaves(lambda leaf: leaf[index], noise)
            arguments = {**(kwargs or {}), **take(conditions or {}, index, samples)}
            setting = setting_of(ode.model).under(getattr(ode, "project", None))
            setting = setting.in_dtypes(*(leaf.dtype for leaf in first.leaves))
            return _run(ode, plan, start, arguments, show), setting

        return Batch(len(range(samples)[index]), run, turn)

    fit, held_out = (
        [
            batch(turn, slice(i, min(i + stride, stop), len(odes)))
            for turn in range(len(odes))
            for i in range(start + turn, stop, stride)
        ]
        for start, stop in ((0, used - held_out_of(used)), (samples - held_out_of(used), samples))
    )
    ode = odes[0]
    calibration = Calibration(
        ode,
        FlowODE(ode.model, shift=getattr(ode, "shift", None)).for_shape(first.shape).scale,
        getattr(ode.model, "__name__", type(ode.model).__name__),
        recipe,
        whole_number("history", history),
        lambda steps: make_plan(ode, steps=steps),
    )
    with first.no_grad():
        result = calibration.run(fit, held_out, progress, resume)
    if isinstance(result, Profile):
        return result
    plans = [result[budget] for budget in budgets]
    return plans if isinstance(calls, Iterable) else plans[0]


def _read_model(model: ODE | Model) -> ODE:
    ode = as_ode(model)
    if ode.kind == "linear":
        raise TypeError("calibrate is for flows; for a LinearODE use a high-order fs.UniPC")
    if "sample_steps" in record_of(ode.model):
        raise ValueError("this model is distilled for its own plan, so there is nothing to fit")
    return ode


def _read_noise(noise: State) -> tuple[int, Backend]:
    """The number of samples, and a backend for the first, as one for all would copy them."""
    shapes = [tuple(leaf.shape) for leaf in trees.leaves(noise)]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) == 1 and min(counts) >= 4:
        first = backend_for(trees.map_leaves(lambda leaf: leaf[:1], noise))
        first.start = None
        if not first.is_complex and math.prod(first.shape):
            return min(counts), first
    raise ValueError(
        "noise must be a real batch of 4 or more samples along its first axis, and its shape is "
        f"{', '.join(map(str, shapes))}; 8 images or 128 small samples do well"
    )


def _for_samples(ode: ODE, index: slice, samples: int) -> ODE:
    """A wrapped network may hold a guidance scale for each sample."""
    ode = copy.copy(ode)
    if hasattr(ode.model, "for_samples"):
        ode.model = ode.model.for_samples(index, samples)
    return ode


def _run(ode: ODE, plan: Plan, start: State, arguments: Mapping[str, Any], show: Show) -> Array:
    backend, stepper = backend_for(start), Stepper(ode, start, solver=plan)
    backend.start, project = None, ode.projector(backend)
    for t in plan.program_for(ode, Layout()).query_times:
        x = stepper.state
        output = backend.accept(backend.call(ode.model, x, stepper.t, arguments))
        show(backend.as_array(x), backend.as_array(project(x, t, output) if project else output))
        stepper.advance(output)
    _ = stepper.solution  # raises unless it is finite
    return backend.as_array(stepper.state)  # half precision would round small errors to 0
