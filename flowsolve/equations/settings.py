"""What a model can tell about itself, so that a fitted solver can recognise it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

HALF_ROUNDOFFS = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
"""The unit round-off of each half-precision dtype. "float16" is last, as "bfloat16" contains it."""

_CAST_RTOL = 0.01  # a cast to float16 and then to bfloat16 changes a weight by under 0.5%
_CAST_ATOL = 1e-7  # the spacing of float16's subnormal numbers is 6e-8
_QUANTISED_RTOL = 0.1  # float8 changes a weight by up to 6%


class Fingerprint(NamedTuple):
    """A few of a network's weights, which tell it from other networks.

    Attributes:
        weights: The values. They are empty if the model is a plain function, which has no
            weights to show.
        is_quantised: Whether the network holds them in 8 bits or fewer.
    """

    weights: tuple[float, ...] = ()
    is_quantised: bool = False

    def matches(self, stored: Sequence[float]) -> bool:
        """Return whether these are the stored weights, apart from the rounding of a cast.

        Each weight must agree to 1%. Quantisation can change a small weight entirely, so
        quantised weights must only agree as a vector, to 10% of its length.
        """
        if self == UNREADABLE or len(stored) != len(self.weights):
            return False
        if self.is_quantised:
            return math.dist(stored, self.weights) <= _QUANTISED_RTOL * math.hypot(*stored)
        return all(
            math.isclose(before, now, rel_tol=_CAST_RTOL, abs_tol=_CAST_ATOL)
            for before, now in zip(stored, self.weights, strict=True)
        )


UNREADABLE = Fingerprint((1e300,))
"""The fingerprint of a network whose weights could not be read. It matches nothing.

Its value is finite, so that JSON can store it, and far from any real weight.
"""


class Setting(NamedTuple):
    """The circumstances of one solve, on which a fitted solver's gain depends.

    A model offers this as its attribute `flowsolve_setting`. Only fitted solvers read it.

    Attributes:
        guidance: The least and the greatest guidance scale, or nothing if they are unknown.
        network: The network's fingerprint.
        is_projected: Whether the predicted data is projected or thresholded.
        roundoff: The unit round-off if anything is computed in half precision, and else 0.
    """

    guidance: tuple[float, ...] = ()
    network: Fingerprint = Fingerprint()
    is_projected: bool = False
    roundoff: float = 0.0

    def with_projection(self, project: object) -> "Setting":
        """Return the setting of a solve that uses this projection, which may be None."""
        return self._replace(is_projected=project is not None)

    def with_dtypes(self, *dtypes: object) -> "Setting":
        """Return the setting of a solve that also computes in these dtypes."""
        return self._replace(roundoff=max(self.roundoff, roundoff_of(dtypes)))


def setting_of(model: object) -> Setting:
    """Return what the model tells about itself. A plain function tells nothing."""
    return getattr(model, "flowsolve_setting", Setting())


def roundoff_of(dtypes: Iterable[object]) -> float:
    """Return the unit round-off of the coarsest dtype if that is half precision, and else 0."""
    # NumPy is slow to name a dtype, but quick to name its scalar type.
    names = str([getattr(dtype, "type", dtype) for dtype in dtypes])
    for name, roundoff in HALF_ROUNDOFFS.items():
        if name in names:
            return roundoff
    return 0.0
