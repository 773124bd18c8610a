"""Run the examples of the README and the manual, and refresh the output that they show.

A block of code that is marked `python` runs, and one marked `py` does not. The blocks of a page
share their names. A block marked `text title="Output"` that follows one shows what it prints.

A slow page starts with `QUICK = False`. The tests set that to True, and the page then takes
smaller sizes. This command runs pages at their full size, writes what they print into their output
blocks, and copies the figures that they save to docs/figures:

    python -m tests.support.manual docs/tutorials/training.md
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
FULL_SIZE = "QUICK = False"
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r'(?:\n```text title="Output"\n(?P<shown>.*?)^```\n)?',
    re.DOTALL | re.MULTILINE,
)
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")


def run_examples(text, name):
    """Run a page's examples in order. Yield each one's match, and what it printed."""
    torch.manual_seed(0)
    namespace = {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, example.start("code"))  # for tracebacks
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(blank_lines + example["code"], name, "exec"), namespace)
        yield example, printed.getvalue()


def words_of(output):
    """Return the text between an output's numbers, without white space."""
    return ["".join(part.split()) for part in NUMBER.split(output)[::2]]


def outputs_agree(shown, printed):
    """Return whether two outputs are the same, apart from white space and rounding."""
    if words_of(shown) != words_of(printed):
        return False
    pairs = zip(NUMBER.findall(shown), NUMBER.findall(printed), strict=True)
    return all(_numbers_agree(*pair) for pair in pairs)


def _numbers_agree(shown, printed):
    """Whole numbers must be equal. Another machine may round any other's last digit differently."""
    difference = abs(Decimal(shown) - Decimal(printed))
    last_digit = Decimal(1).scaleb(Decimal(shown).as_tuple().exponent)
    return difference == 0 or (last_digit < 1 and difference <= last_digit)


def refresh(page):
    """Run a page at its full size, and store its outputs and its figures."""
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(run_examples(text, str(page)))
        for figure in Path(folder).glob("*.png"):
            if f"figures/{figure.name}" in text:
                shutil.copy(figure, ROOT / "docs" / "figures")

    for example, printed in reversed(results):  # so that the earlier positions stay valid
        if example["shown"] is not None:
            start, end = example.span("shown")
            text = text[:start] + printed + text[end:]
    page.write_text(text)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        refresh(Path(argument).resolve())
