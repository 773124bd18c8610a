"""The default's rungs for plain ODEs: python -m tests.benchmarks.derive_stable

On equal steps, a predictor-corrector with one call a step is the explicit method
x <- x + h sum_k c_k ∇^k f. A rung's free trusts give the least error constant for which, on
x' = rate x, every root stays within a radius down to the longest step's h rate.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import comb

from flowsolve.solvers.default.plain import LONGEST_STEP, RUNGS

RADII = {2: 0.8, 3: 0.8, 4: 0.9, 5: 0.92}
"""By order. The lower orders serve few steps, which leave an error little time to decay."""

BASHFORTH = [1.0]
for count in range(1, 12):
    BASHFORTH.append(1 - sum(each / (count + 1 - k) for k, each in enumerate(BASHFORTH)))
MOULTON = np.diff(BASHFORTH, prepend=0)


def differences(predictor, corrected):
    """c, for these trusts in the predictor, and a corrector with `corrected` differences."""
    c = np.zeros(len(predictor) + 2)
    c[1:] += np.multiply([1, *predictor], BASHFORTH[: len(c) - 1])
    c[: corrected + 1] += MOULTON[: corrected + 1]
    return c


def radii(c, products):
    """The largest root for each h rate."""
    lags = np.arange(len(c))
    weights = (-1.0) ** lags * (c @ comb(lags[:, None], lags))
    companions = np.tile(np.eye(len(c), k=-1), (len(products), 1, 1))
    companions[:, 0] = np.outer(products, weights) + (lags == 0)
    return abs(np.linalg.eigvals(companions)).max(1)


def derive(rung):
    exact, products = [1] * (rung.order - 2), -np.linspace(0.3, LONGEST_STEP, 30)

    def cost(free):
        """The error constant falls as the first free trust rises."""
        radius = radii(differences([*exact, *free], rung.corrected), products).max()
        return -free[0] + 200 * max(0, radius - RADII[rung.order])

    free = rung.predictor[len(exact) :]
    for _ in range(3):  # the simplex stalls on the edge of the stable region
        free = minimize(cost, free, method="Nelder-Mead").x
    return free


if __name__ == "__main__":
    for rung in RUNGS:
        print(f"order {rung.order}:", *derive(rung).round(3))
