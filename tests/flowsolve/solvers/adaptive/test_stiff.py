"""Stiff problems: noticing them, and the Jacobian."""

import math

import numpy as np
import pytest
import torch
from scipy import sparse

import flowsolve as fs

ROBERTSON_AT_40 = [0.7158271, 9.185535e-6, 0.2841637]


def robertson(x, t):
    slow, fast = 0.04 * x[..., 0] - 1e4 * x[..., 1] * x[..., 2], 3e7 * x[..., 1] ** 2
    return (torch if torch.is_tensor(x) else np).stack([-slow, slow - fast, fast], -1)


def robertson_jacobian(x, t):
    slow = np.stack([0.04 + 0 * x[..., 0], -1e4 * x[..., 2], -1e4 * x[..., 1]], -1)
    fast = 6e7 * x * [0, 1, 0]
    return np.stack([-slow, slow - fast, fast], -2)


@pytest.mark.parametrize("shape", [(3,), (200, 3), (2000, 3)])
@pytest.mark.parametrize("convert", [np.array, lambda x: torch.tensor(x).float()])
def test_the_default_notices_stiffness(shape, convert):
    x = convert(np.broadcast_to([1.0, 0, 0], shape))
    solution = fs.solve(robertson, x, span=(0, 40), save_at=[1e-4, 40], dense=True)
    for end in (solution.x, solution.trajectory[1], solution.at(40 - 1e-6)):
        np.testing.assert_allclose(end, np.broadcast_to(ROBERTSON_AT_40, shape), rtol=1e-3)
    assert solution.calls < 1000


@pytest.mark.parametrize("solver", [None, "bdf", "radau", "lsoda"])
@pytest.mark.parametrize("shape", [(3,), (30, 3)])
def test_the_users_jacobian_is_used(solver, shape):
    times = []

    def jac(x, t):
        times.append(t)
        return robertson_jacobian(x, t)

    x = np.broadcast_to([1.0, 0, 0], shape)
    end = fs.solve(robertson, x, span=(0, 40), solver=solver, jac=jac).x
    np.testing.assert_allclose(end, np.broadcast_to(ROBERTSON_AT_40, shape), rtol=1e-3)
    assert len(times) > 2


@pytest.mark.parametrize("solver", [None, "bdf", "lsoda"])
def test_a_sparsity_lifts_the_limit_on_the_size(solver):
    size = 6000
    ring = sparse.diags_array(
        [1.0, 1, -2, 1, 1], offsets=[1 - size, -1, 0, 1, size - 1], shape=(size, size)
    )
    A = 1e4 * ring.tocsr()
    wave = np.sin(2 * np.pi * 10 * np.arange(size) / size)
    solution = fs.solve(lambda x, t: A @ x, wave, solver=solver, jac_sparsity=A, atol=1e-6)
    rate = 2e4 * (math.cos(20 * np.pi / size) - 1)
    np.testing.assert_allclose(solution.x, math.exp(rate) * wave, atol=1e-4)
    assert solution.calls < 500
    if solver:
        with pytest.raises(ValueError, match="jac_sparsity="):
            fs.solve(lambda x, t: A @ x, wave, solver=solver)


def test_a_constant_complex_jacobian_and_a_wrong_shape():
    A = np.array([[-1e4 + 1e3j, 0], [0, 1j]])
    end = fs.solve(lambda x, t: A @ x, np.ones(2, complex), solver="radau", jac=A).x
    np.testing.assert_allclose(end, [0, np.exp(1j)], atol=1e-5)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        fs.solve(lambda x, t: -x, np.ones(2), solver="bdf", jac=np.eye(3))
