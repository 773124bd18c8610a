"""The config of a `Scheduler`: every key of the original scheduler, and ours beside them.

The solver and the grid are held as JSON values, so that `save_pretrained` can write them.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import diffusers
import numpy as np

from flowsolve.calibration.profile import Profile, fitted_from_dict
from flowsolve.checks import one_of, positive_number
from flowsolve.equations.flow import Projection
from flowsolve.equations.schedules import RF, SCHEDULES, Schedule
from flowsolve.plans.grids import GRIDS, Grid, Karras, LogSNR, Shifted
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Eta, Solver
from flowsolve.registry import Registry
from flowsolve.solvers import SOLVERS
from flowsolve.solvers.runge_kutta import RungeKutta
from flowsolve.solvers.unipc import UniPC
from flowsolve_torch.pipelines.originals import (
    CONSISTENCY,
    INVERSE_OF,
    ODE_SOLVERS,
    Config,
    DiffusersScheduler,
    PlainFlowScheduler,
    arguments_of,
    build_scheduler,
    identify_config,
    identify_scheduler,
    is_flow,
    original_class,
)

FORMAT_VERSION = 3


class SolverOptions(TypedDict, total=False):
    """The options of `Scheduler` that say how to sample."""

    solver: str | Solver | None
    grid: str | Grid | None
    eta: Eta | None
    inverse: bool | None
    project: Projection | None
    schedule: str | Schedule | None
    whole_timesteps: bool | None
    plan_mu: float | list[float] | None


class Options(SolverOptions, total=False):
    """All options of `Scheduler`. These replace the original scheduler's argument of that name."""

    num_train_timesteps: int
    prediction_type: str
    # VP models
    beta_schedule: str
    beta_start: float
    beta_end: float
    trained_betas: Any
    rescale_betas_zero_snr: bool
    snr_shift_scale: float
    thresholding: bool
    dynamic_thresholding_ratio: float
    sample_max_value: float
    original_inference_steps: int
    # Flows
    use_flow_sigmas: bool
    shift: float
    flow_shift: float
    shift_terminal: float | None
    use_dynamic_shifting: bool
    time_shift_type: str
    base_shift: float
    max_shift: float
    base_image_seq_len: int
    max_image_seq_len: int
    stochastic_sampling: bool
    invert_sigmas: bool
    # EDM models
    sigma_data: float
    sigma_min: float
    sigma_max: float
    timestep_type: str
    # The spacing of the original timesteps
    timestep_spacing: str
    use_karras_sigmas: bool
    use_exponential_sigmas: bool
    use_beta_sigmas: bool


_SOLVER_OPTIONS = tuple(SolverOptions.__annotations__)
_OUR_KEYS = (*_SOLVER_OPTIONS, "flowsolve_version", "original_class", "prefer_own_grid")
_SHIFT_KEYS = ("shift", "flow_shift")
_GRID_CHOICES = ("auto", "original")
_REGISTRIES: dict[str, Registry[Any]] = {"solver": SOLVERS, "grid": GRIDS, "schedule": SCHEDULES}
_STORABLE_CLASSES: dict[str, type] = {
    cls.__name__: cls for cls in (UniPC, RungeKutta, Shifted, Karras, LogSNR)
}
"""The only classes that a file can name."""


@dataclass(frozen=True)
class Settings:
    """Our keys of a config, as objects. See `Scheduler` for their meaning."""

    solver: Solver | None
    grid: Grid | Literal["auto", "original"] | None
    eta: Eta | None
    inverse: bool
    project: Projection | None
    schedule: Schedule | None
    whole_timesteps: bool
    plan_mu: float | list[float] | None
    prefer_own_grid: bool
    """Whether `from_pipeline` found the solver's own grid safe for every call of the pipeline."""

    @property
    def needs_our_solver(self) -> bool:
        """Whether the user asked for something that the original scheduler's step cannot do."""
        options = (self.solver, self.grid, self.project, self.schedule)
        is_any_named = any(option is not None for option in options)
        return is_any_named or bool(self.eta) or self.inverse or self.whole_timesteps


