"""From a command's arguments to an ODE and its noise."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.checks import positive_number, whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE

_FLOW_OPTIONS = ("schedule", "prediction")
MODEL_OPTIONS = ("shape", *_FLOW_OPTIONS, "shift")


def from_torch_package(name: str) -> Any:
    """Look up "module:name" in `flowsolve_torch`, which the core never imports by itself."""
    return resolve_name(f"flowsolve_torch.{name}")


def refuse(arguments: Namespace, names: Iterable[str], reason: str) -> None:
    """An option that would have no effect is an error."""
    for name in names:
        if getattr(arguments, name) is not None:
            raise ValueError(f"leave out --{name}: {reason}")


def load_model(arguments: Namespace, samples: int) -> tuple[ODE, Array]:
    """The ODE, and noise of the kind of array that its model takes."""
    samples, seed = whole_number("--samples", samples), whole_number("--seed", arguments.seed, 0)
    for size in arguments.shape or ():
        whole_number("--shape", size)
    if arguments.model is None:
        ode, shape = _built_in(arguments)
    elif ".py:" in arguments.model or Path(arguments.model).is_file():
        raise ValueError(
            f"{arguments.model} is a file. Name a model of your own as Python imports it, as in "
            "models:velocity for models.py, and a diffusers model by its folder"
        )
    elif re.fullmatch(r"[\w.]+:[\w.]+", arguments.model):
        ode, shape = _imported(arguments)
    else:
        refuse(arguments, _FLOW_OPTIONS, "the model's config says it")
        load = from_torch_package("pretrained:load_pretrained")
        ode, shape = load(arguments.model, arguments.shape)

    noise = np.random.default_rng(seed).normal(size=(samples, *shape))
    if device := getattr(ode.model, "device", "cpu" if arguments.torch else None):
        noise = resolve_name("torch:tensor")(noise.astype("float32"), device=device)
    return _with_shift(ode, arguments), noise


def _built_in(arguments: Namespace) -> tuple[ODE, Sequence[int]]:
    from flowsolve.testing.problems import GaussianMixture

    shape = arguments.shape or [16]
    return GaussianMixture.random(dimensions=shape[-1]).ode(**_flow_options(arguments)), shape


def _imported(arguments: Namespace) -> tuple[ODE, Sequence[int]]:
    name, shape = arguments.model, arguments.shape
    if not shape:
        raise ValueError(f"say what one sample of {name} looks like, as in --shape 3 32 32")
    model = _import(name)
    if isinstance(model, type):
        raise TypeError(f"{name} is a class; build the model in that module, and name the object")
    if isinstance(model, ODE):
        refuse(arguments, _FLOW_OPTIONS, f"{name} has its own")
        return model, shape
    is_network = hasattr(model, "named_modules")
    as_flow = from_torch_package("models.wrapping:wrap") if is_network else FlowODE
    return as_flow(model, **_flow_options(arguments)), shape


def _import(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # the working folder, which a console script does not search
    try:
        return resolve_name(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"cannot import {name}: {error.name} is neither in the working folder nor installed"
        ) from error
    except AttributeError as error:
        raise ImportError(f"cannot find {name}: {error}") from error


def _flow_options(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name in _FLOW_OPTIONS if (value := getattr(arguments, name))}


def _with_shift(ode: ODE, arguments: Namespace) -> ODE:
    if not isinstance(ode, FlowODE):
        refuse(arguments, ["shift"], f"it is for flows, and {arguments.model} is none")
    elif arguments.shift is not None:
        ode = ode.with_shift(positive_number("--shift", arguments.shift))
    return ode
