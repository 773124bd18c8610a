"""`flowsolve sample`, `calibrate` and `rectify`."""

import io
from argparse import Namespace
from pathlib import Path

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host
from flowsolve.calibration import calibrating
from flowsolve.calibration.profile import fitted_from_dict
from flowsolve.checks import one_of, whole_number
from flowsolve.cli.models import from_torch_package, load_model
from flowsolve.cli.progress import progress_bar
from flowsolve.files import check_writable, write_atomically
from flowsolve.plans import plan_format
from flowsolve.plans.solver import choose_solver
from flowsolve.solving import solve


def sample(arguments: Namespace) -> None:
    """Draw samples from a model."""
    out, folder = arguments.out, Path(arguments.model)
    kind = one_of("output format", out.suffix.lower(), (".png", ".npy"))
    check_writable(out, overwrite=arguments.overwrite)
    if folder.is_dir() and from_torch_package("training.rectify:is_rectified")(folder):
        if arguments.solver or arguments.grid or arguments.plan:
            raise ValueError(
                "a folder from rectify takes --steps, but no --solver, --grid or --plan"
            )
        samples = from_torch_package("training.rectify:sample_rectified")(
            folder,
            2000 if arguments.samples is None else arguments.samples,
            steps=arguments.steps,
            seed=arguments.seed,
        )
        cost = ""
    else:
        samples, calls = _solve_in_batches(arguments)
        cost = f" of {calls} model calls each"
    if kind == ".npy":
        np.save(array := io.BytesIO(), samples)
        content = array.getvalue()
    elif cost and samples.ndim == 4 and samples.shape[1] in (1, 3):
        content = from_torch_package("pretrained:contact_sheet")(samples)
    else:
        content = from_torch_package("training.plots:plot_samples")(samples, arguments.model)
    write_atomically(out, content, overwrite=arguments.overwrite)
    print(f"wrote {len(samples)} samples{cost} to {out}")


def _solve_in_batches(arguments: Namespace) -> tuple[Array, int]:
    if arguments.plan and arguments.solver:
        raise ValueError("a plan is a solver; give --plan or --solver, not both")
    plan = plan_format.load(arguments.plan, fitted_from_dict) if arguments.plan else None
    size = whole_number("--batch-size", arguments.batch_size)
    ode, noise = load_model(arguments, 16 if arguments.samples is None else arguments.samples)
    solver, steps = choose_solver(ode, plan or arguments.solver), arguments.steps
    if steps is None and solver.needs_steps:
        steps = 10
    ends, calls = [], 0
    starts, count = range(0, len(noise), size), steps or solver.fixed_steps
    bar = progress_bar(total=count and count * len(starts), unit="step")
    with bar, backend_for(noise[:1]).no_grad():
        for start in starts:
            solution = solve(
                ode,
                noise[start : start + size],
                solver=solver,
                steps=steps,
                grid=arguments.grid,
                callback=lambda step: bar.update(),
            )
            ends.append(to_host(solution.x))
            calls = max(calls, solution.calls)
    return np.concatenate(ends), calls


def calibrate(arguments: Namespace) -> None:
    """Learn a model's profile, or with --calls a plan for that count, for sample --plan."""
    calls: int | None = arguments.calls
    out = arguments.out or Path("profile.json" if calls is None else "plan.json")
    check_writable(out, overwrite=arguments.overwrite)
    ode, noise = load_model(arguments, arguments.samples)
    options = {
        name: getattr(arguments, name) for name in ("batch_size", "history", "max_cost", "resume")
    }
    fitted = calibrating.calibrate(ode, noise, calls, **options)
    fitted.save(out, overwrite=arguments.overwrite)
    print(f"{fitted.report}\nwrote {out}")


def rectify(arguments: Namespace) -> None:
    """Train a flow on data, straighten it, and distil it to one step."""
    options = {
        name: getattr(arguments, name) for name in ("rounds", "steps", "pairs", "size", "seed")
    }
    from_torch_package("training.rectify:rectify")(arguments.data, arguments.out, **options)
