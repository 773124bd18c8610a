"""torchdiffeq's embedded Runge-Kutta pairs. The core imports no torch, so they load on use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pkgutil import resolve_name

from flowsolve.arrays.aliases import Span, State
from flowsolve.arrays.backends import Backend
from flowsolve.solvers.adaptive.base import Adaptive
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece

_STAGES = {"adaptive_heun": 1, "fehlberg2": 2, "bosh3": 3, "dopri5": 6, "dopri8": 13}


@dataclass(frozen=True)
class Embedded(Adaptive):
    method: str
    convergence_order: int
    caution: float = 1.0
    """By how much it underestimates its error. Its default tolerances are that much tighter."""

    def load(self) -> Callable[..., Iterator[Piece]]:
        try:
            return resolve_name("flowsolve_torch.adaptive:march")  # type: ignore[no-any-return]
        except ImportError as error:
            raise ImportError(
                f"{self.method} needs torch and torchdiffeq: pip install torch torchdiffeq, "
                'or use solver="adams", which needs neither'
            ) from error

    def check(self, backend: Backend) -> None:
        self.load()
        if backend.library == "jax":
            raise TypeError(f'{self.method} takes torch and NumPy states; for JAX use "adams"')

    @property
    def calls_a_step(self) -> int:
        return _STAGES[self.method]

    def default_rtol(self, noise: float = 0.0) -> float:
        return super().default_rtol(noise) / self.caution

    def march(self, course: Course, x: State, slope: State, span: Span) -> Iterator[Piece]:
        return self.load()(self.method, course, x, slope, span)
