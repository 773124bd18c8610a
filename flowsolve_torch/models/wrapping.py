"""Wrap a diffusers network, with the settings of its scheduler."""

from typing import Any, cast

from torch import nn

from flowsolve.equations.flow import FlowODE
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
from flowsolve_torch.models.conventions import (
    OutputFormat,
    convention_of,
    is_decreasing,
    read_clock,
    unwrapped,
)
from flowsolve_torch.models.thresholding import projection_of
from flowsolve_torch.models.wrap import WrappedNetwork, check_network
from flowsolve_torch.models.wrap import wrap as wrap


def from_diffusers(
    net: nn.Module, scheduler: Configured | Config, *, mu: float | None = None, **options: Any
) -> FlowODE:
    """`wrap`, with the schedule and prediction of a diffusers scheduler or its config.

    The network receives the time that its pipeline would give it, unless `clock=` is passed. A
    flow's `shift` is the config's, or under `use_dynamic_shifting` the one for `mu`.
    """
    check_network(net)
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
        is_reversed = is_decreasing(read_clock(options["clock"]))
    else:
        inner = unwrapped(net)
        convention = convention_of(inner)
        options["clock"] = convention.clock(clock, getattr(inner, "config", None))
        is_reversed = convention.is_reversed and not config.get("invert_sigmas")
    ode = wrap(net, schedule=schedule, prediction=prediction, **options)
    # DiT and PixArt have a learned variance that their schedulers' configs do not mention.
    output = OutputFormat(prediction, is_reversed, has_variance=True)
    cast(WrappedNetwork, ode.model).output = output
    return ode
