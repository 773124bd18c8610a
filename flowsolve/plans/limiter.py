"""The limiter, which keeps a multistep method from extrapolating a swing of the model's output.

A step's sum over the outputs can be written with their differences d_j = N_(j-1) - N_j:

    sum_j w_j N_(k-j) = W_0 N_k + W_1 d_k + W_2 d_(k-1) + ...,    W_j = w_j + w_(j+1) + ...

The first term makes the first-order step, and the others correct it. Each entry of a difference
is limited once, when its newer output arrives:

    d <- d / (1 + |d / limit|^2)

A small difference changes only in its third power, so the order of convergence is kept. A large
one goes to 0, and leaves the first-order step. The entries do not interact, so the result depends
neither on the rest of the batch, nor on padding, nor on how the state is shaped or nested.

The limited difference d_k takes the place of N_(k-1) in the history, so it needs no more memory.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flowsolve.arrays.backend import Backend, Terms
from flowsolve.arrays.types import Array, State
from flowsolve.plans.coefficients import ENTRIES_PER_CALL, OUTPUT_LAG, Coefficients, output_lags

Limiter = Callable[[State, float], State]
"""Returns the limited difference, given the difference and the limit."""


def with_limit(coefficients: Coefficients, limit: float) -> Coefficients:
    """Return the same step, with its sums taken over limited differences.

    All earlier calls whose outputs the step reads must have a limit too, except for the oldest.
    """
    node_states = [terms and over_differences(terms) for terms in coefficients.node_states]
    return replace(
        coefficients,
        next_state=over_differences(coefficients.next_state),
        node_states=tuple(node_states),
        limit=limit,
    )


def over_differences(terms: Terms) -> Terms:
    """Return a sum with the weights W_j in place of the weights w_j of its outputs."""
    states = [(lag, weight) for lag, weight in terms if lag % ENTRIES_PER_CALL != OUTPUT_LAG]
    weights = {lag: weight for lag, weight in terms if lag % ENTRIES_PER_CALL == OUTPUT_LAG}
    count = max(weights, default=-1) // ENTRIES_PER_CALL + 1

    outputs = []
    total = 0.0
    for lag in reversed(output_lags(count)):
        total += weights.get(lag, 0.0)
        outputs.append((lag, total))
    return tuple(states + outputs[::-1])


def limiter_on(backend: Backend) -> Limiter:
    """Return the limiter for a backend's states."""
    if backend.is_nested:
        return partial(_limit_each, backend, [limiter_on(leaf) for leaf in backend.leaves])
    if backend.is_complex:
        return _limit_complex
    if backend.library == "torch":
        one = backend.xp.ones((), dtype=backend.working_dtype, device=backend.device)
        return partial(_limit_tensor, one)
    return limit_real


def limit_real(difference: Array, limit: float) -> Array:
    """Return d / (1 + (d / limit)^2) for a real array of any library, or a number."""
    denominator = difference * difference
    denominator *= limit**-2
    denominator += 1
    return difference / denominator


def _limit_complex(difference: Array, limit: float) -> Array:
    return difference / (1 + abs(difference / limit) ** 2)


def _limit_tensor(one: Array, difference: Array, limit: float) -> Array:
    """Do the same as `limit_real`, in two passes."""
    return difference / one.addcmul(difference, difference, value=limit**-2)


def _limit_each(
    backend: Backend, limiters: list[Limiter], difference: State, limit: float
) -> State:
    pairs = zip(limiters, backend.split(difference), strict=True)
    return backend.join([limiter(array, limit) for limiter, array in pairs])
