"""The commands' arguments and their help."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from flowsolve.cli import commands, sampling
from flowsolve.cli.comparing import compare
from flowsolve.equations.flow import PREDICTIONS
from flowsolve.equations.schedules import SCHEDULES
from flowsolve.plans.grids import GRIDS
from flowsolve.solvers import SOLVERS

_MODEL = "an unconditional diffusers model by hub name or folder, or your own as module:name"
_GRID = f"where the steps go: {', '.join(GRIDS.entries)} (default: the solver's own)"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "flowsolve",
        description="Solvers for the ODEs of flow and diffusion models.",
        epilog="Begin with `flowsolve compare`. `flowsolve COMMAND --help` lists the options.",
    )
    subparsers = parser.add_subparsers(title="commands", required=True)

    def add_command(
        run: Callable[[Namespace], None], add_options: Callable[[ArgumentParser], None]
    ) -> None:
        command = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        add_options(command)
        _number(command, "--seed", "fixes the random numbers", 0)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")

    add_command(compare, _compare_options)
    add_command(sampling.sample, _sample_options)
    add_command(commands.calibrate, _calibrate_options)
    add_command(commands.rectify, _rectify_options)
    return parser


def _compare_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", nargs="?", help=f"{_MODEL} (default: a Gaussian mixture)")
    add(
        "--calls",
        type=int,
        nargs="+",
        default=[5, 10, 20, 50],
        metavar="N",
        help="the model calls that a solver may make, a column each (default: 5 10 20 50)",
    )
    add(
        "--solvers",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(SOLVERS.entries)} (default: all that are not adaptive)",
    )
    add("--grid", metavar="NAME", help=_GRID)
    add("--plot", type=Path, metavar="FILE", help="also draw the table, as a .png, .svg or .pdf")
    _number(command, "--samples", "how many to average over", 64)
    _model_options(command)


def _sample_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=f"{_MODEL}, or a folder that rectify wrote")
    add(
        "-o",
        "--out",
        type=Path,
        default=Path("samples.png"),
        metavar="FILE",
        help="a .png, or a .npy for the raw values (default: %(default)s)",
    )
    counts = f"{sampling.SAMPLES}, or {sampling.RECTIFIED_SAMPLES} from rectify's folder"
    _number(command, "--samples", f"how many to draw (default: {counts})")
    steps = f"{sampling.STEPS}, or those of a plan or a distilled model"
    _number(command, "--steps", f"the solver's steps (default: {steps})")
    add("--solver", metavar="NAME", help=f"{', '.join(SOLVERS.entries)} (default: the first)")
    add("--grid", metavar="NAME", help=_GRID)
    add("--plan", type=Path, metavar="FILE", help="solve with a profile or plan from calibrate")
    _number(command, "--batch-size", "the most samples in one model call", 16)
    _model_options(command)


def _calibrate_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="the file to write (default: profile.json, or plan.json with --calls)",
    )
    add(
        "--calls",
        "--steps",
        type=int,
        metavar="N",
        help="fit a plan for this many model calls, in place of a profile for any number",
    )
    _number(command, "--samples", "how many to run, of which a quarter test the fit", 16)
    _number(command, "--max-cost", "the most single-sample model calls to spend")
    add("--resume", type=Path, metavar="DIR", help="keep finished runs here, for another attempt")
    _number(command, "--history", "the most past outputs that a step reads", 8)
    _number(command, "--batch-size", "the most samples in one model call (default: by their size)")
    _model_options(command)


def _rectify_options(command: ArgumentParser) -> None:
    command.add_argument(
        "data",
        metavar="DATA",
        help="a .csv or .npy with one sample a row, a folder of images, or ring, moons or spiral",
    )
    command.add_argument(
        "-o",
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the networks and pictures; an interrupted run resumes in it",
    )
    _number(command, "--rounds", "how often to reflow", 1)
    _number(
        command, "--steps", "the first flow's training steps, of which later stages take a share"
    )
    _number(command, "--pairs", "the pairs of noise and sample to make for each round")
    size = "their own if all have one size of up to 64, else 32"
    _number(command, "--size", f"the side of the squares that images become (default: {size})")


def _model_options(command: ArgumentParser) -> None:
    """Those of every command that takes a model and writes a file."""
    command.add_argument("--overwrite", action="store_true", help="replace an existing output file")
    add = command.add_argument_group("the model").add_argument
    add("--shape", type=int, nargs="+", metavar="N", help="one sample's; module:name needs it")
    add(
        "--schedule",
        metavar="NAME",
        help=f"a callable's noise schedule: {', '.join(SCHEDULES.entries)} (default: rf)",
    )
    add(
        "--prediction",
        choices=PREDICTIONS,
        metavar="NAME",
        help=f"what a callable returns: {', '.join(PREDICTIONS)} (default: velocity)",
    )
    add(
        "--shift",
        type=float,
        metavar="S",
        help="the data's scale, as SD3's shift, which guides the default solver (default: the "
        "model's own, or a guess from the shape)",
    )
    add("--torch", action="store_true", help="give a callable tensors, not NumPy arrays")


def _number(command: ArgumentParser, name: str, meaning: str, default: int | None = None) -> None:
    meaning += "" if default is None else f" (default: {default})"
    command.add_argument(name, type=int, default=default, metavar="N", help=meaning)
