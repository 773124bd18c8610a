"""`flowsolve calibrate` and `rectify`, which are one call of the library each."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from flowsolve.calibration import calibrating
from flowsolve.checks import whole_number
from flowsolve.cli.models import from_torch_package, load_model
from flowsolve.files import check_writable


def calibrate(arguments: Namespace) -> None:
    """Fit a solver to a model, for sample --plan."""
    calls: int | None = arguments.calls
    out = arguments.out or Path("profile.json" if calls is None else "plan.json")
    check_writable(out, overwrite=arguments.overwrite)
    ode, noise = load_model(arguments, whole_number("--samples", arguments.samples, 4))
    options = _picked(arguments, "batch_size", "history", "max_cost", "resume")
    fitted = calibrating.calibrate(ode, noise, calls, **options)
    fitted.save(out, overwrite=arguments.overwrite)
    print(f"{fitted.report}\nwrote {out}")


def rectify(arguments: Namespace) -> None:
    """Train a flow on data, straighten it, and distil it to one step."""
    options = _picked(arguments, "rounds", "steps", "pairs", "size", "seed")
    from_torch_package("training.rectify:rectify")(arguments.data, arguments.out, **options)


def _picked(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}
