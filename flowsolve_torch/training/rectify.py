"""The whole pipeline from samples to a one-step sampler, as the command line runs it."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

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
from flowsolve_torch.training.pairs import MAX_PAIRS, SOLVER_STEPS, PairMaker, make_pairs
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.recipe import MAX_STEPS
from flowsolve_torch.training.reports import Report, describe_cost, estimate_seconds, follow
from flowsolve_torch.training.runs import Identity, claimed, read_settings
from flowsolve_torch.training.stages import MAX_ROUNDS, distill, reflow, train
from flowsolve_torch.training.storage import SETTINGS
from flowsolve_torch.unet import UNet

_UNITS, _STUDENT = "units.safetensors", "distilled"


@dataclass(frozen=True)
class _Setup:
    """What suits a kind of data."""

    build: Callable[[tuple[int, ...]], nn.Module]
    """The network for a sample's shape."""
    steps: int = 6000
    shares: tuple[float, float] = (2 / 3, 1 / 3)
    """The steps of a reflow and of distillation, over those of the first flow."""
    batch_size: int = 256
    pairs: int = 100_000
    solver_steps: int = SOLVER_STEPS
    reuses_pairs: bool = True
    """Whether the student learns the last reflow's pairs, and so not that reflow's errors."""
    measured: tuple[int, int] = (4000, 50)
    """The samples and steps behind the table."""


def _mlp(shape: tuple[int, ...], small: tuple[int, int] = (64, 8)) -> nn.Module:
    """Few dimensions need little width, but depth to part clusters sharply."""
    dim = math.prod(shape)
    return MLP(dim, *small) if dim <= 8 else MLP(dim)


_ARRAYS = _Setup(_mlp)
_IMAGES = _Setup(
    lambda shape: UNet(shape[0]),
    shares=(1 / 2, 10),
    batch_size=32,
    pairs=160_000,
    solver_steps=14,
    measured=(200, 20),
)
_VERSION_1 = _Setup(partial(_mlp, small=(128, 3)), pairs=50_000, reuses_pairs=False)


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
    """Train for `steps`, reflow for `rounds`, and distil.

    The networks, a table and pictures go to `out`. Repeating the call resumes.
    """
    is_images = data not in BUILT_IN and Path(data).is_dir()
    setup = _IMAGES if is_images else _ARRAYS
    if is_rectified(out) and read_settings(out, "rectify")["version"] == 1:
        setup = _VERSION_1  # so that its checkpoints and pairs still serve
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
    reflow_steps, distill_steps = (math.ceil(setup.steps * share) for share in setup.shares)
    if not models.is_finished(out / _STUDENT):
        steps = setup.steps + rounds * reflow_steps + distill_steps
        batch = samples[torch.arange(setup.batch_size) % len(samples)]
        calls = max(1, rounds) * setup.pairs * setup.solver_steps
        seconds = estimate_seconds(net, batch, steps, calls)
        processes().print(describe_cost(seconds, steps, 2 * setup.pairs * samples[0].nbytes))

    report, first = Report(samples, units, out, *setup.measured), _flow_name(0)
    sizes: dict[str, Any] = {"steps": setup.steps, "batch_size": setup.batch_size}
    train(net, samples, check_scale=False, seed=seed, out=out / first, **sizes)
    report.add(first, net)
    flows = [net]

    def teach(
        stage: Callable[..., nn.Module], name: str, steps: int, own_seed: int, of: int
    ) -> None:
        """Add a student of the last flow, which learns the pairs of flow number `of`."""
        request: dict[str, Any] = {"shape": shape, "pairs": setup.pairs}
        request["solver_steps"] = setup.solver_steps
        if models.is_finished(out / name):
            flows.append(models.load(out / name))
        else:
            if setup.reuses_pairs:
                stored = out / f"pairs-{of}"
                request = {"pairs": make_pairs(flows[of], seed=seed + of, out=stored, **request)}
            options = sizes | request | {"steps": steps, "seed": own_seed}
            flows.append(stage(flows[-1], out=out / name, **options))
        report.add(name, flows[-1])

    for number in range(1, rounds + 1):
        teach(reflow, _flow_name(number), reflow_steps, seed + number, of=number - 1)
        if number < rounds:
            _remove(out / f"pairs-{number - 1}")
        _remove(out / _flow_name(number) / "round-1")
    teach(distill, _STUDENT, distill_steps, seed, of=(last := max(0, rounds - 1)))
    _remove(out / f"pairs-{last}", out / _STUDENT / "round-1")


def _remove(*pairs: Path) -> None:
    for folder in pairs:
        if processes().is_main and folder.exists():
            shutil.rmtree(folder)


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
