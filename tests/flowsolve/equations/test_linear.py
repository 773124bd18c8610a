import copy
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import flowsolve as fs

RNG = np.random.default_rng(0)
B, C = RNG.normal(size=(2, 4, 4))
NILPOTENT = np.array([[0.0, 1], [0, 0]])
MATRICES = {
    "dense": B,
    "symmetric": B + B.T,
    "singular": np.outer(B[0], B[1]),
    "defective": np.diag([-2.0] * 4) + np.diag([30.0] * 3, 1),
    "complex": B + 2j * C,
    "stiff": B @ np.diag([-1, -30, -1e3, -1e5]) @ np.linalg.inv(B),
    "commuting": lambda t: math.cos(3 * t) * B,
    "not commuting": lambda t: B + math.sin(4 * t) * C,
    "complex varying": lambda t: 1j * (B + B.T) * t + C,
    "stiff varying": lambda t: np.diag([-1, -50, -1e3, -1e4]) * (1 + t) + math.cos(t) * C,
    "dipping": lambda t: -40 * math.cos(2.5 * t) * np.eye(4) + t * C,
}
EXPONENTIAL = ["default", "ddim", "etdrk4", "unipc", fs.UniPC(5, start="full")]


def at(A, t):
    return A(t) if callable(A) else A


def tight(f, y, span):
    """SciPy's answer. LSODA takes no complex states, so they are split."""
    y = np.asarray(y, complex)

    def real(t, z):
        return np.asarray(f(t, z.view(complex).reshape(y.shape)), complex).ravel().view(float)

    end = solve_ivp(real, span, y.ravel().view(float), "LSODA", rtol=3e-13, atol=1e-20).y[:, -1]
    return end.copy().view(complex).reshape(y.shape)


@pytest.mark.parametrize("name", MATRICES)
def test_the_propagator_matches_a_tight_solve(name):
    A = MATRICES[name]
    truth = (
        expm(1.1 * A)
        if name == "stiff"
        else tight(lambda t, G: at(A, t) @ G, np.eye(4), (0.1, 1.2))
    )
    G = fs.LinearODE(A).propagator(1.2, 0.1)
    assert np.abs(G - truth).max() < 1e-9 * max(1, np.abs(truth).max())
    assert np.iscomplexobj(G) == ("complex" in name)


@given(
    st.sampled_from(["dense", "singular", "defective", "complex", "not commuting"]),
    st.lists(st.floats(0, 1), min_size=3, max_size=3),
)
def test_identity_and_composition(name, times):
    G, (s, u, t) = fs.LinearODE(MATRICES[name]).propagator, times
    np.testing.assert_array_equal(G(s, s), np.eye(4))
    np.testing.assert_allclose(
        G(t, u) @ G(u, s), G(t, s), atol=1e-9 * np.abs(G(t, u)).max() * np.abs(G(u, s)).max()
    )


@pytest.mark.parametrize("switch", [1.0, 0.013, 1.37])
def test_time_ordering(switch):
    ode = fs.LinearODE(lambda t: NILPOTENT if t < switch else NILPOTENT.T)
    truth = np.array([[1, 0], [2 - switch, 1]]) @ [[1, switch], [0, 1]]
    np.testing.assert_allclose(ode.propagator(2, 0), truth, atol=1e-9)
    np.testing.assert_allclose(fs.solve(ode, np.eye(2), steps=3, span=(0, 2)).x.T, truth, atol=1e-9)


def test_the_propagator_is_of_the_kind_of_A():
    assert fs.LinearODE(2).propagator(1, 0) == pytest.approx(math.exp(2))
    assert type(fs.LinearODE(lambda t: t).propagator(1, 0)) is float
    np.testing.assert_allclose(fs.LinearODE(lambda t: [t, 1]).propagator(2, 0), np.exp([2, 2]))
    np.testing.assert_allclose(fs.LinearODE(fs.Diagonal(B)).propagator(1, 0).values, np.exp(B))
    torch.testing.assert_close(
        fs.LinearODE(torch.tensor(B)).propagator(1, 0), torch.tensor(expm(B))
    )
    np.testing.assert_allclose(
        fs.LinearODE(B).propagate(torch.tensor(C), 1, 0).tolist(), C @ expm(B).T
    )


def test_a_closed_form_propagator_is_used():
    ode = fs.LinearODE(lambda t: -1 / (1 - t), propagator=lambda t, s: (1 - t) / (1 - s))
    assert ode.propagator(1, 0.5) == 0
    assert fs.solve(ode, 1.0, steps=2, span=(0, 0.5)).x == pytest.approx(0.5, abs=1e-15)


