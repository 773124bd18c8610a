"""`flowsolve sample`."""

import io
import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host
from flowsolve.calibration.profile import fitted_from_dict
from flowsolve.checks import one_of, whole_number
from flowsolve.cli.models import MODEL_OPTIONS, from_torch_package, load_model, refuse
from flowsolve.cli.progress import progress_bar
from flowsolve.equations.base import ODE
from flowsolve.files import check_writable, write_atomically
from flowsolve.plans import plan_format
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.solving import solve

STEPS, SAMPLES, RECTIFIED_SAMPLES = 10, 16, 2000


def sample(arguments: Namespace) -> None:
    """Draw samples from a model."""
    out, folder = arguments.out, Path(arguments.model)
    one_of("output format", out.suffix.lower(), (".png", ".npy"))
    check_writable(out, overwrite=arguments.overwrite)
    is_rectified = folder.is_dir() and from_torch_package("training.rectify:is_rectified")(folder)
    content, summary = (_from_rectified if is_rectified else _from_model)(arguments)
    write_atomically(out, content, overwrite=arguments.overwrite)
    print(f"wrote {summary} to {out}")


def _from_rectified(arguments: Namespace) -> tuple[bytes, str]:
    """The file's content, and what it holds in words."""
    refuse(arguments, ("solver", "grid", "plan", *MODEL_OPTIONS), "rectify's folder decides it")
    samples = from_torch_package("training.rectify:sample_rectified")(
        Path(arguments.model),
        _count(arguments, RECTIFIED_SAMPLES),
        steps=arguments.steps,
        seed=arguments.seed,
    )
    return _encoder(arguments, is_images=False)(samples), f"{len(samples)} samples"


def _from_model(arguments: Namespace) -> tuple[bytes, str]:
    plan = None
    if arguments.plan:
        refuse(arguments, ["solver"], "--plan is a solver already")
        plan = plan_format.load(arguments.plan, fitted_from_dict)
    ode, noise = load_model(arguments, _count(arguments, SAMPLES))
    encode = _encoder(arguments, is_images=noise.ndim == 4 and noise.shape[1] in (1, 3))
    encode(to_host(noise[:1]))  # a missing library shows now, and not after the work
    solver = choose_solver(ode, plan or arguments.solver)
    samples, calls = _solve_in_batches(ode, noise, solver, arguments)
    return encode(samples), f"{len(samples)} samples of {calls} model calls each"


def _count(arguments: Namespace, default: int) -> int:
    return default if arguments.samples is None else whole_number("--samples", arguments.samples)


def _solve_in_batches(
    ode: ODE, noise: Array, solver: Solver, arguments: Namespace
) -> tuple[Array, int]:
    """The samples, and the most calls that a batch took."""
    if solver.is_adaptive:
        refuse(arguments, ("steps", "grid"), f"{arguments.solver} chooses its own steps")
    steps = STEPS if arguments.steps is None and solver.needs_steps else arguments.steps
    size = whole_number("--batch-size", arguments.batch_size)
    batches = [noise[start : start + size] for start in range(0, len(noise), size)]
    known_steps = steps or solver.fixed_steps
    bar = progress_bar(total=known_steps and known_steps * len(batches), unit="step")
    run = partial(solve, ode, solver=solver, steps=steps, grid=arguments.grid)
    with bar, backend_for(noise[:1]).no_grad():
        solutions = [run(x, callback=lambda step: bar.update()) for x in batches]
    samples = np.concatenate([to_host(each.x) for each in solutions])
    return samples, max(each.calls for each in solutions)


def _encoder(arguments: Namespace, is_images: bool) -> Callable[[Array], bytes]:
    """From samples to the output file's content. `is_images` means channels first, in [-1, 1]."""
    if arguments.out.suffix.lower() == ".npy":
        return _npy
    if is_images:
        return _contact_sheet
    return partial(from_torch_package("training.plots:plot_samples"), title=arguments.model)


def _npy(samples: Array) -> bytes:
    np.save(file := io.BytesIO(), samples)
    return file.getvalue()


def _contact_sheet(images: Array) -> bytes:
    """A PNG of the images in a square, pixel for pixel, each in a white frame."""
    from PIL import Image

    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    cells = np.ones((math.ceil(count / columns) * columns, channels, height + 2, width + 2))
    cells[:count, :, 1:-1, 1:-1] = np.clip(images / 2 + 0.5, 0, 1)
    sheet = cells.reshape(-1, columns, *cells.shape[1:]).transpose(0, 3, 1, 4, 2)
    pixels = (255 * sheet.reshape(-1, columns * (width + 2), channels)).round().astype(np.uint8)
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), "png")
    return file.getvalue()
