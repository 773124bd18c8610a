"""What a model can tell about itself, so that a fitted solver can recognise it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SLACK = 0.1
HALF_ROUNDOFFS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


class Setting(NamedTuple):
    """An empty entry is unknown, and matches any."""

    guidance: tuple[float, ...] = ()
    """The least and the greatest scale."""
    network: tuple[float, ...] = ()
    """A few of the weights."""
    projected: tuple[float, ...] = ()
    """1 if the predicted data is projected, and else 0."""
    roundoff: tuple[float, ...] = ()
    """That of half precision, and else 0. Of a fit, the most that it bears."""

    def under(self, project: object) -> "Setting":
        return self._replace(projected=(int(project is not None),))

    def in_dtypes(self, *dtypes: object) -> "Setting":
        return self._replace(roundoff=(max((*self.roundoff, roundoff_of(dtypes))),))

    @staticmethod
    def covering(settings: "Sequence[Setting]") -> "Setting":
        scales = [scale for each in settings for scale in each.guidance]
        networks = {each.network for each in settings}
        return Setting(
            (min(scales), max(scales)) if scales else (),
            networks.pop() if len(networks) == 1 else (),
            max((each.projected for each in settings), default=()),
            max((each.roundoff for each in settings), default=()),
        )

    def mismatch(self, other: "Setting") -> str | None:
        """What this was fitted to, in words, if `other` lies outside it."""
        ours, theirs = self.network, other.network
        gap = math.dist(ours, theirs) if len(ours) == len(theirs) else math.inf
        if ours and theirs and gap > _SLACK * math.hypot(*ours):
            return "another network"
        if (self.projected, other.projected) == ((0,), (1,)):
            return "runs with no projection or thresholding"
        if self.guidance and other.guidance:
            (low, high), (least, most) = self.guidance, other.guidance
            if least < low - _SLACK * abs(low) or most > high + _SLACK * abs(high):
                return f"guidance {_range(low, high)}, not {_range(least, most)}"
        if self.roundoff and other.roundoff > self.roundoff:
            return "runs in a higher precision, which these steps depend on"
        return None


def setting_of(model: object) -> Setting:
    return getattr(model, "flowsolve_setting", Setting())


def roundoff_of(dtypes: Iterable[object]) -> float:
    """The relative round-off of the coarsest, if that is half precision, and else 0."""
    names = str([getattr(dtype, "type", dtype) for dtype in dtypes])  # NumPy's own name is slow
    return next((unit for name, unit in HALF_ROUNDOFFS.items() if name in names), 0.0)


def _range(low: float, high: float) -> str:
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
