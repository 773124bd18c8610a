"""The 25 non-stiff DETEST problems, written from their published equations.

Hull, Enright, Fellen and Sedgwick, "Comparing numerical methods for ordinary differential
equations", SIAM Journal on Numerical Analysis 9 (1972). Class A: single equations. B: small
systems. C: larger systems. D: orbits of growing eccentricity. E: second-order equations.
"""

from functools import cache

import numpy as np
from scipy.integrate import solve_ivp

import flowsolve as fs

SPAN = (0.0, 20.0)


def linear(matrix):
    return lambda x, t: matrix @ x


def decay_chain(rates):
    """Return the model in which each species decays into the next, and the last is stable."""
    return linear(np.diag(-np.append(rates, 0.0)) + np.diag(rates, -1))


def heat(size):
    """Return the heat equation on a line of `size` points."""
    return linear(np.eye(size, k=-1) - 2 * np.eye(size) + np.eye(size, k=1))


def torus(x, t):
    radius = np.hypot(x[0], x[1])
    return np.array([-x[1] - x[0] * x[2] / radius, x[0] - x[1] * x[2] / radius, x[0] / radius])


GRAVITY = 2.95912208286
SUN_MASS = 1.00000597682  # it includes the inner planets
MASSES = np.array(
    [9.54786104043e-4, 2.85583733151e-4, 4.37273164546e-5, 5.17759138449e-5, 2.77777777778e-6]
)
PLANET_POSITIONS = [
    [3.42947415189, 3.35386959711, 1.35494901715],
    [6.64145542550, 5.97156957878, 2.18231499728],
    [11.2630437207, 14.6952576794, 6.27960525067],
    [-30.1552268759, 1.65699966404, 1.43785752721],
    [-21.1238353380, 28.4465098142, 15.3882659679],
]
PLANET_VELOCITIES = [
    [-0.557160570446, 0.505696783289, 0.230578543901],
    [-0.415570776342, 0.365682722812, 0.169143213293],
    [-0.325325669158, 0.189706021964, 0.0877265322780],
    [-0.0240476254170, -0.287659532608, -0.117219543175],
    [-0.176860753121, -0.216393453025, -0.0148647893090],
]


def outer_planets(x, t):
    """Return the motion of five planets around the sun. x is 15 positions, then 15 velocities."""
    positions = x[:15].reshape(5, 3)
    from_sun = positions / np.linalg.norm(positions, axis=1, keepdims=True) ** 3

    gaps = positions[None] - positions[:, None]
    # A planet's gap to itself is zero, so any distance other than zero serves there.
    distances = np.linalg.norm(gaps, axis=2) + np.eye(5)
    mutual = np.einsum("k,jkc->jc", MASSES, gaps / distances[..., None] ** 3)

    accelerations = GRAVITY * (mutual - SUN_MASS * from_sun - MASSES @ from_sun)
    return np.concatenate([x[15:], accelerations.ravel()])


def kepler(x, t):
    cube = np.hypot(x[0], x[1]) ** 3
    return np.array([x[2], x[3], -x[0] / cube, -x[1] / cube])


def orbit(eccentricity):
    """Return the model and the start of an orbit that begins at its closest point."""
    return kepler, [1 - eccentricity, 0, 0, np.sqrt((1 + eccentricity) / (1 - eccentricity))]


def second_order(acceleration):
    """Return y'' = acceleration(y, y', t) as a system of first order."""
    return lambda x, t: np.array([x[1], acceleration(x[0], x[1], t)])


_STATEMENTS = {
    "A1": (lambda x, t: -x, [1]),
    "A2": (lambda x, t: -(x**3) / 2, [1]),
    "A3": (lambda x, t: x * np.cos(t), [1]),
    "A4": (lambda x, t: x / 4 * (1 - x / 20), [1]),
    "A5": (lambda x, t: (x - t) / (x + t), [4]),
    "B1": (lambda x, t: np.array([2 * x[0] * (1 - x[1]), x[1] * (x[0] - 1)]), [1, 3]),
    "B2": (linear(np.array([[-1.0, 1, 0], [1, -2, 1], [0, 1, -1]])), [2, 0, 1]),
    "B3": (lambda x, t: np.array([-x[0], x[0] - x[1] ** 2, x[1] ** 2]), [1, 0, 0]),
    "B4": (torus, [3, 0, 0]),
    "B5": (lambda x, t: np.array([x[1] * x[2], -x[0] * x[2], -0.51 * x[0] * x[1]]), [0, 1, 1]),
    "C1": (decay_chain(np.ones(9)), np.eye(10)[0]),
    "C2": (decay_chain(np.arange(1.0, 10.0)), np.eye(10)[0]),
    "C3": (heat(10), np.eye(10)[0]),
    "C4": (heat(51), np.eye(51)[0]),
    "C5": (outer_planets, np.ravel([PLANET_POSITIONS, PLANET_VELOCITIES])),
    "D1": orbit(0.1),
    "D2": orbit(0.3),
    "D3": orbit(0.5),
    "D4": orbit(0.7),
    "D5": orbit(0.9),
    "E1": (
        second_order(lambda y, v, t: -v / (t + 1) - (1 - 0.25 / (t + 1) ** 2) * y),
        [0.6713967071418030, 0.09540051444747446],
    ),
    "E2": (second_order(lambda y, v, t: (1 - y**2) * v - y), [2, 0]),
    "E3": (second_order(lambda y, v, t: y**3 / 6 - y + 2 * np.sin(2.78535 * t)), [0, 0]),
    "E4": (second_order(lambda y, v, t: 0.032 - 0.4 * v**2), [30, 0]),
    "E5": (second_order(lambda y, v, t: np.sqrt(1 + v**2) / (25 - t)), [0, 0]),
}
PROBLEMS = {name: (f, np.array(x0, dtype=float)) for name, (f, x0) in _STATEMENTS.items()}


@cache
def reference(name):
    """Return the state at the end of the span, from SciPy's DOP853 near the limit of float64."""
    f, x0 = PROBLEMS[name]
    solution = solve_ivp(lambda t, x: f(x, t), SPAN, x0, method="DOP853", rtol=3e-14, atol=1e-16)
    return solution.y[:, -1]


def gains_over_rk4(calls):
    """Return, for each problem, rk4's error at the end over the default's, for the same calls."""
    round_off = 1e-13  # below this, neither solver is better

    gains = {}
    for name, (f, x0) in PROBLEMS.items():
        default = fs.solve(f, x0, steps=calls, span=SPAN).x
        rk4 = fs.solve(f, x0, solver="rk4", steps=calls // 4, span=SPAN).x
        default_error = np.linalg.norm(default - reference(name)) + round_off
        rk4_error = np.linalg.norm(rk4 - reference(name)) + round_off
        gains[name] = rk4_error / default_error
    return gains
