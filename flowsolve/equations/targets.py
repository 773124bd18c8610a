"""The training target of a flow, as a weighted sum of one sample and its noise."""

from flowsolve.equations.coordinates import DATA, NOISE
from flowsolve.equations.flow import FlowODE

# Training keeps this far from both ends of t, where a score or a velocity may be unbounded.
_ENDPOINT_EPSILON = 1e-5


def trained_span(flow: FlowODE) -> tuple[float, float]:
    """Return the first and the last time at which a network is trained."""
    return _ENDPOINT_EPSILON, min(flow.schedule.last_time, 1 - _ENDPOINT_EPSILON)


def target_weights(flow: FlowODE, t: float) -> tuple[float, float, float, float]:
    """Return (alpha, sigma, a, b), for x = alpha data + sigma noise and target = a data + b noise.

    The flow converts its model's output by c x + d output = p data + q noise, for the data or for
    the noise. Solving this for the output gives a and b.
    """
    alpha, sigma = flow.schedule.scales(t)
    for p, q in (DATA, NOISE):
        c, d = flow.conversion((p, q), t) or (0, 0)
        if d != 0:
            return alpha, sigma, (p - c * alpha) / d, (q - c * sigma) / d
    raise ValueError(f"{flow.prediction} is undefined at t = {t:g}; leave that time out")
