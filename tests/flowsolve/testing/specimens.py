"""Solvers that are right, and ones that are subtly wrong, with the order that each claims."""

import numpy as np

import flowsolve as fs
from flowsolve.solvers.multistep import exact_weights
from flowsolve.testing import Uneven, assert_order

RK4_A, RK4_C = [[1 / 2], [0, 1 / 2], [0, 0, 1]], [0, 1 / 2, 1 / 2, 1]
RK4_B = [1 / 6, 1 / 3, 1 / 3, 1 / 6]


def kutta3(f, x, t, h):
    k1 = f(x, t)
    k2 = f(x + h / 2 * k1, t + h / 2)
    k3 = f(x - h * k1 + 2 * h * k2, t + h)
    return x + h / 6 * (k1 + 4 * k2 + k3)


def stale_time(f, x, t, h):
    return x + h * f(x + h / 2 * f(x, t), t)


def equal_step_weights(window):
    return [w * window.moments[0] for w in ([1], [3 / 2, -1 / 2])[len(window.nodes) - 1]]


def flipped_forcing(window):
    """Right on a bare callable, wrong wherever there is a linear part."""
    sign = 1 if isinstance(window.moments[0], float) and window.moments[0] == window.h else -1
    return [sign * weight for weight in exact_weights(window)]


def without_the_kernel(window):
    if len(window.nodes) == 1:
        return [window.h]
    slope = window.h / 2 / window.nodes[1]
    return [window.h - slope, slope]


RIGHT = {
    **{name: fs.get_solver(name) for name in ("euler", "heun", "rk4", "etdrk4", "ddim", "unipc")},
    "Kutta's step function": fs.StepSolver(kutta3, order=3),
    "UniPC-3": fs.UniPC(3),
    "UniPC-3, bh2": fs.UniPC(3, "bh2"),
    "UniPC-5, full": fs.UniPC(5, start="full"),
}
BROKEN = {
    "a stage at the wrong time": fs.StepSolver(stale_time, order=2),
    "a stage time off by 1e-3": fs.RungeKutta(RK4_A, RK4_B, [0, 0.501, 0.5, 1], order=4),
    "Euler's weight off by 1e-3": fs.RungeKutta([], [1.001], [0], order=1),
    "an RK4 weight off by 1e-3": fs.RungeKutta(RK4_A, [1 / 6 + 1e-3, *RK4_B[1:]], RK4_C, order=4),
    "Heun's weights off by 1e-3, with sum 1": fs.RungeKutta([[1]], [0.501, 0.499], [0, 1], order=2),
    "RK4's middle weights off by 1e-3, with sum 1": fs.RungeKutta(
        RK4_A, [1 / 6, 1 / 3 + 1e-3, 1 / 3 - 1e-3, 1 / 6], RK4_C, order=4
    ),
    "a stage from the wrong slope": fs.RungeKutta(
        [[1 / 2], [0, 1 / 2], [0, 1, 0]], RK4_B, RK4_C, order=4
    ),
    "uniform weights on an uneven grid": fs.Multistep(equal_step_weights, history=2, order=2),
    "a first-order last step": fs.Multistep(
        exact_weights, history=3, order=3, start="full", lower_order_final=True
    ),
    "a first-order start": fs.Multistep(exact_weights, history=3, order=4, corrector=exact_weights),
    "a flipped forcing sign": fs.Multistep(flipped_forcing, history=2, order=2),
    "weights without the Green's function": fs.Multistep(without_the_kernel, history=2, order=2),
}


def passes(solver, seed):
    """Seed 0 is the check as users get it; the others also shuffle and stretch the grid."""
    rng = np.random.default_rng(seed)
    pattern = rng.permutation(Uneven().pattern) * rng.uniform(0.9, 1.1, 4)
    try:
        assert_order(solver, seed=seed, grid=Uneven(tuple(pattern)) if seed else None)
    except AssertionError:
        return False
    return True
