"""The command `flowsolve calibrate`, which fits a solver to a model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from flowsolve import calibrate
from flowsolve.checks import whole_number
from flowsolve.cli.models import MODEL_HELP, add_model_options, load_model
from flowsolve.cli.options import add_integer, add_overwrite
from flowsolve.files import check_writable

_MIN_SAMPLES = 4  # a quarter of the samples test the fit


def add_options(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="the file to write (default: profile.json, or plan.json with --calls)",
    )
    parser.add_argument(
        "--calls",
        "--steps",
        type=int,
        metavar="N",
        help="fit a plan for this many model calls (NFE), in place of a profile for any number",
    )
    add_integer(parser, "--samples", "how many to run, of which a quarter test the fit", default=16)
    add_integer(parser, "--max-cost", "the most single-sample model calls to spend")
    parser.add_argument(
        "--resume", type=Path, metavar="DIR", help="keep finished runs here, for another attempt"
    )
    add_integer(parser, "--history", "the most past outputs that a step reads", default=8)
    add_integer(
        parser, "--batch-size", "the most samples in one model call (default: by their size)"
    )
    add_overwrite(parser)
    add_model_options(parser)


def run(arguments: Namespace) -> None:
    """Fit a solver to a model, for sample --plan."""
    calls: int | None = arguments.calls
    out = arguments.out or Path("profile.json" if calls is None else "plan.json")
    check_writable(out, overwrite=arguments.overwrite)
    ode, noise = load_model(arguments, whole_number("--samples", arguments.samples, _MIN_SAMPLES))

    fitted = calibrate(
        ode,
        noise,
        calls,
        batch_size=arguments.batch_size,
        history=arguments.history,
        max_cost=arguments.max_cost,
        resume=arguments.resume,
    )
    fitted.save(out, overwrite=arguments.overwrite)
    print(f"{fitted.report}\nwrote {out}")
