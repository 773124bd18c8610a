"""What decides the result of a run, in a form that can be stored and compared.

A call may continue the run in a folder only if their fingerprints agree. `resume.py` checks that.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import take
from flowsolve_torch.models.built_in import MOMENTS, uncompiled
from flowsolve_torch.models.modes import EvalMode
from flowsolve_torch.training.checkpoints import Header, digest, digest_weights, weights_of
from flowsolve_torch.training.conditioning import Mask
from flowsolve_torch.training.config import GridTimes, ShiftedTimes, TrainingConfig
from flowsolve_torch.training.inputs import (
    Columns,
    Conditions,
    as_columns,
    conditions_in,
    output_of,
    to_device,
    to_tensor,
    working_dtype,
)
from flowsolve_torch.training.losses import resolve_times
from flowsolve_torch.training.optimizers import describe_optimizer
from flowsolve_torch.training.processes import device_of, mixed_precision, on_device
from flowsolve_torch.training.randomness import CPU, seeded

Sketch = dict[str, list[float]]
"""A few random projections of a tensor, which can be compared up to rounding."""

_PROJECTIONS = 8
# Outputs that differ by more than this fraction come from different functions. It leaves room for
# the reduced precision of some accelerators' float32.
_ROUNDING = 3e-3
# The initial output must agree more closely, as fine-tuned weights may be near their origin.
# A false alarm here only asks for resume=True.
_INITIAL_ROUNDING = 1e-5
# The default solver has changed since 0.2, so a teacher's paths end a little elsewhere.
_SOLVER_CHANGE = 0.03
_HALF_ROUNDING = 5e-2  # the same for a pass in mixed precision: a few times bfloat16's epsilon
_EXAMPLE_ROWS = 8  # few enough to fit on any one device that can train the network
_SKETCHED_TIMES = 64  # fixed by the folders that exist


@dataclass(frozen=True)
class Fingerprint:
    """All that decides the result of a run, as JSON values by name. Join two with `|`."""

    settings: Mapping[str, object] = field(default_factory=dict)
    """Always compared. A folder that lacks one has None, so a new option's default is None."""
    compared_if_present: Mapping[str, object] = field(default_factory=dict)
    """Compared only if both runs have a value, since older folders have fewer."""
    unchecked: frozenset[str] = frozenset()
    """The names of the inputs that cannot be compared, such as a dataset or a function."""
    initial_output: Sketch | None = None
    """One output of the network before training. A new random initialisation may change it, so
    `resume=True` overrules a difference."""

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(
            settings={**self.settings, **other.settings},
            compared_if_present={**self.compared_if_present, **other.compared_if_present},
            unchecked=self.unchecked | other.unchecked,
            initial_output=self.initial_output or other.initial_output,
        )

    def to_json(self) -> Header:
        """Return the entries of `run.json`."""
        return {
            **self.settings,
            "fingerprints": self.compared_if_present,  # the key that existing folders have
            "unchecked": sorted(self.unchecked),
            "initial output": self.initial_output,
        }

    def differences(self, stored: Header) -> list[str]:
        """Return the names of what is known to differ from the run in `run.json`."""
        changed_kind = self.unchecked ^ set(stored.get("unchecked", self.unchecked))
        if changed_kind:  # such as a dataset in place of an array
            return sorted(changed_kind)

        changed = [name for name, ours in self.settings.items() if _differ(stored.get(name), ours)]
        if _is_before_0_3(stored):  # `doubt` judges its solutions
            changed = [name for name in changed if name != "solutions"]
        if changed:
            return changed

        theirs = stored.get("fingerprints", {})
        return [
            name
            for name, ours in self.compared_if_present.items()
            if ours is not None and theirs.get(name) is not None and _differ(theirs[name], ours)
        ]

    def doubt(self, stored: Header) -> str | None:
        """Return why a run with no known difference may still be another one, if it may."""
        if self.unchecked:
            return (
                f"its {' and '.join(sorted(self.unchecked))} cannot be compared with this call's, "
                "as only plain arrays can be, and not datasets, loaders or functions"
            )

        solutions = self.settings.get("solutions")
        if _is_before_0_3(stored) and _differ(stored.get("solutions"), solutions, _SOLVER_CHANGE):
            return (
                "its solutions differ. The teacher or the solver may be another one. Or it is only "
                "that an earlier flowsolve began the run, with another default solver"
            )

        stored_output = stored.get("initial output")
        is_comparable = stored_output and self.initial_output
        if is_comparable and _differ(stored_output, self.initial_output, _INITIAL_ROUNDING):
            return (
                "it started from a network with another output. This one may have other pretrained "
                "weights or other code. Or it only has the weights that an interrupted call left, "
                "or another random initialisation (to avoid that, call torch.manual_seed before "
                "you build it)"
            )
        return None


def _is_before_0_3(stored: Header) -> bool:
    """Tell whether flowsolve 0.2 or earlier wrote this `run.json`."""
    return "unchecked" not in stored


def sketch(output: Tensor) -> Sketch:
    """Return a few random projections of a tensor."""
    values = output.detach().cpu().double().reshape(-1).numpy()
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed
    return {"sketch": [float(values @ random.randn(len(values))) for _ in range(_PROJECTIONS)]}


