"""The `flowsolve` command: its arguments. The commands are thin over the library."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from flowsolve.cli import commands
from flowsolve.cli.comparing import compare
from flowsolve.equations.flow import PREDICTIONS
from flowsolve.results import SolveError

_CALLABLE = "module:callable"
_PRETRAINED = "an unconditional diffusers model, by hub name or folder"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, TypeError, OSError, ImportError, FloatingPointError, SolveError) as error:
        if arguments.traceback:
            raise
        print(f"flowsolve: error: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flowsolve", description="Solvers for flow and diffusion ODEs."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None]) -> Callable[..., object]:
        sub = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        sub.add_argument("--seed", type=int, default=0)
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub.add_argument

    def model_options(add: Callable[..., object], samples: int | None) -> None:
        add("--samples", type=int, default=samples, help=f"({samples or '16; 2000 from rectify'})")
        add("--shape", type=int, nargs="+", help=f"of one sample, for a {_CALLABLE}")
        add("--schedule", help="of a callable that is not a FlowODE (rf)")
        add("--prediction", choices=PREDICTIONS, help="what that callable predicts (velocity)")
        add("--torch", action="store_true", help="give the callable tensors, not NumPy arrays")
        add("--overwrite", action="store_true", help="replace the output file if it exists")

    add = command(compare)
    add("model", nargs="?", help=f"a {_CALLABLE} or {_PRETRAINED}; by default a Gaussian mixture")
    add("--calls", type=int, nargs="+", default=[5, 10, 20, 50])
    add("--solvers", nargs="+", help="by default every registered fixed-grid solver")
    add("--grid", help="by default each solver's own")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf")
    model_options(add, samples=64)

    add = command(commands.sample)
    add("model", help=f"{_PRETRAINED}, a {_CALLABLE}, or a folder written by rectify")
    add("-o", "--out", type=Path, default=Path("samples.png"), help="a .png or .npy (%(default)s)")
    add("--steps", type=int, help="10, or those of the plan or the distilled model")
    add("--solver")
    add("--grid")
    add("--plan", type=Path, help="a profile or a plan written by calibrate")
    add("--batch-size", type=int, default=16)
    model_options(add, samples=None)

    add = command(commands.calibrate)
    add("model", help=f"{_PRETRAINED}, or a {_CALLABLE}")
    add("-o", "--out", type=Path, help="(profile.json, or plan.json with --calls)")
    add("--calls", "--steps", type=int, help="refine a plan for this count alone")
    add("--max-cost", type=int, help="the most single-sample calls to spend")
    add("--resume", type=Path, metavar="DIR", help="keeps finished runs, for another attempt")
    add("--history", type=int, default=8, help="the most past outputs held (%(default)s)")
    add("--batch-size", type=int)
    model_options(add, samples=16)

    add = command(commands.rectify)
    add(
        "data",
        help="a .csv or .npy with one sample a row, a folder of images, or ring, moons or spiral",
    )
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="an interrupted run resumes")
    add("--rounds", type=int, default=1, help="of reflow (%(default)s)")
    add("--steps", type=int, help="of training the first flow")
    add("--pairs", type=int, help="made for each round")
    add(
        "--size",
        type=int,
        help="the side of the squares that images become (their own up to 64, else 32)",
    )
    return parser