def read_settings(config: Config) -> Settings:
    """Read our keys from a config that `make_config` made."""
    grid = config.get("grid")
    return Settings(
        solver=_restore("solver", config.get("solver")),
        grid=grid if grid in _GRID_CHOICES else _restore("grid", grid),
        eta=config.get("eta"),
        inverse=bool(config.get("inverse")),
        project=config.get("project"),
        schedule=_restore("schedule", config.get("schedule")),
        whole_timesteps=bool(config.get("whole_timesteps")),
        plan_mu=config.get("plan_mu"),
        prefer_own_grid=bool(config.get("prefer_own_grid")),
    )


def make_config(source: DiffusersScheduler | Config, options: Mapping[str, Any]) -> dict[str, Any]:
    """Make our config from a scheduler or its config, and the user's options.

    Every key of the source is kept. Pipelines read those keys, and so does the original scheduler
    if the user goes back to it.
    """
    _check_option_values(options)
    config = _read_source(source)

    if "solver" in options:  # these went with the previous solver
        config["plan_mu"] = None
        solver = _restore("solver", options["solver"])
        if solver is not None and solver.fixed_steps:
            config["grid"] = None
    config.update(options)
    config = {key: _plain(value) for key, value in config.items()}
    for key in _REGISTRIES.keys() & config.keys():
        config[key] = _describe(config[key], _REGISTRIES[key])

    is_inverse_class = config["original_class"] in INVERSE_OF
    if is_inverse_class and any(options.get(key) for key in ("solver", "grid", "inverse")):
        config["original_class"] = INVERSE_OF[config["original_class"]]
        config["inverse"] = True

    cls = original_class(config["original_class"], config)
    _apply_model_options(config, cls, options)
    if cls is diffusers.DDIMScheduler and config["original_class"] is None:
        config.setdefault("timestep_spacing", "trailing")  # which starts from pure noise
        config.setdefault("clip_sample", False)
    config.setdefault("num_train_timesteps", 1000)

    config["_class_name"] = "Scheduler"
    # diffusers leaves the keys in this list behind when it builds another scheduler.
    defaulted = set(config.get("_use_default_values", ())) - {*options, *_SHIFT_KEYS}
    config["_use_default_values"] = sorted(defaulted | (set(_OUR_KEYS) - arguments_of(cls)))
    return config


def _read_source(source: DiffusersScheduler | Config) -> dict[str, Any]:
    """Return the source's config in the current format, with its `original_class`."""
    config = getattr(source, "config", source)
    if not isinstance(config, Mapping):
        raise TypeError(
            "the config must be a mapping such as pipe.scheduler.config, not "
            f"{type(source).__name__}; load a saved one with from_pretrained"
        )

    # A diffusers scheduler that was loaded from one of our files carries our keys along.
    is_diffusers_class = hasattr(diffusers, config.get("_class_name", "Scheduler"))
    if "flowsolve_version" in config and not is_diffusers_class:
        return _migrate(config)

    name = identify_config(config) if config is source else identify_scheduler(source)
    foreign_keys = set(_OUR_KEYS)
    if name is not None:
        foreign_keys -= arguments_of(getattr(diffusers, name))  # a few classes have an `eta`
    elif "flowsolve_version" not in config:  # written by hand, and may hold our options
        foreign_keys = set()
    config = {key: value for key, value in config.items() if key not in foreign_keys}

    if isinstance(getattr(type(source), "shift", None), property):
        config["shift"] = source.shift  # type: ignore[union-attr]  # `set_shift` skips the config
    defaults = {"solver": None, "grid": None, "plan_mu": None}
    return {**defaults, **config, "original_class": name, "flowsolve_version": FORMAT_VERSION}


