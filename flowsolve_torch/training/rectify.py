"""The whole pipeline from samples to a one-step sampler, as the command line runs it."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from flowsolve.checks import whole_number
from flowsolve_torch.networks import MLP
from flowsolve_torch.training import models, storage
from flowsolve_torch.training.datasets import BUILT_IN, Units, read_samples
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.images import read_images
from flowsolve_torch.training.pairs import MAX_PAIRS, SOLVER_STEPS, PairMaker
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.recipe import MAX_STEPS
from flowsolve_torch.training.reports import Report, describe_cost, estimate_seconds, follow
from flowsolve_torch.training.runs import SETTINGS, Identity, claimed, read_settings
from flowsolve_torch.training.stages import MAX_ROUNDS, distill, reflow, train
from flowsolve_torch.unet import UNet

_UNITS, _STUDENT = "units.safetensors", "distilled"


@dataclass(frozen=True)
class _Setup:
    """What suits a kind of data."""

    build: Callable[[tuple[int, ...]], nn.Module]
    """The network for a sample's shape."""
    steps: int
    pairs: int
    batch_size: int
    solver_steps: tuple[int, int]
    """For the pairs of the first flow, and for those of a straightened one."""
    measured: tuple[int, int]
    """The samples and steps behind the table."""


class _Lesson(NamedTuple):
    name: str
    teach: Callable[..., nn.Module]
    steps: int
    seed: int


def _mlp(shape: tuple[int, ...]) -> nn.Module:
    dim = math.prod(shape)
    return MLP(dim, width=128, depth=3) if dim <= 8 else MLP(dim)


_ARRAYS = _Setup(_mlp, 6000, 50_000, 256, (SOLVER_STEPS, SOLVER_STEPS), (4000, 50))
_IMAGES = _Setup(lambda shape: UNet(shape[0]), 6000, 30_000, 32, (10, 4), (200, 20))


def rectify(
    data: str,
    out: Path,
    *,
    rounds: int = 1,
    steps: int | None = None,
    pairs: int | None = None,
    size: int | None = None,
    seed: int = 0,
) -> None:
    """Train for `steps`, reflow for 2/3 as many in each round, and distil for 1/3 as many.

    The networks, a table and pictures go to `out`. Repeating the call resumes.
    """
    is_images = data not in BUILT_IN and Path(data).is_dir()
    setup = _IMAGES if is_images else _ARRAYS
    rounds, seed = whole_number("rounds", rounds, 0, MAX_ROUNDS), whole_number("seed", seed, 0)
    steps = whole_number("steps", setup.steps if steps is None else steps, 1, MAX_STEPS)
    pairs = whole_number("pairs", setup.pairs if pairs is None else pairs, 1, MAX_PAIRS)
    if size is not None and not is_images:
        raise ValueError("--size is for a folder of images; leave it out")
    import_module("matplotlib")  # if it is missing, say so before the work
    raw = read_images(Path(data), size, skip=out) if is_images else read_samples(data)
    units = Units.of_pixels(raw.shape[1:]) if is_images else Units.of(raw)
    if not is_rectified(out):
        if not is_images:
            units.check_resolved(raw, data)
        PairMaker(lambda x, t: x, pairs=pairs, shape=raw.shape[1:]).check_room(out)
    samples = torch.from_numpy(units.standardise(raw))
    frame = {"center": torch.from_numpy(units.center), "scale": torch.from_numpy(units.scale)}
    settings = {"rounds": rounds, "steps": steps, "pairs": pairs, "seed": seed}
    with claimed(out, "rectify", Identity(settings | {"data": digest([frame, {"x": samples}])})):
        processes().print(f"{len(samples):,} samples of the shape {tuple(samples.shape[1:])}")
        if processes().is_main:
            storage.save_tensors(out / _UNITS, "units", frame, is_images=is_images)
        _run_stages(samples, units, out, replace(setup, steps=steps, pairs=pairs), rounds, seed)


def _run_stages(
    samples: Tensor, units: Units, out: Path, setup: _Setup, rounds: int, seed: int
) -> None:
    shape = tuple(samples.shape[1:])
    with seeded(derive(seed, "weights")):
        net = setup.build(shape)
    lessons = [
        _Lesson(_flow_name(number), reflow, math.ceil(setup.steps * 2 / 3), seed + number)
        for number in range(1, rounds + 1)
    ]
    lessons.append(_Lesson(_STUDENT, distill, math.ceil(setup.steps / 3), seed))
    solver_steps = [setup.solver_steps[0], *[setup.solver_steps[1]] * rounds]
    if not models.is_finished(out / _STUDENT):
        steps = setup.steps + sum(lesson.steps for lesson in lessons)
        batch = samples[torch.arange(setup.batch_size) % len(samples)]
        seconds = estimate_seconds(net, batch, steps, setup.pairs * sum(solver_steps))
        processes().print(describe_cost(seconds, steps, 2 * setup.pairs * samples[0].nbytes))

    report, first = Report(samples, units, out, *setup.measured), _flow_name(0)
    shared: dict[str, Any] = {"batch_size": setup.batch_size}
    train(net, samples, check_scale=False, steps=setup.steps, seed=seed, out=out / first, **shared)
    report.add(first, net)
    shared |= {"shape": shape, "pairs": setup.pairs}
    for lesson, calls in zip(lessons, solver_steps, strict=True):
        folder = out / lesson.name
        net = lesson.teach(
            net, steps=lesson.steps, solver_steps=calls, seed=lesson.seed, out=folder, **shared
        )
        if processes().is_main and (folder / "round-1").exists():
            shutil.rmtree(folder / "round-1")  # the pairs
        report.add(lesson.name, net)


def _flow_name(rounds: int) -> str:
    return f"reflow-{rounds}" if rounds else "trained"


def is_rectified(folder: Path) -> bool:
    """Whether `rectify` or one of its stages has worked in this folder, to the end or not."""
    return (folder / SETTINGS).is_file() and not (folder / "model_index.json").exists()


def sample_rectified(folder: Path, count: int, *, steps: int | None, seed: int) -> np.ndarray:
    """Samples in the data's units: from the student, or for several steps from the last flow."""
    steps = whole_number("steps", 1 if steps is None else steps)
    if not (folder / _UNITS).is_file():
        raise ValueError(
            f"{folder} does not hold the data's units; name the folder that rectify was given "
            "with -o, or read a single network in Python with flowsolve_torch.load"
        )
    rounds = read_settings(folder, "rectify")["rounds"]
    frame, facts = storage.load_tensors(folder / _UNITS, "units")
    units = Units(frame["center"].numpy(), frame["scale"].numpy())
    # A value is held as noise and as a sample, and twice more in float64.
    count = whole_number(
        "count", count, 1, psutil.virtual_memory().total // 24 // units.center.size
    )
    net = models.load(folder / (_STUDENT if steps == 1 else _flow_name(rounds)))
    with seeded(derive(whole_number("seed", seed, 0), "samples")):
        noise = torch.randn(count, *units.center.shape)
    samples = units.restore(follow(net, noise, steps))
    return samples.clip(0, 255).round().astype(np.uint8) if facts.get("is_images") else samples
