"""The flow of data from N(0, 0.5^2), which has a closed form under every schedule and backend."""

import math

import numpy as np

import flowsolve as fs

STD = 0.5
LINEAR_BETAS = np.linspace(1e-4, 0.02, 1000)
PREDICTIONS = ["velocity", "data", "noise", "v", "score"]


def _with_zero_terminal_snr(betas):
    """Return the betas of a table whose alphas are lowered so that the last one is 0."""
    alphas = np.sqrt(np.cumprod([1, *(1 - betas)]))
    alphas -= alphas[-1]
    return 1 - (alphas[1:] / alphas[:-1]) ** 2


SCHEDULES = {
    "rf": fs.RF(),
    "linear": fs.VP(),
    "cosine": fs.VP("cosine"),
    "table": fs.VP(betas=LINEAR_BETAS),
    "zero-snr": fs.VP(betas=_with_zero_terminal_snr(LINEAR_BETAS)),
    "trig": fs.Schedule(lambda t: math.sin(math.pi * t / 2), lambda t: math.cos(math.pi * t / 2)),
}


def variance(schedule, t):
    """Return the variance of the state at time t."""
    alpha, sigma = schedule.scales(t)
    return (alpha * STD) ** 2 + sigma**2


def exact(schedule=SCHEDULES["rf"], start=0.0, end=1.0):
    """Return x(end) for x(start) = 1."""
    return math.sqrt(variance(schedule, end) / variance(schedule, start))


def velocity(x, t):
    """Return the velocity of the rectified flow."""
    return (STD**2 * t - (1 - t)) * x / ((1 - t) ** 2 + (STD * t) ** 2)


def flow(schedule=SCHEDULES["rf"], prediction="velocity"):
    """Return the `FlowODE` of the exact model with this schedule and prediction."""

    def model(x, t):
        t = float(t)
        alpha, sigma = schedule.scales(t)
        state_variance = variance(schedule, t)

        if prediction == "velocity":
            if schedule.name == "rf":
                return velocity(x, t)
            alpha_rate = schedule.rates(t)[0]
            return (STD**2 - 1) * alpha * alpha_rate / state_variance * x

        data = alpha * STD**2 / state_variance
        noise = sigma / state_variance
        factors = {
            "data": data,
            "noise": noise,
            "v": alpha * noise - sigma * data,
            "score": -1 / state_variance,
        }
        return factors[prediction] * x

    return fs.FlowODE(model, schedule, prediction)


class Spy:
    """A model that keeps the times that it receives."""

    def __init__(self, model=velocity):
        self.model = model
        self.times = []

    def __call__(self, x, t):
        self.times.append(t)
        return self.model(x, t)