def _check_option_values(options: Mapping[str, Any]) -> None:
    for name in options:
        one_of("scheduler option", name, Options.__annotations__)
    for name in ("inverse", "whole_timesteps"):
        if options.get(name) not in (None, False, True):
            raise TypeError(f"{name} must be True or False, not {options[name]!r}")
    project = options.get("project")
    if project is not None and not callable(project):
        raise TypeError(f"project must be a function of (data, t), not {project!r}")


def _apply_model_options(config: dict[str, Any], cls: type, options: Mapping[str, Any]) -> None:
    """Give the shift its name in the original class, and raise for options that it would ignore."""
    arguments = arguments_of(cls)
    for name, value in options.items():
        if name in _SOLVER_OPTIONS:
            continue
        if name in _SHIFT_KEYS:
            if not is_flow(cls, config):
                raise ValueError("a shift is for flows, and this config is not one; use grid=")
            config.update({key: value for key in _SHIFT_KEYS if key in arguments or key in config})
        elif name == "prediction_type" and cls is PlainFlowScheduler:
            continue
        elif name not in arguments and (name, value) != ("prediction_type", "flow_prediction"):
            raise ValueError(
                f"{name}= would have no effect, because the original scheduler, {cls.__name__}, "
                "has no such argument; leave it out, or start from the config of one that has it"
            )

    for key in arguments.intersection(_SHIFT_KEYS, config):
        positive_number(key, config[key])


def can_wrap(config: Config) -> bool:
    """Tell whether the original scheduler has the usual interface, so that ours can stand in."""
    return config["original_class"] in (None, *ODE_SOLVERS, *CONSISTENCY)


def build_original(config: Config) -> DiffusersScheduler:
    """Build the original scheduler from a config that `make_config` made."""
    cls = original_class(config["original_class"], config)
    our_keys = set(_OUR_KEYS) - arguments_of(cls)
    theirs = {key: value for key, value in config.items() if key not in our_keys}
    theirs["_class_name"] = cls.__name__

    schedule = _restore("schedule", config.get("schedule"))
    if schedule is not None and not is_flow(cls, config):
        # DDIM's timesteps do not depend on its table, and the table serves `alphas_cumprod`.
        cls = diffusers.DDIMScheduler
        theirs["trained_betas"] = _tabulate(schedule, config["num_train_timesteps"])
        theirs["rescale_betas_zero_snr"] = False
    return build_scheduler(cls, theirs)


def _tabulate(schedule: Schedule, count: int) -> list[float]:
    """Return the betas of a table that has the schedule's alpha at each whole timestep."""
    alphas = np.array([schedule.scales(t)[0] for t in np.linspace(1, 0, count + 1).tolist()])
    betas: list[float] = (1 - (alphas[1:] / alphas[:-1]) ** 2).tolist()
    return betas


def find_edits(config: Config, before: Config) -> dict[str, Any]:
    """Return the keys whose values have changed since `before` was copied from the config.

    diffusers' schedulers obey an assignment such as `scheduler.config.shift = 5`, which sets an
    attribute of the config and not an item.
    """
    edits = {}
    for key, value in (*config.items(), *vars(config).items()):
        if key.startswith("_") or value is before.get(key):
            continue
        if _plain(value) != before.get(key):
            edits[key] = _plain(value)
    return edits


def check_can_save(config: Config) -> None:
    """Raise if the config holds a function or an object, which JSON cannot store."""
    for key in (*_REGISTRIES, "eta", "project"):
        if isinstance(config.get(key), str | float | int | Mapping | None):
            continue
        if key in _REGISTRIES:
            fix = f"name it with fs.register_{key} and pass that name, or pass its fs.make_plan"
        else:
            fix = "leave it out until you load"
        raise ValueError(f"the {key} {config[key]!r} holds code, so it cannot be saved; {fix}")


