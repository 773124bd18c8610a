"""The options of a user's multistep method."""

import pytest

import flowsolve as fs
from flowsolve.solvers.multistep import exact_weights


def test_final_replaces_the_predictor_in_the_last_step_only():
    def euler(window):
        return [window.moments[0]] + [0.0] * (len(window.nodes) - 1)

    def increments(**options):
        solver = fs.Multistep(exact_weights, history=2, order=2, **options)
        path = fs.solve(lambda x, t: t, 0.0, solver=solver, times=[0, 1, 2, 3], save_at="nodes")
        return path.trajectory[1:] - path.trajectory[:-1]

    assert increments() == pytest.approx([0, 1.5, 2.5])
    assert increments(final=euler) == pytest.approx([0, 1.5, 2])
