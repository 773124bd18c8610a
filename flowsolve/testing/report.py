"""The outcome of refining one solver on one problem."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any


@dataclass(frozen=True)
class OrderReport:
    """Errors at doubling step counts. It prints as a table."""

    solver: str
    problem: str
    steps: tuple[int, ...]
    errors: tuple[float, ...]
    """RMS errors of the final state; infinite where the solve blew up."""
    floor: float
    """Errors up to this size are round-off."""

    @property
    def exact(self) -> bool:
        """Whether the solver integrates this problem exactly."""
        return max(self.errors) <= self.floor

    @property
    def conclusive(self) -> bool:
        """Whether enough runs lie between instability and round-off to show an order."""
        leaves_instability = self.slope > 16
        return sum(error > self.floor for error in self.errors) >= 3 and not leaves_instability

    @property
    def slopes(self) -> tuple[float, ...]:
        """The order between each run and the next."""
        return tuple(
            0.0 if fine == math.inf else math.log2(coarse / fine) if coarse and fine else math.inf
            for coarse, fine in pairwise(self.errors)
        )

    @property
    def slope(self) -> float:
        """The observed order, from the finest runs that round-off spares. Infinite if exact."""
        return math.inf if self.exact else self._trusted_slopes[-1]

    @property
    def drift(self) -> float:
        """How much the last refinement changed the slope; NaN if that is unknown."""
        slopes = self._trusted_slopes
        return slopes[-1] - slopes[-2] if len(slopes) > 1 else math.nan

    @property
    def _trusted_slopes(self) -> tuple[float, ...]:
        """Round-off only flattens a slope, so one that ends below the floor counts if it rose."""
        slopes = self.slopes
        if self.errors[-1] > self.floor or len(slopes) < 2:
            return slopes
        return slopes if slopes[-2] < slopes[-1] < math.inf else slopes[:-1]

    def __str__(self) -> str:
        lines = [f"{self.solver} on {self.problem}", " steps      error   slope"]
        for steps, error, slope in zip(self.steps, self.errors, (None, *self.slopes), strict=True):
            shown = "" if slope is None or self.exact else f"{slope:.2f}"
            note = "round-off" if error <= self.floor else "blew up" if error == math.inf else ""
            lines.append(f"{steps:6d}  {error:9.2e}  {shown:>6}  {note}".rstrip())
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        if self.exact:
            return "exact: every error is round-off"
        if not self.conclusive:
            return f"observed order {self.slope:.2f}, from too few usable runs to trust"
        return f"observed order {self.slope:.2f}"

    def plot(self, ax: Any = None) -> Any:
        """Draw error against steps on matplotlib axes, new ones by default, and return them."""
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plots need matplotlib: pip install matplotlib") from error
            ax = pyplot.subplots(layout="constrained")[1]
        label = f"{self.solver}: {self._verdict()}".lstrip("_")  # which would hide it
        (line,) = ax.plot(self.steps, self.errors, "o-", label=label)
        ax.axhline(self.floor, color=line.get_color(), linestyle=":", linewidth=1)
        ax.set(xlabel="steps", ylabel="RMS error (dotted: round-off)", yscale="log")
        ax.set_xscale("log", base=2)
        ax.set_title(self.problem, parse_math=False)
        for text in ax.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
        return ax
