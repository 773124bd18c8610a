"""From a command's arguments to an ODE and its noise."""

import re
import sys
from argparse import Namespace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.checks import whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE


def from_torch_package(name: str) -> Any:
    """Look up "module:name" in `flowsolve_torch`, which the core never imports by itself."""
    try:
        return resolve_name(f"flowsolve_torch.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {error.name}: install flowsolve with its [all] extra, "
            'as in pip install ".[all]"'
        ) from error


def load_model(arguments: Namespace, samples: int) -> tuple[ODE, Array]:
    name, shape = arguments.model, arguments.shape
    flow = {key: value for key in ("schedule", "prediction") if (value := getattr(arguments, key))}
    device = "cpu" if arguments.torch else None
    if name is None:
        from flowsolve.testing.problems import GaussianMixture

        shape = shape or [16]
        ode = GaussianMixture.random(dimensions=whole_number("--shape", shape[-1])).ode(**flow)
    elif ".py:" in name:
        raise ValueError(f"name a module as Python imports it, as in models:velocity, not {name}")
    elif re.fullmatch(r"[\w.]+:[\w.]+", name):
        if not shape:
            raise ValueError(f"say what one sample of {name} looks like, as in --shape 3 32 32")
        ode = _import(name)
        if isinstance(ode, ODE):
            _refuse(flow, f"{name} has its own")
        elif hasattr(ode, "named_modules"):
            ode = from_torch_package("models.wrapping:wrap")(ode, **flow)
        else:
            ode = FlowODE(ode, **flow)
        device = getattr(ode.model, "device", device)
    else:
        _refuse(flow, "the model's config says it")
        ode, own_shape = from_torch_package("pretrained:load_pretrained")(name)
        shape, device = shape or own_shape, ode.model.device
    size = whole_number("--samples", samples), *(whole_number("--shape", n) for n in shape)
    noise = np.random.default_rng(whole_number("--seed", arguments.seed, 0)).normal(size=size)
    if device is None:
        return ode, noise
    return ode, from_torch_package("models.network:torch").tensor(
        noise.astype("float32"), device=device
    )


def _import(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # the working folder, which a console script does not search
    try:
        return resolve_name(name)
    except AttributeError as error:
        raise ImportError(f"cannot find {name}: {error}") from error


def _refuse(options: dict[str, str], reason: str) -> None:
    if options:
        raise ValueError(f"leave out --{next(iter(options))}: {reason}")