@pytest.mark.parametrize("solver", EXPONENTIAL)
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize(
    ("A", "b", "truth"),
    [
        (0, 2, [2, 2]),
        (1e-12, 1, [1.0000000000005] * 2),
        (NILPOTENT, [0, 1], [0.5, 1]),
        ([-250, -6000], 1, [1 / 250, 1 / 6000]),
        (np.diag([-250, -6000]), 1, [1 / 250, 1 / 6000]),
        ([[-1e9, 1], [0, -1e9]], [0, 1e9], [1e-9, 1]),
    ],
)
def test_constant_forcing_is_exact(A, b, truth, varying, solver):
    ode = fs.LinearODE((lambda t: A) if varying else A, b)
    end = fs.solve(ode, np.zeros(2), solver=solver, steps=3).x
    np.testing.assert_allclose(end, truth, rtol=1e-9 if varying else 1e-13)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("name", ["dense", "complex", "not commuting"])
def test_every_solver_runs_on_a_batch(name, convert):
    A, x = MATRICES[name], C[:3] + 0j * (name == "complex") if name == "complex" else C[:3]
    truth = tight(lambda t, x: x @ at(A, t).T + math.cos(t) - 0.1 * x * x, x, (0, 0.3))
    ode = fs.LinearODE(A, lambda x, t: math.cos(t) - 0.1 * x * x)
    for solver in [
        *fs.solver_names(),
        fs.UniPC(3, "lawson"),
        fs.UniPC(2, "bh1"),
        fs.UniPC(2, "bh2"),
    ]:
        adaptive = fs.get_solver(solver).is_adaptive
        end = fs.solve(
            ode, convert(x), solver=solver, steps=None if adaptive else 30, span=(0, 0.3)
        ).x
        tolerance = 0.06 if fs.get_solver(solver).convergence_order == 1 else 5e-3
        np.testing.assert_allclose(end.tolist(), truth, atol=tolerance, err_msg=str(solver))


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("stiffness", [1e2, 1e5, 1e12])
def test_stiffness_leaves_order_p(order, stiffness):
    """x = sin(3 t + 1) solves it whatever A is."""
    A = -np.array([1, stiffness])

    def b(x, t):
        truth = math.sin(3 * t + 1)
        return 3 * math.cos(3 * t + 1) - A * truth + np.sin(x - truth)

    solver = fs.UniPC(order, start="full")
    coarse, fine = (
        np.abs(
            fs.solve(fs.LinearODE(A, b), np.full(2, math.sin(1)), solver=solver, steps=n).x
            - math.sin(4)
        ).max()
        for n in (32, 128)
    )
    assert math.log(coarse / fine, 4) > order - 0.25


def test_saved_states_follow_a_stiff_transient():
    A, wanted = np.array([-2.0, -250]), np.array([0.004, 0.5, 1])
    solution = fs.solve(fs.LinearODE(A, 1), np.zeros(2), steps=3, save_at=wanted)
    np.testing.assert_allclose(solution.trajectory, np.expm1(A * wanted[:, None]) / A)


@pytest.mark.parametrize("solver", [*EXPONENTIAL, "rk4"])
def test_equal_steps_share_their_coefficients(solver):
    short, long = (fs.make_plan(fs.LinearODE(B, 1), solver=solver, steps=n) for n in (30, 3000))
    assert len(set(map(id, long.coefficients))) == len(set(map(id, short.coefficients)))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("solver", ["etdrk4", fs.UniPC(3, "lawson"), fs.UniPC(4, start="full")])
@pytest.mark.parametrize("A", [B + B.T, np.triu(B / 4, 1) - np.diag([1, 2, 3, 4])])
def test_steps_in_the_eigenbasis_equal_dense_steps(A, solver, convert):
    """An A given as a function is never diagonalised."""
    options = {"solver": solver, "steps": 6, "grid": "shifted"}
    modal, dense = (fs.LinearODE(each, lambda x, t: t - 0.01 * x * x) for each in (A, lambda t: A))
    assert np.shape(fs.make_plan(modal, **options).coefficients[0].next_state[0][1]) == (4,)
    x = convert(C[:3])
    ours, truth = (fs.solve(ode, x, save_at="nodes", **options) for ode in (modal, dense))
    tolerance = 1e-9 if x.dtype.itemsize == 8 else 1e-4
    np.testing.assert_allclose(ours.trajectory.tolist(), truth.trajectory.tolist(), atol=tolerance)


def test_A_gets_the_right_gradient_or_an_error():
    a = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    x = torch.ones(1, dtype=torch.float64)
    for A in (a, lambda t: a):
        (gradient,) = torch.autograd.grad(fs.solve(fs.LinearODE(A), x, solver="rk4", steps=20).x, a)
        assert gradient == pytest.approx(1.6487213)
        for use in (lambda ode: fs.solve(ode, x, steps=2), lambda ode: ode.propagator(1, 0)):
            with pytest.raises(ValueError, match="rk4"):
                use(fs.LinearODE(A))
    with pytest.raises(ValueError, match="rk4"):
        jax.grad(lambda a: fs.solve(fs.LinearODE(a), jnp.ones(()), steps=2).x)(0.5)


