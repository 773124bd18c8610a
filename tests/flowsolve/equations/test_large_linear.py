"""Memory follows the size of A, and neither its square nor the steps."""

import copy
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm

import flowsolve as fs
from flowsolve.equations.frames import Frame

RNG = np.random.default_rng(0)
TURNING = RNG.normal(size=(100, 100)) / 10 - np.eye(100)


def with_peak(run):
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "A", [TURNING, np.eye(100, k=1) - np.eye(100), -np.linspace(1, 2, 10_000)], ids=np.ndim
)
def test_uneven_steps_hold_no_weights(A):
    x, times = np.ones(len(A)), np.linspace(0, 1, 101) ** 2
    solution, megabytes = with_peak(lambda: fs.solve(fs.LinearODE(A), x, times=times))
    assert megabytes < 20  # the weights of all steps take 100
    np.testing.assert_allclose(solution.x, expm(A) @ x if A.ndim == 2 else np.exp(A), atol=1e-10)


@pytest.mark.parametrize("A", [TURNING[:3, :3], -np.ones(3), lambda t: t * TURNING[:3, :3]])
@pytest.mark.parametrize(
    "solver", ["default", "etdrk4", "dpmpp", fs.UniPC(4, start="full"), fs.UniPC(3, "lawson")]
)
def test_deferred_weights_equal_stored_ones(A, solver, monkeypatch):
    def run(ode):
        options = {"solver": solver, "times": np.linspace(0, 1, 7) ** 2, "save_at": "nodes"}
        fs.solve(ode, np.ones(3), **options)
        return fs.solve(copy.deepcopy(ode), np.ones(3), **options).trajectory

    stored = run(fs.LinearODE(A, lambda x, t: np.sin(x + t)))
    monkeypatch.setattr(Frame, "outgrows_memory", lambda *_: True)
    np.testing.assert_allclose(run(fs.LinearODE(A, lambda x, t: np.sin(x + t))), stored, rtol=1e-12)


def heat(size):
    """A, its slowest mode, and that mode's rate."""
    A = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(size, size))
    angle = np.pi / (size + 1)
    return A - sparse.eye(size), np.sin(angle * np.arange(1, size + 1)), 2 * np.cos(angle) - 3


@pytest.mark.parametrize("varying", [False, True])
def test_a_large_sparse_A_stays_sparse_or_is_refused(varying):
    A, mode, rate = heat(30_000)
    ode = fs.LinearODE((lambda t: A) if varying else A)
    solution, megabytes = with_peak(lambda: fs.solve(ode, mode, solver="rk4", steps=10))
    assert megabytes < 20
    np.testing.assert_allclose(solution.x, np.exp(rate) * mode, atol=1e-6)
    for run in (lambda: fs.solve(ode, mode, steps=10), lambda: ode.propagate(mode, 1, 0)):
        with pytest.raises(ValueError, match=r'sparse with 30,000 rows.*"rk4"'):
            run()


@pytest.mark.parametrize("solver", ["default", "rk4"])
def test_a_small_sparse_A_serves_every_solver_and_may_change(solver):
    A, mode, rate = heat(8)
    ode, x = fs.LinearODE(A), np.broadcast_to(mode, (2, 3, 8))
    for factor in (1, 2):
        A.data *= factor
        end = fs.solve(ode, x, solver=solver, steps=40).x
        np.testing.assert_allclose(end, np.exp(factor * rate) * x, rtol=1e-5)
    np.testing.assert_allclose(ode.propagator(1, 0), expm(A.toarray()), atol=1e-12)
