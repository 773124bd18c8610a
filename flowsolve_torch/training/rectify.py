"""The pipeline behind `flowsolve rectify`: train a flow, reflow it, and distil it to one step."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from flowsolve.checks import whole_number
from flowsolve_torch.models.mlp import MLP
from flowsolve_torch.models.unet import UNet
from flowsolve_torch.training.checkpoints import (
    SETTINGS,
    digest,
    is_finished,
    load,
    load_tensors,
    save_tensors,
)
from flowsolve_torch.training.config import MAX_STEPS, TrainOptions
from flowsolve_torch.training.datasets import (
    BUILT_IN,
    Units,
    check_outliers,
    is_table,
    read_samples,
)
from flowsolve_torch.training.distill import distill
from flowsolve_torch.training.fingerprints import Fingerprint
from flowsolve_torch.training.images import ImageFormat, read_images
from flowsolve_torch.training.pairs import MAX_PAIRS, SOLVER_STEPS, PairMaker, make_pairs
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive_seed, seeded
from flowsolve_torch.training.reflow import MAX_ROUNDS, reflow
from flowsolve_torch.training.reports import Report, describe_cost, estimate_seconds, generate
from flowsolve_torch.training.resume import claim_folder, is_run_of_0_2, read_settings
from flowsolve_torch.training.tables import TableFormat
from flowsolve_torch.training.train import train

_UNITS_FILE = "units.safetensors"
_STUDENT = "distilled"
_UNREFINED = "regressed"  # the student before it meets the critic
_MAX_SMALL_DIM = 8
_BYTES_PER_SAMPLED_VALUE = 24  # the noise and the sample in float32, and two copies in float64


@dataclass(frozen=True)
class _Config:
    """The network and the sizes of a run.

    Attributes:
        build_network: Returns a new network for the shape of one sample.
        rounds: The number of reflows.
        seed: The seed from which each stage's own is derived.
        steps: The training steps of the first flow.
        reflow_ratio: The steps of each reflow, as a multiple of `steps`.
        distill_ratio: The steps of distillation, as a multiple of `steps`.
        refine_ratio: The steps with a critic after that, as a multiple of `steps`. It may be 0.
        batch_size: The batch size of all stages.
        pairs: The number of pairs that a teacher makes.
        solver_steps: The solver steps for each pair.
        reuses_pairs: Whether the student trains on the same pairs as the last reflow. It then
            does not learn that reflow's errors.
        clip: The range of the data, if it has one.
        optimizer: That of all stages, or None for their default.
        times: How the first flow draws t, or None for its default.
        report_samples: The number of samples behind the table and the plots.
        report_steps: Their solver steps.
    """

    build_network: Callable[[tuple[int, ...]], nn.Module]
    rounds: int = 1
    seed: int = 0
    steps: int = 6000
    reflow_ratio: float = 2 / 3
    distill_ratio: float = 1 / 3
    refine_ratio: float = 0
    batch_size: int = 256
    pairs: int = 100_000
    solver_steps: int = SOLVER_STEPS
    reuses_pairs: bool = True
    clip: tuple[float, float] | None = None
    optimizer: str | None = None
    times: str | None = None
    report_samples: int = 4000
    report_steps: int = 50

    @property
    def reflow_steps(self) -> int:
        return math.ceil(self.steps * self.reflow_ratio)

    @property
    def distill_steps(self) -> int:
        return math.ceil(self.steps * self.distill_ratio)

    @property
    def refine_steps(self) -> int:
        return math.ceil(self.steps * self.refine_ratio)


def _build_mlp(shape: tuple[int, ...], small_width: int, small_depth: int) -> nn.Module:
    """Return the default MLP, or one of the given size for samples of few dimensions."""
    dim = math.prod(shape)
    if dim <= _MAX_SMALL_DIM:
        return MLP(dim, width=small_width, depth=small_depth)
    return MLP(dim)


def _build_unet(shape: tuple[int, ...]) -> nn.Module:
    """Return the default UNet, or for grey images a narrower one, which takes half the time."""
    channels = shape[0]
    return UNet(channels, width=16) if channels == 1 else UNet(channels)


# Few dimensions need little width, but depth to separate clusters sharply.
_ARRAYS = _Config(partial(_build_mlp, small_width=64, small_depth=8))
_IMAGES = _Config(
    _build_unet,
    steps=8000,
    reflow_ratio=1 / 8,
    distill_ratio=1,
    refine_ratio=1 / 2,
    batch_size=64,
    pairs=80_000,
    solver_steps=16,
    clip=(-1, 1),
    report_samples=200,
    report_steps=20,
)

# A folder of an earlier version is finished as it was begun, so that its checkpoints and pairs fit.
_ARRAYS_0_2 = _Config(
    partial(_build_mlp, small_width=64, small_depth=8), optimizer="adamw", times="uniform"
)
_IMAGES_0_2 = replace(
    _ARRAYS_0_2,
    build_network=lambda shape: UNet(channels=shape[0]),
    reflow_ratio=1 / 2,
    distill_ratio=10,
    batch_size=32,
    pairs=160_000,
    solver_steps=14,
    report_samples=200,
    report_steps=20,
)
_VERSION_1 = replace(
    _ARRAYS_0_2,
    build_network=partial(_build_mlp, small_width=128, small_depth=3),
    pairs=50_000,
    reuses_pairs=False,
)


def rectify(
    data: str,
    out: Path,
    *,
    rounds: int = 1,
    steps: int | None = None,
    pairs: int | None = None,
    seed: int = 0,
    table_format: TableFormat | None = None,
    image_format: ImageFormat | None = None,
) -> None:
    """Train a flow on the data, reflow it, and distil it to one step.

    Args:
        data: The name of a table, a .npy file, a folder of images or a built-in set.
        out: The folder for the networks, a table and plots. Repeating the call resumes in it.
        rounds: The number of reflows.
        steps: The training steps of the first flow. Those of the later stages are proportional.
        pairs: The number of pairs to make for each round.
        seed: Fixes all random numbers.
        table_format: How a table is written.
        image_format: How to read a folder of images.
    """
    is_images = data not in BUILT_IN and Path(data).is_dir()
    is_resuming = is_rectified(out)
    config = _default_config(out, is_images)
    config = replace(
        config,
        rounds=whole_number("rounds", rounds, 0, MAX_ROUNDS),
        seed=whole_number("seed", seed, 0),
        steps=whole_number("steps", config.steps if steps is None else steps, 1, MAX_STEPS),
        pairs=whole_number("pairs", config.pairs if pairs is None else pairs, 1, MAX_PAIRS),
    )
    import_module("matplotlib")  # if it is missing, say so before the work

    if table_format not in (None, TableFormat()) and not is_table(data):
        raise ValueError(
            "--separator, --decimal, --thousands, --header and --skip-rows are for a table; leave "
            "them out"
        )
    if image_format not in (None, ImageFormat()) and not is_images:
        raise ValueError(
            "--size, --bit-depth, --background and --pages are for a folder of images; leave them "
            "out"
        )

    if is_images:
        raw = read_images(Path(data), image_format)
        units = Units.of_pixels(raw.shape[1:])
    else:
        raw = read_samples(data, table_format)
        units = Units.of(raw)
        if not is_resuming:
            check_outliers(raw, units, data)
    if not is_resuming:
        PairMaker(lambda x, t: x, pairs=config.pairs, shape=raw.shape[1:]).check_room(out)

    samples = torch.from_numpy(units.standardise(raw))
    unit_tensors = {
        "center": torch.from_numpy(units.center),
        "scale": torch.from_numpy(units.scale),
    }
    settings = {
        "rounds": config.rounds,
        "steps": config.steps,
        "pairs": config.pairs,
        "seed": config.seed,
        "data": digest([unit_tensors, {"x": samples}]),
    }
    with claim_folder(out, "rectify", Fingerprint(settings)):
        processes().print(f"{len(samples):,} samples of the shape {tuple(samples.shape[1:])}")
        if processes().is_main:
            save_tensors(out / _UNITS_FILE, "units", unit_tensors, is_images=is_images)
        _run_stages(samples, units, out, config)


def _default_config(out: Path, is_images: bool) -> _Config:
    """Return the config for new runs, or that of the version which began the run in `out`."""
    if not (is_rectified(out) and is_run_of_0_2(out)):
        return _IMAGES if is_images else _ARRAYS
    if read_settings(out, "rectify")["version"] == 1:
        return _VERSION_1
    return _IMAGES_0_2 if is_images else _ARRAYS_0_2


def _run_stages(samples: Tensor, units: Units, out: Path, config: _Config) -> None:
    """Run or resume each stage in its own folder, and remove pairs once no stage needs them."""
    shape = tuple(samples.shape[1:])
    with seeded(derive_seed(config.seed, "weights")):
        net = config.build_network(shape).to(processes().device)
    if not is_finished(out / _STUDENT):
        _announce_cost(net, samples, config)
    report = Report(samples, units, out, config.report_samples, config.report_steps)

    options = TrainOptions(
        batch_size=config.batch_size, optimizer=config.optimizer, seed=config.seed
    )
    if config.times:
        options["times"] = config.times
    train(net, samples, steps=config.steps, check_scale=False, out=out / _flow_name(0), **options)
    report.add(_flow_name(0), net)
    flows = [net]  # flows[k] is the flow after k reflows

    def teach(
        stage: Callable[..., nn.Module],
        start: nn.Module,
        name: str,
        *,
        steps: int,
        seed: int,
        teacher: int,
    ) -> nn.Module:
        """Return a copy of `start`, trained on the pairs of `flows[teacher]`."""
        if is_finished(out / name):
            return load(out / name).to(processes().device)

        run = partial(
            stage,
            steps=steps,
            batch_size=config.batch_size,
            optimizer=config.optimizer,
            seed=seed,
            out=out / name,
        )
        if not config.reuses_pairs:
            return run(start, shape=shape, pairs=config.pairs, solver_steps=config.solver_steps)
        pairs = make_pairs(
            flows[teacher],
            shape=shape,
            pairs=config.pairs,
            solver_steps=config.solver_steps,
            seed=config.seed + teacher,
            out=out / f"pairs-{teacher}",
        )
        return run(start, pairs=pairs)

    for number in range(1, config.rounds + 1):
        name = _flow_name(number)
        seed = config.seed + number
        flows.append(
            teach(reflow, flows[-1], name, steps=config.reflow_steps, seed=seed, teacher=number - 1)
        )
        report.add(name, flows[-1])
        if number < config.rounds:
            _remove_pairs(out / f"pairs-{number - 1}")
        _remove_pairs(out / name / "round-1")

    last_teacher = max(0, config.rounds - 1)
    name = _UNREFINED if config.refine_steps else _STUDENT
    regress = partial(distill, clip=config.clip)
    student = teach(
        regress, flows[-1], name, steps=config.distill_steps, seed=config.seed, teacher=last_teacher
    )
    report.add(name, student)

    if config.refine_steps:
        refine = partial(regress, real=samples)
        seed = config.seed + 1
        student = teach(
            refine, student, _STUDENT, steps=config.refine_steps, seed=seed, teacher=last_teacher
        )
        report.add(_STUDENT, student)
    _remove_pairs(out / f"pairs-{last_teacher}")
    _remove_pairs(out / _STUDENT / "round-1")


def _announce_cost(net: nn.Module, samples: Tensor, config: _Config) -> None:
    """Print the time and the disk space that the whole run will take."""
    steps = config.steps + config.rounds * config.reflow_steps + config.distill_steps
    steps += config.refine_steps
    calls = max(1, config.rounds) * config.pairs * config.solver_steps
    batch = samples[torch.arange(config.batch_size) % len(samples)]
    seconds = estimate_seconds(net, batch, steps, calls)

    pair_bytes = 2 * config.pairs * samples[0].nbytes
    processes().print(describe_cost(seconds, steps, pair_bytes))


def _remove_pairs(folder: Path) -> None:
    if processes().is_main and folder.exists():
        shutil.rmtree(folder)


def _flow_name(reflows: int) -> str:
    """Return the name of the folder that holds the flow after this many reflows."""
    return f"reflow-{reflows}" if reflows else "trained"


def is_rectified(folder: Path) -> bool:
    """Return whether `rectify` or one of its stages has worked in this folder, even in part."""
    is_diffusers_pipeline = (folder / "model_index.json").exists()
    return (folder / SETTINGS).is_file() and not is_diffusers_pipeline


def sample_rectified(folder: Path, count: int, *, steps: int | None, seed: int) -> np.ndarray:
    """Return samples in the data's units, from the networks that `rectify` left in a folder.

    One step, which is the default, uses the distilled student. More steps use the last flow.
    """
    steps = whole_number("steps", 1 if steps is None else steps)
    seed = whole_number("seed", seed, 0)
    if not (folder / _UNITS_FILE).is_file():
        raise ValueError(
            f"{folder} does not hold the data's units; name the folder that rectify was given "
            "with -o, or read a single network in Python with flowsolve_torch.load"
        )

    rounds = read_settings(folder, "rectify")["rounds"]
    tensors, header = load_tensors(folder / _UNITS_FILE, "units")
    units = Units(center=tensors["center"].numpy(), scale=tensors["scale"].numpy())
    max_count = psutil.virtual_memory().total // _BYTES_PER_SAMPLED_VALUE // units.center.size
    count = whole_number("count", count, 1, max_count)
    net = load(folder / (_STUDENT if steps == 1 else _flow_name(rounds))).to(processes().device)

    with seeded(derive_seed(seed, "samples")):
        noise = torch.randn(count, *units.center.shape)
    samples = units.restore(generate(net, noise, steps))
    if header.get("is_images"):
        return samples.clip(0, 255).round().astype(np.uint8)
    return samples