def test_an_A_changed_in_place_is_noticed():
    A = np.array([1.0])
    ode = fs.LinearODE(A)
    plan = fs.make_plan(ode, steps=2)
    assert fs.solve(ode, np.ones(1), steps=2).x == pytest.approx(
        fs.solve(ode, np.ones(1), solver=plan).x
    )
    A *= 2
    assert fs.solve(ode, np.ones(1), steps=2).x == pytest.approx(math.exp(2))
    with pytest.raises(ValueError, match="another A"):
        fs.solve(ode, np.ones(1), solver=plan)


@pytest.mark.parametrize(
    ("A", "b", "error", "message"),
    [
        (np.ones((2, 3)), None, ValueError, "fs.Diagonal"),
        (np.ones(2), None, ValueError, r"\(2,\).*\(2, 3\)"),
        (np.eye(2), None, ValueError, "last axis"),
        (1j, None, TypeError, "complex"),
        (math.nan, None, ValueError, "finite"),
        ("fast", None, TypeError, "number"),
        (1, np.ones(2), ValueError, "b has shape"),
    ],
)
def test_bad_linear_odes(A, b, error, message):
    with pytest.raises(error, match=message):
        fs.solve(fs.LinearODE(A, b), np.ones((2, 3)), steps=2)


@pytest.mark.parametrize("start", [0.07, 0.28, 0.61])
def test_the_propagator_sees_a_brief_pulse(start):
    ode = fs.LinearODE(lambda t: 100.0 * (start < t < start + 0.01))
    assert ode.propagator(1, 0) == pytest.approx(math.e, rel=1e-9)


def test_a_float32_A_is_followed_to_its_own_precision():
    times = []

    def A(t):
        times.append(t)
        return torch.tensor([[0, 1], [-1 - t, 0]])

    end = fs.solve(fs.LinearODE(A), torch.ones(2), steps=2).x
    assert len(times) < 200
    truth = tight(lambda t, x: [x[1], (-1 - t) * x[0]], [1, 1], (0, 1)).real
    np.testing.assert_allclose(end.tolist(), truth, atol=1e-6)


def test_a_used_ode_can_be_copied_and_changed():
    ode = fs.LinearODE(np.polynomial.Polynomial([-1.0]))
    assert fs.solve(ode, 1.0, steps=1).x == pytest.approx(math.exp(-1))
    for clone in (copy.deepcopy(ode), pickle.loads(pickle.dumps(ode))):
        clone.A.coef *= 3
        assert fs.solve(clone, 1.0, steps=1).x == pytest.approx(math.exp(-3))


def test_a_forward_mode_gradient_of_A_raises_too():
    with torch.autograd.forward_ad.dual_level():
        A = torch.autograd.forward_ad.make_dual(torch.tensor(0.5), torch.tensor(1.0))
        with pytest.raises(ValueError, match="rk4"):
            fs.solve(fs.LinearODE(A), torch.ones(1), steps=2)


@pytest.mark.parametrize("corner", [0.0, 1.0])
def test_a_tridiagonal_matrix_and_one_that_wraps_around(corner):
    main, side = np.random.default_rng(0).normal(size=(2, 120))
    A = np.diag(main) + np.diag(side[1:], 1) + np.diag(side[1:], -1)
    A[0, -1] = A[-1, 0] = corner
    np.testing.assert_allclose(fs.LinearODE(A).propagator(1, 0), expm(A), atol=1e-11)


@pytest.mark.parametrize("stiffness", [0, 100])
def test_a_larger_varying_matrix_with_a_forcing_term(stiffness):
    steady, turning = np.random.default_rng(0).normal(size=(2, 9, 9)) / 3

    def A(t):
        return steady + math.sin(4 * t) * turning - stiffness * np.eye(9)

    truth = tight(lambda t, x: x @ A(t).T + t, np.ones(9), (0, 1))
    end = fs.solve(fs.LinearODE(A, lambda x, t: t + 0 * x), np.ones(9), solver="etdrk4", steps=2).x
    np.testing.assert_allclose(end, truth, atol=1e-9)


@pytest.mark.parametrize("solver", ["rk4", "default"])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_autocast_does_not_round_A(kind, solver):
    ode, x = fs.LinearODE(kind(np.eye(40, k=1) / 3 - np.eye(40))), torch.linspace(0, 1, 40)
    with torch.autocast("cpu", torch.bfloat16):
        end = fs.solve(ode, x, solver=solver, steps=2).x
    assert torch.equal(end, fs.solve(ode, x, solver=solver, steps=2).x)


def test_a_saved_time_that_is_a_node_but_for_round_off_is_free():
    assert fs.solve(fs.LinearODE(-1.0), 1.0, steps=10, save_at=[0.3, 0.7]).calls == 10


def test_a_copy_reads_its_own_A():
    clone = copy.copy(fs.LinearODE(lambda t: -1.0))
    clone.A = lambda t: -2.0
    assert clone.propagator(1, 0) == pytest.approx(math.exp(-2))
