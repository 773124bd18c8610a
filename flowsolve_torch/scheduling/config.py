"""The scheduler's config: the old scheduler's keys, and the solver and grid as JSON values."""

import inspect
from collections.abc import Mapping
from typing import Any

from flowsolve.calibration.profile import Profile, fitted_from_dict
from flowsolve.checks import one_of
from flowsolve.equations.schedules import SCHEDULES
from flowsolve.plans.grids import GRIDS, Karras, LogSNR, Shifted
from flowsolve.plans.plan import Plan
from flowsolve.registry import Registry
from flowsolve.solvers import SOLVERS
from flowsolve.solvers.runge_kutta import RungeKutta
from flowsolve.solvers.unipc import UniPC
from flowsolve_torch.models.configs import (
    OPTIONAL_KEYS,
    OWN_KEYS,
    SHIFT_KEYS,
    UNSUPPORTED,
    is_flow,
    read_shift,
)

VERSION = 2
"""Version 2 adds `model_kind` and the optional keys."""
_MODEL_KEYS = (
    *("num_train_timesteps", "prediction_type", "beta_schedule", "beta_start", "beta_end"),
    *("trained_betas", "rescale_betas_zero_snr", "snr_shift_scale", "use_flow_sigmas"),
    *(*SHIFT_KEYS, "shift_terminal", "use_dynamic_shifting", "time_shift_type"),
    *("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len"),
    *("stochastic_sampling", "invert_sigmas", "original_inference_steps"),
    *("thresholding", "dynamic_thresholding_ratio", "sample_max_value"),
    *("sigma_data", "sigma_min", "sigma_max", "timestep_type"),
)
_FLOW_SWITCHES = ("stochastic_sampling", "invert_sigmas", "use_dynamic_shifting", "shift_terminal")
_REGISTRIES: dict[str, Registry[Any]] = {"solver": SOLVERS, "grid": GRIDS, "schedule": SCHEDULES}
# A file can name only these classes.
_TYPES: dict[str, type] = {
    each.__name__: each for each in (UniPC, RungeKutta, Shifted, Karras, LogSNR)
}


def make_config(old: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Every old key is kept: pipelines read them, and so does the old scheduler on the way back."""
    if old.get("flowsolve_version", VERSION) not in range(1, VERSION + 1):
        raise ValueError(
            f"this scheduler config has format version {old['flowsolve_version']!r}, and this "
            f"release reads up to version {VERSION}; upgrade flowsolve"
        )
    _check_options(old, options)
    if old.get("flowsolve_version") == 1:  # it ran ordinary models only, and ignored an old eta
        old = {key: value for key, value in old.items() if key not in OPTIONAL_KEYS}

    config: dict[str, Any] = {"num_train_timesteps": 1000, **dict.fromkeys(OWN_KEYS), **old}
    if "solver" in options:  # what went with the old solver does not bind a new one
        config["plan_mu"] = None
        if (solver := restore(options, "solver")) and solver.fixed_steps:
            config["grid"] = None
    config.update(options, flowsolve_version=VERSION)
    config = {key: _plain(value) for key, value in config.items()}
    for key in _REGISTRIES.keys() & config.keys():
        config[key] = _describe(config[key], _REGISTRIES[key])
    if is_flow(config):
        config.setdefault("prediction_type", "flow_prediction")
        shift = read_shift(options) or read_shift(config)
        config.update({key: shift for key in SHIFT_KEYS if key in config})
    config["_class_name"] = "Scheduler"  # a stock scheduler that is built from this puts its own
    # diffusers leaves the keys in this list behind when it builds another scheduler.
    defaulted = {*old.get("_use_default_values", ())} - {*options, *SHIFT_KEYS}
    ours = {*OWN_KEYS, "model_kind", *OPTIONAL_KEYS}
    if config.get("model_kind") == "ancestral-flow":  # its stock scheduler has an eta too
        ours.remove("eta")
    config["_use_default_values"] = sorted({*defaulted, *ours, "flowsolve_version"})
    return config


def _check_options(old: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """An option is never ignored, and never turns a VP model into a flow in passing."""
    for name in options:
        if name not in UNSUPPORTED:
            one_of("scheduler option", name, OWN_KEYS + OPTIONAL_KEYS + _MODEL_KEYS)
    unshifted = {**old, **{key: each for key, each in options.items() if key not in SHIFT_KEYS}}
    is_vp = "beta_schedule" in unshifted and not is_flow(unshifted)
    if is_vp and options.keys() & SHIFT_KEYS:
        raise ValueError("a shift is for flows, and this config is VP; use grid=fs.Shifted(shift)")
    if is_vp and (switched := [key for key in _FLOW_SWITCHES if options.get(key)]):
        raise ValueError(f"{switched[0]} is for flows, and this config is VP; leave it out")
    for key in ("inverse", "whole_timesteps"):
        if options.get(key) not in (None, False, True):
            raise TypeError(f"{key} must be True or False, not {options[key]!r}")
    if not (options.get("project") is None or callable(options["project"])):
        raise TypeError(f"project must be a function of (data, t), not {options['project']!r}")
    is_vp_type = options.get("prediction_type") in ("epsilon", "v_prediction")
    if is_vp_type and is_flow({**old, **options}) and not unshifted.get("use_flow_sigmas"):
        raise ValueError(
            "this config is a flow, which predicts its velocity; leave prediction_type= out, or "
            "add use_flow_sigmas=True for one that predicts the noise"
        )


def edits_to(config: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """diffusers' configs take assignments, and its schedulers obey `config.shift = 5`."""
    entries = (*config.items(), *getattr(config, "__dict__", {}).items())
    edits = {
        key: _plain(value)
        for key, value in entries
        if not key.startswith("_") and value is not before.get(key)
        if _plain(value) != before.get(key)
    }
    shift = read_shift(edits)
    return {**edits, **{key: shift for key in SHIFT_KEYS if shift and key in config}}


def restore(config: Mapping[str, Any], key: str) -> Any:
    """The object that the config's "solver" or "grid" stands for, or None."""
    entry = config[key]
    if isinstance(entry, Mapping):
        if "type" not in entry:
            return _REGISTRIES[key].resolve(fitted_from_dict(entry))
        fields = dict(entry)
        entry = _TYPES[one_of(f"{key} type", fields.pop("type"), _TYPES)](**fields)
    return None if entry is None else _REGISTRIES[key].resolve(entry)


def check_can_save(config: Mapping[str, Any]) -> None:
    for key in (*_REGISTRIES, "eta", "project"):
        if not isinstance(config.get(key), str | float | int | Mapping | None):
            fix = f"give it a name with fs.register_{key} and pass that, or pass a plan from "
            fix = f"{fix}fs.make_plan" if key in _REGISTRIES else "leave it out until you load"
            raise ValueError(f"the {key} {config[key]!r} holds code, so it cannot be saved; {fix}")


def _describe(entry: Any, registry: Registry[Any]) -> Any:
    """JSON values where that is possible, and else the object itself."""
    if isinstance(entry, Plan | Profile):
        return entry.to_dict()
    if type(entry) in _TYPES.values():
        fields = {"order": getattr(entry, "convergence_order", None), **vars(entry)}
        names = inspect.signature(type(entry)).parameters
        return {"type": type(entry).__name__, **{name: _plain(fields[name]) for name in names}}
    return next((name for name, known in registry.entries.items() if known is entry), entry)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