def _describe(entry: Any, registry: Registry[Any]) -> Any:
    """Return a solver, grid or schedule as JSON values if that is possible, and else unchanged."""
    if isinstance(entry, Plan | Profile):
        return entry.to_dict()
    if isinstance(entry, RF):
        return "rf"
    if type(entry) in _STORABLE_CLASSES.values():
        fields = {"order": getattr(entry, "convergence_order", None), **vars(entry)}
        names = inspect.signature(type(entry)).parameters
        return {"type": type(entry).__name__, **{name: _plain(fields[name]) for name in names}}
    for name, registered in registry.entries.items():
        if registered is entry:
            return name
    return entry


def _restore(key: str, entry: Any) -> Any:
    """Return the solver, grid or schedule that `_describe` described."""
    if entry is None:
        return None
    if isinstance(entry, Mapping) and "type" in entry:
        fields = dict(entry)
        name = one_of(f"{key} type", fields.pop("type"), _STORABLE_CLASSES)
        entry = _STORABLE_CLASSES[name](**fields)
    elif isinstance(entry, Mapping):
        entry = fitted_from_dict(entry)
    return _REGISTRIES[key].resolve(entry)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


# Earlier format versions

_CLASS_OF_MODEL_KIND = {
    "edm": "EDMDPMSolverMultistepScheduler",
    "edm-euler": "EDMEulerScheduler",
    "edm-cosine": "CosineDPMSolverMultistepScheduler",
    "lcm": "LCMScheduler",
    "tcd": "TCDScheduler",
    "trigflow": "SCMScheduler",
    "renoised-flow": "FlowMatchLCMScheduler",
    "flow-map": "FlowMapEulerDiscreteScheduler",
    "ancestral-flow": "LTXEulerAncestralRFScheduler",
    "dance": "IPNDMScheduler",
    "cascade": "DDPMWuerstchenScheduler",
}
_ADDED_IN_VERSION_2 = ("eta", "inverse", "schedule", "project", "whole_timesteps")


def _migrate(stored: Config) -> dict[str, Any]:
    """Bring one of our configs to the current format.

    Versions 1 and 2 did not record the original class, and their solvers chose their own grids.
    """
    config = dict(stored)
    version = config["flowsolve_version"]
    if version == FORMAT_VERSION:
        return config
    if version not in (1, 2):
        raise ValueError(
            f"this scheduler config has format version {version!r}, and this release reads up to "
            f"version {FORMAT_VERSION}; upgrade flowsolve"
        )

    if version == 1:  # such keys came from another scheduler, and had no effect
        for key in _ADDED_IN_VERSION_2:
            config.pop(key, None)

    if "shift" in config and not config.get("use_flow_sigmas"):  # it was read as a flow
        config.pop("beta_schedule", None)
        if config.get("prediction_type") != "sample":
            config["prediction_type"] = "flow_prediction"

    kind = config.pop("model_kind", None)
    config["original_class"] = _CLASS_OF_MODEL_KIND[kind] if kind else _infer_class(config)

    solver = _restore("solver", config["solver"])
    if solver is None or solver.prefers_own_grid:
        config["prefer_own_grid"] = True
    elif config["grid"] is None and solver.needs_steps and kind is None:
        config["grid"] = "auto"

    config["flowsolve_version"] = FORMAT_VERSION
    return config


def _infer_class(config: Config) -> str | None:
    """Return the class that accounts for most keys of a config in which saving sorted them."""
    stand_in = original_class(None, {**config, "original_inference_steps": None})
    if stand_in is PlainFlowScheduler and config.get("prediction_type") == "sample":
        return None
    if stand_in is PlainFlowScheduler:
        names: tuple[str, ...] = ("FlowMatchEulerDiscreteScheduler",)
    else:
        names = ODE_SOLVERS

    # The class must have the argument by which the model is known, such as `use_flow_sigmas`.
    needed = arguments_of(stand_in) & {"beta_schedule", "use_flow_sigmas", "timestep_type"}
    argument_counts = {}
    for name in names:
        arguments = arguments_of(getattr(diffusers, name))
        if needed <= arguments <= config.keys():
            argument_counts[name] = len(arguments)
    return max(argument_counts, key=argument_counts.__getitem__, default=None)
