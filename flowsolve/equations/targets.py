"""A flow's state and its model's ideal output, as sums of one sample and its noise."""

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import DATA, NOISE

_MARGIN = 1e-5  # at an end of t, a score or a velocity may be unbounded or tell nothing


def trained_span(flow: FlowODE) -> tuple[float, float]:
    return _MARGIN, min(flow.schedule.last_time, 1 - _MARGIN)


def target_weights(flow: FlowODE, t: float) -> tuple[float, float, float, float]:
    """Of (data, noise), in x and in the output. Solves `FlowODE`'s c x + d output = form."""
    alpha, sigma = flow.schedule.scales(t)
    for p, q in (DATA, NOISE):
        c, d = flow.conversion((p, q), t) or (0, 0)
        if d:
            return alpha, sigma, (p - c * alpha) / d, (q - c * sigma) / d
    raise ValueError(f"{flow.prediction} is undefined at t = {t:g}; leave that time out")
