"""The command `flowsolve rectify`, which takes a data set to a one-step sampler."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from pkgutil import resolve_name

from flowsolve.cli.options import add_integer


def add_options(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "data",
        metavar="DATA",
        help="a .csv or .npy with one sample a row, a folder of images, or ring, moons or spiral",
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the networks and plots; an interrupted run resumes in it",
    )
    add_integer(parser, "--rounds", "how often to reflow", default=1)
    add_integer(parser, "--steps", "the first flow's training steps; later stages scale with them")
    add_integer(parser, "--pairs", "the pairs of noise and sample to make for each round")
    _add_table_options(parser)
    _add_image_options(parser)


def _add_table_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a table")
    group.add_argument(
        "--separator",
        metavar="CHAR",
        help="the character between cells, or tab or space (default: a comma in a .csv, or a "
        "semicolon with --decimal ,; tab in a .tsv; space in a .txt)",
    )
    group.add_argument("--decimal", metavar="CHAR", help="the decimal mark, . or , (default: .)")
    group.add_argument(
        "--thousands", metavar="CHAR", help="the character that groups digits (default: none)"
    )
    group.add_argument(
        "--header",
        choices=("yes", "no"),
        help="whether the first row holds names (default: yes if it holds text and no number)",
    )
    group.add_argument(
        "--skip-rows", type=int, default=0, metavar="N", help="the lines of titles above the table"
    )


def _add_image_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a folder of images")
    group.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="the side of the squares that images become (default: their own if all have one "
        "size of up to 64, else 32)",
    )
    group.add_argument(
        "--bit-depth",
        type=int,
        metavar="N",
        help="the bits that the values in 16-bit files use, such as 12 (default: 16)",
    )
    group.add_argument(
        "--background",
        metavar="COLOUR",
        help="what to put behind transparent pixels, such as black or #808080 (default: white)",
    )
    group.add_argument(
        "--pages", choices=("all", "first"), help="what to use of a TIFF stack or an animation"
    )


def run(arguments: Namespace) -> None:
    """Train a flow on data, straighten it, and distil it to one step."""
    table_format = resolve_name("flowsolve_torch.training.tables:TableFormat")(
        separator=arguments.separator,
        decimal=arguments.decimal,
        thousands=arguments.thousands,
        header=None if arguments.header is None else arguments.header == "yes",
        skip_rows=arguments.skip_rows,
    )
    image_format = resolve_name("flowsolve_torch.training.images:ImageFormat")(
        size=arguments.size,
        bit_depth=arguments.bit_depth,
        background=arguments.background,
        pages=arguments.pages,
    )

    rectify = resolve_name("flowsolve_torch.training.rectify:rectify")
    rectify(
        arguments.data,
        arguments.out,
        rounds=arguments.rounds,
        steps=arguments.steps,
        pairs=arguments.pairs,
        seed=arguments.seed,
        table_format=table_format,
        image_format=image_format,
    )
