"""Linear stability of an Adams predictor-corrector that calls the model once a step.

On equal steps such a method is the explicit one x <- x + h sum_k c_k ∇^k f, where ∇^k f is the
k-th backward difference of the model's outputs.
"""

import numpy as np
from scipy.special import comb


def _adams_bashforth_weights(count):
    """Return the c_k of Adams-Bashforth, which satisfy sum_{k <= n} c_k / (n + 1 - k) = 1."""
    weights = []
    for n in range(count):
        weights.append(1 - sum(weight / (n + 1 - k) for k, weight in enumerate(weights)))
    return np.array(weights, dtype=float)


BASHFORTH = _adams_bashforth_weights(12)
MOULTON = np.diff(BASHFORTH, prepend=0)


def difference_weights(damping, corrector_differences):
    """Return c, for the predictor's damping factors and a corrector with that many differences."""
    weights = np.zeros(len(damping) + 2)
    weights[1:] += np.multiply([1, *damping], BASHFORTH[: len(weights) - 1])
    weights[: corrector_differences + 1] += MOULTON[: corrector_differences + 1]
    return weights


def spectral_radii(weights, step_rates):
    """Return the method's largest root on x' = λ x, for each h λ in `step_rates`."""
    lags = np.arange(len(weights))
    output_weights = (-1.0) ** lags * (weights @ comb(lags[:, None], lags))

    companions = np.tile(np.eye(len(weights), k=-1), (len(step_rates), 1, 1))
    companions[:, 0] = np.outer(step_rates, output_weights)
    companions[:, 0, 0] += 1
    return abs(np.linalg.eigvals(companions)).max(axis=1)
