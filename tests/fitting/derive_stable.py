"""Find the damping factors of the default solver's formulas for plain ODEs.

python -m tests.fitting.derive_stable

A formula's first factors are 1, as its order requires. The others are chosen for the least error
constant at which, on x' = λ x, every root stays within a radius for all h λ down to that of the
grid's longest step. The search starts from today's values, and prints new ones.
"""

import numpy as np
from scipy.optimize import minimize

from flowsolve.solvers.default.plain import FORMULAS, LONGEST_STEP
from tests.support.stability import difference_weights, spectral_radii

MAX_RADIUS_BY_ORDER = {2: 0.8, 3: 0.8, 4: 0.9, 5: 0.92}
"""The lower orders serve few steps, which leave an error little time to decay."""
STEP_RATES = -np.linspace(0.3, LONGEST_STEP, 30)
"""The values of h λ that are tested. Nearer to 0, the root that follows exp(h λ) is near 1."""
INSTABILITY_PENALTY = 200
RESTARTS = 3  # the simplex stalls on the edge of the stable region


def derive(formula):
    """Return the formula's free damping factors."""
    fixed = [1] * (formula.order - 2)

    def cost(free):
        weights = difference_weights([*fixed, *free], formula.corrector_differences)
        excess = spectral_radii(weights, STEP_RATES).max() - MAX_RADIUS_BY_ORDER[formula.order]
        # The error constant falls as the first free factor rises.
        return -free[0] + INSTABILITY_PENALTY * max(0, excess)

    free = formula.predictor[len(fixed) :]
    for _ in range(RESTARTS):
        free = minimize(cost, free, method="Nelder-Mead").x
    return free


def main():
    for formula in FORMULAS:
        print(f"order {formula.order}:", *derive(formula).round(3))


if __name__ == "__main__":
    main()
