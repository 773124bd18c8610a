"""Data ~ N(0, 0.5^2): a flow with a closed form under every schedule, on every backend."""

import math

import numpy as np

import flowsolve as fs

STD = 0.5
LINEAR_BETAS = np.linspace(1e-4, 0.02, 1000)
_ALPHAS = np.sqrt(np.cumprod([1, *(1 - LINEAR_BETAS)]))
_ALPHAS -= _ALPHAS[-1]
SCHEDULES = {
    "rf": fs.RF(),
    "linear": fs.VP(),
    "cosine": fs.VP("cosine"),
    "table": fs.VP(betas=LINEAR_BETAS),
    "zero-snr": fs.VP(betas=1 - (_ALPHAS[1:] / _ALPHAS[:-1]) ** 2),
    "trig": fs.Schedule(lambda t: math.sin(math.pi * t / 2), lambda t: math.cos(math.pi * t / 2)),
}
PREDICTIONS = ["velocity", "data", "noise", "v", "score"]


def variance(schedule, t):
    alpha, sigma = schedule.scales(t)
    return (alpha * STD) ** 2 + sigma**2


def exact(schedule=SCHEDULES["rf"], start=0.0, end=1.0):
    """x(end) for x(start) = 1."""
    return math.sqrt(variance(schedule, end) / variance(schedule, start))


def velocity(x, t):
    return (STD**2 * t - (1 - t)) * x / ((1 - t) ** 2 + (STD * t) ** 2)


def flow(schedule=SCHEDULES["rf"], prediction="velocity"):
    def model(x, t):
        t = float(t)
        (alpha, sigma), V = schedule.scales(t), variance(schedule, t)
        data, noise = alpha * STD**2 / V, sigma / V
        if prediction == "velocity":
            if schedule.name == "rf":
                return velocity(x, t)
            return (STD**2 - 1) * alpha * schedule.rates(t)[0] / V * x
        v = alpha * noise - sigma * data
        return {"data": data, "noise": noise, "v": v, "score": -1 / V}[prediction] * x

    return fs.FlowODE(model, schedule, prediction)


class Spy:
    """A model that notes the times it receives."""

    def __init__(self, model=velocity):
        self.model, self.times = model, []

    def __call__(self, x, t):
        self.times.append(t)
        return self.model(x, t)
