"""Memory follows the size of A, and neither its square nor the steps."""

import copy
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse.linalg import aslinearoperator

import flowsolve as fs
from flowsolve.equations.coordinates import LinearCoordinates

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
    monkeypatch.setattr(LinearCoordinates, "outgrows_memory", lambda *_: True)
    np.testing.assert_allclose(run(fs.LinearODE(A, lambda x, t: np.sin(x + t))), stored, rtol=1e-12)


def heat(size):
    """A, its slowest mode, and that mode's rate."""
    A = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(size, size))
    angle = np.pi / (size + 1)
    return A - sparse.eye(size), np.sin(angle * np.arange(1, size + 1)), 2 * np.cos(angle) - 3


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (sparse.csc_matrix, {"steps": 10}),
        (sparse.csr_array, {"solver": "rk4", "steps": 10}),
        (aslinearoperator, {"rtol": 1e-7}),
        (aslinearoperator, {"solver": "rk4", "steps": 10}),
        (lambda A: lambda t: A, {"solver": "rk4", "steps": 10}),
        (lambda A: lambda t: A, {"rtol": 1e-7}),
    ],
)
def test_a_large_sparse_A_stays_sparse(form, options):
    A, mode, rate = heat(30_000)
    solution, megabytes = with_peak(lambda: fs.solve(fs.LinearODE(form(A)), mode, **options))
    assert megabytes < 30
    np.testing.assert_allclose(solution.x, np.exp(rate) * mode, atol=1e-6)


def test_what_would_be_dense_or_endless_raises():
    A, mode, _ = heat(30_000)
    with pytest.raises(ValueError, match=r'sparse with 30,000 rows.*"rk4"'):
        fs.solve(fs.LinearODE(lambda t: A), mode, steps=10)
    with pytest.raises(ValueError, match="sparse with 30,000 rows"):
        fs.LinearODE(A).propagator(1, 0)
    with pytest.raises(ValueError, match="products"):
        fs.LinearODE(1e14 * A).propagate(mode, 1, 0)


def banded(*diagonals):
    offsets = np.arange(len(diagonals)) - len(diagonals) // 2
    return sparse.diags(diagonals, offsets, shape=(60, 60)).tocsr()


SPARSE = {
    "heat": banded(500.0, -1000.0, 500.0),
    "biharmonic": banded(-50.0, 200.0, -300.0, 200.0, -50.0),
    "upwind": banded(40.0, -40.0, 0.0),
    "waves": banded(-30.0, 0.0, 30.0),
    "quantum": banded(30j, -60j, 30j),
    "growing": banded(1.0, 5.0, 0.5),
    "zero": banded(0.0, 0.0, 0.0),
    "random": sparse.random(60, 60, 0.1, random_state=0) * 9 - 30 * sparse.eye(60),
}


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("form", [sparse.csr_array, aslinearoperator])
def test_a_sparse_A_gives_what_a_dense_one_does(name, form):
    A = SPARSE[name]
    x = np.random.default_rng(1).normal(size=(2, 60)).astype(A.dtype)
    ode, whole = (fs.LinearODE(each, lambda x, t: t - x / 2) for each in (form(A), A.toarray()))
    for t in (1.0, -0.001):
        truth = x @ expm(t * A.toarray()).T
        np.testing.assert_allclose(
            ode.propagate(x, t, 0), truth, atol=1e-10 * max(1, truth.max().real)
        )
    for solver in (None, "etdrk4", fs.UniPC(3, "lawson")):
        options = {"solver": solver, "times": [0, 0.1, 0.3, 0.4], "save_at": [0.2, 0.4]}
        ours, theirs = (fs.solve(each, x, **options).trajectory for each in (ode, whole))
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("options", [{"steps": 40}, {"rtol": 1e-5}])
def test_a_sparse_A_passes_gradients(options):
    torch = pytest.importorskip("torch")
    A, x = SPARSE["upwind"] / 2, torch.ones(60, requires_grad=True)
    fs.solve(fs.LinearODE(A, lambda x, t: -x), x, **options).x.sum().backward()
    np.testing.assert_allclose(x.grad, expm(A.toarray() - np.eye(60)).sum(0), atol=1e-3)
    with pytest.raises(TypeError, match="NumPy states"):
        fs.solve(fs.LinearODE(aslinearoperator(A)), x, **options)


@pytest.mark.parametrize("size", [8, 40, 520])
@pytest.mark.parametrize("solver", ["default", "rk4"])
def test_a_sparse_A_serves_every_solver_and_may_change(solver, size):
    A, mode, rate = heat(size)
    ode, x = fs.LinearODE(A), np.broadcast_to(mode, (2, 3, size))
    for factor in (1, 2):
        A.data *= factor
        end = fs.solve(ode, x, solver=solver, steps=40).x
        np.testing.assert_allclose(end, np.exp(factor * rate) * x, rtol=1e-5)
    np.testing.assert_allclose(ode.propagator(1, 0), expm(A.toarray()), atol=1e-12)