def _differ(stored: object, ours: object, tolerance: float = _ROUNDING) -> bool:
    """Return whether a stored value differs from ours: exactly, or for sketches beyond rounding."""
    match stored, ours:
        case {"sketch": old}, {"sketch": new}:
            return bool(np.linalg.norm(np.subtract(old, new)) > tolerance * np.linalg.norm(old))
    return bool(stored != json.loads(json.dumps(ours)))


def network_fingerprint(net: nn.Module) -> Fingerprint:
    """Return what can be read off a network without calling it, apart from its weights' values."""
    shapes = {
        name: str(list(weight.shape))
        for name, weight in weights_of(net).items()
        if not name.endswith(MOMENTS)  # which training may add to a built-in network
    }
    trained = [
        f"{name} {weight.dtype}" for name, weight in net.named_parameters() if weight.requires_grad
    ]
    torch_layers = [
        type(module).__name__
        for module in net.modules()
        if type(module).__module__.startswith("torch.nn.") and not list(module.children())
    ]
    # Dropout does not show in the stored output, which is taken in eval mode.
    dropout_rates = [
        f"{place}.{name} {value:g}"
        for place, module in net.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and (name == "p" or "drop" in name)
    ]
    details = {
        "network's trained weights": trained,
        "network's layers": digest([], " ".join(torch_layers)),
        "network's dropout": sorted(dropout_rates),
    }
    return Fingerprint({"network": shapes}, details)


def network_output(net: nn.Module, example: Columns) -> Sketch:
    """Return a sketch of one forward pass, on fixed noise and with the conditions of `example`.

    The pass runs in eval mode and in the precision of training, which some layers require. It
    leaves the network's mode and the random generators as they were.
    """
    net = uncompiled(net)  # or this one pass would be compiled too
    with on_device(net), EvalMode(net), torch.inference_mode(False), torch.no_grad():
        device = device_of(net)
        precision = mixed_precision()
        autocast = torch.autocast(
            device.type, precision, enabled=precision is not None, cache_enabled=False
        )
        with seeded(0, device):
            noise = torch.randn(example["data"].shape, dtype=torch.float32, device=CPU)
            batch = to_device(example | {"data": noise}, device, working_dtype(net))
            x = batch["data"]
            t = torch.linspace(0.02, 0.98, len(x)).to(x)
            with autocast:
                output = net(x, t, **conditions_in(batch))
    return sketch(output_of(output, x))


def example_batch(rows: Columns, config: TrainingConfig, mask: Mask) -> Columns:
    """Return a batch for `network_output`, from some rows of the training data."""
    size = min(config.batch_size, _EXAMPLE_ROWS)
    batch = take(rows, np.arange(size) % len(rows["data"]))
    return as_columns(mask.for_network(conditions_in(batch)), data=batch["data"])


def config_fingerprint(config: TrainingConfig, net: nn.Module, mask: Mask) -> Fingerprint:
    """Return the options that bear on the weights."""
    settings: dict[str, object] = {
        "steps": config.steps,
        "batch_size": config.batch_size,
        "learning_rate": config.learning_rate,
        "weight_decay": config.weight_decay,
        "ema": config.ema,
        "seed": config.seed,
        "accumulate": None if config.accumulate == 1 else config.accumulate,
        "optimizer": describe_optimizer(config.optimizer, net),
        "mask": mask.name,
    }
    unchecked = set()

    if isinstance(config.times, str | GridTimes | ShiftedTimes):
        with seeded(0):  # stored folders hold some draws, and not the name
            settings["times"] = sketch(to_tensor(resolve_times(config.times)(_SKETCHED_TIMES)))
    else:
        unchecked.add("times")

    if isinstance(config.loss, str):
        settings["loss"] = config.loss
    else:
        settings["loss"] = getattr(config.loss, "__name__", type(config.loss).__name__)
        unchecked.add("loss")

    return Fingerprint(settings, unchecked=frozenset(unchecked))


def kwargs_fingerprint(kwargs: Conditions) -> Fingerprint:
    """Return the hash of the keyword arguments of every call. Other objects are unchecked."""
    arrays = {}
    values = {}
    unchecked = set()
    for path, leaf in trees.named_leaves(dict(kwargs)).items():
        if isinstance(leaf, Tensor | np.ndarray):
            arrays[path] = leaf
        elif isinstance(leaf, bool | int | float | str | None):
            values[path] = leaf
        else:
            unchecked.add("kwargs")

    hashed = digest([arrays], json.dumps(values, sort_keys=True)) if kwargs else None
    return Fingerprint({"kwargs": hashed}, unchecked=frozenset(unchecked))


def student_fingerprint(
    net: nn.Module, model: nn.Module, example: Columns, is_teachers_copy: bool
) -> Fingerprint:
    """Return the fingerprint of a student before it is trained. `model` calls `net`."""
    # A copy of the teacher must have the same bytes. A user's student may be initialised anew.
    weights = digest_weights(weights_of(net)) if is_teachers_copy else None
    start = Fingerprint(
        compared_if_present={"starting weights": weights},
        initial_output=network_output(model, example),
    )
    return network_fingerprint(net) | start


def gives_output(net: nn.Module, example: Columns, stored: Sketch, was_mixed: bool) -> bool:
    """Return whether `network_output` gives the stored sketch again, up to rounding."""
    tolerance = _HALF_ROUNDING if was_mixed or mixed_precision() else _ROUNDING
    return not _differ(stored, network_output(net, example), tolerance)
