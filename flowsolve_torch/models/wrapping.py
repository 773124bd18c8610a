"""Any `nn.Module` as a model for `flowsolve.solve`."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from torch import nn

from flowsolve.equations.flow import FlowODE, Projection
from flowsolve.equations.records import record_of
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models.blanks import uncond_of
from flowsolve_torch.models.clock import ClockLike, falls, read_clock
from flowsolve_torch.models.configs import (
    Config,
    Configured,
    config_of,
    is_flow,
    kind_of,
    read_config,
    read_shift,
    shift_for,
)
from flowsolve_torch.models.dialects import dialect_of, unwrapped
from flowsolve_torch.models.guidance import Guidance
from flowsolve_torch.models.mixing import Mixing, Rule, Strength
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.models.thresholding import projection_of


def wrap(
    net: nn.Module,
    *,
    schedule: str | Schedule | None = None,
    prediction: str | None = None,
    shift: float | None = None,
    clock: ClockLike = "forward",
    guidance: Strength = 1.0,
    uncond: Mapping[str, Any] | None = None,
    shared: str | Collection[str] = (),
    interval: tuple[float, float] | None = None,
    rescale: float = 0.0,
    rule: Rule | None = None,
    project: Projection | None = None,
    grad: bool = False,
) -> FlowODE:
    """A `FlowODE` that calls `net(x, t, **kwargs)` in eval mode, with one t a sample.

    The state may be a tuple or dict of tensors, for a network that returns the same structure.

    Args:
        schedule, prediction: by default those that `train` recorded, or else "rf" and "velocity".
        shift: the data's scale, as in `FlowODE`.
        clock: the network's time. "forward" is t. "reversed" is 1000 at noise and 0 at data. A
            pair gives its values at noise and at data. Where it falls, a predicted velocity is
            reversed too. A function of t is applied as it is.
        guidance: the classifier-free scale w, in uncond + w (cond - uncond). 1 is no guidance.
            A number, one for each sample, or a function of t that gives either.
        uncond: the keyword arguments to replace in the unconditional half of the batch. They nest
            as the conditions do, and a number stands for all that is below its place. By default
            those that `train` recorded.
        shared: the conditions that all samples share, such as "table" or "extra['table']". Under
            guidance, any other tensor as long as the batch has one entry a sample.
        interval: the times t between which to guide. Elsewhere the batch is not doubled.
        rescale: the share of the guided prediction that is brought back to the conditional one's
            standard deviation, as diffusers' `guidance_rescale`.
        rule: replaces that formula by `rule(cond, uncond, w, x, t)`.
        project: replaces the predicted data by `project(data, t)`, after guidance.
        grad: whether autograd may record the calls.
    """
    _check_network(net)
    clock, record = read_clock(clock), record_of(net)
    predicts = record.get("prediction", "velocity") if prediction is None else prediction
    uncond = uncond_of(record) if uncond is None else uncond
    output = OutputFormat(predicts, is_reversed=falls(clock))
    guide = Guidance(Mixing(guidance, rescale, rule), uncond, interval, shared)
    model = WrappedNetwork(net, clock, output, guide, grad)
    return FlowODE(model, schedule, prediction, shift=shift, project=project)


def from_diffusers(
    net: nn.Module, scheduler: Configured | Config, *, mu: float | None = None, **options: Any
) -> FlowODE:
    """`wrap`, with the schedule and prediction of a diffusers scheduler or its config.

    The network receives the time that its pipeline would give it, unless `clock=` is passed. A
    flow's `shift` is the config's, or under `use_dynamic_shifting` the one for `mu`.
    """
    _check_network(net)
    config = config_of(scheduler)
    if kind := kind_of(config):
        hint = ". To solve its ODE regardless, set stochastic_sampling to False"
        raise ValueError(
            f"this config's model ({kind}) has steps or a scaling that only its pipeline knows; "
            "use ft.Scheduler" + (hint if config.get("stochastic_sampling") else "")
        )
    options.setdefault("project", projection_of(config))
    schedule, prediction, clock = read_config(config)
    if is_flow(config):
        shift = shift_for(config, mu) if config.get("use_dynamic_shifting") else read_shift(config)
        options.setdefault("shift", None if shift == 1 else shift)  # 1 is what no setting gives
    if "clock" in options:
        is_reversed = falls(read_clock(options["clock"]))
    else:
        inner = unwrapped(net)
        dialect = dialect_of(inner)
        options["clock"] = dialect.clock(clock, getattr(inner, "config", None))
        is_reversed = dialect.is_reversed and not config.get("invert_sigmas")
    ode = wrap(net, schedule=schedule, prediction=prediction, **options)
    # DiT and PixArt have a learned variance that their schedulers' configs do not mention.
    output = OutputFormat(prediction, is_reversed, has_variance=True)
    cast(WrappedNetwork, ode.model).output = output
    return ode


def _check_network(net: object) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"wrap takes an nn.Module, not {net!r}; give a function to fs.FlowODE")
