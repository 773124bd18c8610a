"""The errors of one solver on one problem at doubling step counts, and the order they show."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

_MIN_USABLE_RUNS = 3  # they give two slopes, and so show whether the slope has settled
_MAX_PLAUSIBLE_ORDER = 16  # a steeper slope is a method becoming stable, not its order


@dataclass(frozen=True)
class OrderReport:
    """The result of `observed_order` or `assert_order`. It prints as a table.

    Attributes:
        solver: The solver's name.
        problem: The problem's name.
        steps: The step count of each run. Each is twice the one before.
        errors: The RMS error of each run's final state. It is infinite where the solve blew up.
        floor: Errors up to this size are round-off.

    Example:
        >>> from flowsolve.testing import OrderReport
        >>> print(OrderReport("heun", "a problem", (4, 8, 16), (0.16, 0.04, 0.01), floor=1e-12))
        heun on a problem
         steps      error   slope
             4   1.60e-01
             8   4.00e-02    2.00
            16   1.00e-02    2.00
        observed order 2.00
    """

    solver: str
    problem: str
    steps: tuple[int, ...]
    errors: tuple[float, ...]
    floor: float

    @property
    def exact(self) -> bool:
        """Whether every error is round-off, so that the solver is exact on this problem."""
        return max(self.errors) <= self.floor

    @property
    def conclusive(self) -> bool:
        """Whether enough runs lie between instability and round-off to show an order."""
        usable_errors = [error for error in self.errors if error > self.floor]
        is_leaving_instability = self.slope > _MAX_PLAUSIBLE_ORDER
        return len(usable_errors) >= _MIN_USABLE_RUNS and not is_leaving_instability

    @property
    def slopes(self) -> tuple[float, ...]:
        """The order between each run and the next: log2(the run's error / the next one's)."""
        return tuple(_slope(coarse, fine) for coarse, fine in pairwise(self.errors))

    @property
    def slope(self) -> float:
        """The observed order: the last slope that round-off has not flattened, or inf if exact."""
        return math.inf if self.exact else self._trusted_slopes[-1]

    @property
    def drift(self) -> float:
        """How much the last doubling changed the slope, or NaN if there is only one slope."""
        slopes = self._trusted_slopes
        return slopes[-1] - slopes[-2] if len(slopes) > 1 else math.nan

    @property
    def _trusted_slopes(self) -> tuple[float, ...]:
        """The slopes, without the last if round-off may have flattened it."""
        slopes = self.slopes
        if self.errors[-1] > self.floor or len(slopes) < 2:
            return slopes

        # Round-off can only flatten a slope, so one that rose still counts.
        has_risen = slopes[-2] < slopes[-1] < math.inf
        return slopes if has_risen else slopes[:-1]

    def plot(self, ax: Any = None) -> Any:
        """Draw the errors against the step counts, on logarithmic axes.

        Args:
            ax: The matplotlib axes to draw on. By default new ones are made.

        Returns:
            The axes.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plots need matplotlib: pip install matplotlib") from error
            _, ax = pyplot.subplots(layout="constrained")

        # matplotlib hides a label that starts with an underscore, and reads $...$ as maths.
        label = f"{self.solver}: {self._summary()}".lstrip("_")
        (line,) = ax.plot(self.steps, self.errors, "o-", label=label)
        ax.axhline(self.floor, color=line.get_color(), linestyle=":", linewidth=1)
        ax.set(xlabel="steps", ylabel="RMS error (dotted: round-off)", yscale="log")
        ax.set_xscale("log", base=2)
        ax.set_title(self.problem, parse_math=False)
        for text in ax.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
        return ax

    def __str__(self) -> str:
        lines = [f"{self.solver} on {self.problem}", " steps      error   slope"]
        slopes = [""] + ["" if self.exact else f"{slope:.2f}" for slope in self.slopes]
        for steps, error, slope in zip(self.steps, self.errors, slopes, strict=True):
            lines.append(f"{steps:6d}  {error:9.2e}  {slope:>6}  {self._note(error)}".rstrip())
        lines.append(self._summary())
        return "\n".join(lines)

    def _note(self, error: float) -> str:
        if error <= self.floor:
            return "round-off"
        return "blew up" if error == math.inf else ""

    def _summary(self) -> str:
        if self.exact:
            return "exact: every error is round-off"
        if not self.conclusive:
            return f"observed order {self.slope:.2f}, from too few usable runs to trust"
        return f"observed order {self.slope:.2f}"


def _slope(coarse_error: float, fine_error: float) -> float:
    """Return the order that two errors show, where the second run has twice the steps."""
    if fine_error == math.inf:
        return 0.0
    if coarse_error == 0 or fine_error == 0:
        return math.inf
    return math.log2(coarse_error / fine_error)
