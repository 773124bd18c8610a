"""The default on times as users have them: observed, merged, or with near repeats."""

import numpy as np
import pytest

import flowsolve as fs
from tests.support.gaussian import SCHEDULES, exact, flow

LENGTHS = {
    "near repeats": [1, 0.01],
    "tenths": [1, 0.1],
    "mild": [1, 1.45],
    "working days": [1, 1, 1, 1, 3],
    "sawtooth": 1.45 ** np.arange(7),
    "random": np.random.default_rng(0).exponential(size=120),
}


def grid(name, steps):
    ends = np.cumsum([0, *np.resize(LENGTHS[name], steps)])
    return ends / ends[-1]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("steps", [10, 30, 120])
@pytest.mark.parametrize("name", LENGTHS)
def test_a_bare_callable_is_stable_where_euler_is(name, steps, direction):
    times = direction * grid(name, steps)
    rates = direction * np.linspace(0.05, 0.95, 10) / abs(np.diff(times)).max()
    path = fs.solve(
        lambda x, t: rates * (np.sin(rates * t / 3) - x), np.ones(10), times=times, save_at="nodes"
    )
    assert abs(path.trajectory).max() < 1.3  # the solution stays within 1


@pytest.mark.parametrize("steps", [30, 120])
@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize(
    ("ode", "truth"),
    [
        (lambda x, t: -2 * x, np.exp(-2)),
        (fs.LinearODE(-1.0, lambda x, t: -2 * x), np.exp(-3)),
        (flow(), exact()),
        (flow(SCHEDULES["cosine"], "v"), exact(SCHEDULES["cosine"])),
    ],
    ids=["bare", "linear", "rf", "vp"],
)
def test_it_beats_first_order(ode, truth, name, steps):
    ours, ddim = (
        abs(fs.solve(ode, 1.0, times=grid(name, steps), solver=solver).x - truth)
        for solver in ("default", "ddim")
    )
    assert ours < ddim / 2
