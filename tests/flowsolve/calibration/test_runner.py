"""What a calibration's runs cost in calls and memory, and how they are stored for resuming."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import flowsolve as fs
from flowsolve.calibration.runner import _plan_key
from flowsolve.testing.problems import GaussianMixture
from tests.support.gaussian import velocity

FLOW = GaussianMixture.random(4, 8).ode()
NOISE, FRESH = np.random.default_rng(0).normal(size=(2, 96, 8))


def calibrate(*arguments, **options):
    return fs.calibrate(*arguments, progress=False, **options)


class Counted:
    def __init__(self, fails_after=np.inf):
        self.sizes, self.fails_after = [], fails_after

    def __call__(self, x, t):
        if sum(self.sizes) > self.fails_after:
            raise KeyboardInterrupt
        self.sizes.append(len(x))
        return FLOW.model(x, t)


def test_the_cost_is_stated_and_capped(capsys):
    with pytest.raises(ValueError, match=r"takes \d+ .* max_cost=100"):
        calibrate(model := Counted(), NOISE, max_cost=100)
    assert not model.sizes
    report = fs.calibrate(model, NOISE, max_cost=1000).report
    assert 800 < sum(model.sizes) == report.cost <= 1000
    assert capsys.readouterr().err == f"calibrating with {report.cost} single-sample calls\n"


def test_an_interrupted_calibration_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        calibrate(Counted(fails_after=500), NOISE[:8], resume=tmp_path)
    resumed = calibrate(model := Counted(), NOISE[:8], resume=tmp_path)
    assert sum(model.sizes) < resumed.report.cost - 400
    assert resumed.report.checks == calibrate(Counted(), NOISE[:8]).report.checks
    for other in ((velocity, NOISE[:8]), (Counted(), FRESH[:8])):
        with pytest.raises(ValueError, match="another folder"):
            calibrate(*other, resume=tmp_path)
    for run in tmp_path.glob("fit/0-*"):
        content = run.read_bytes()
        run.write_bytes(content[:1000] + bytes(8) + content[1008:])
    with pytest.raises(ValueError, match="damaged; delete it"):
        calibrate(Counted(), NOISE[:8], resume=tmp_path)


def test_large_samples_go_one_at_a_time_and_little_of_them_is_kept():
    def model(x, t):
        assert len(x) == 1
        return velocity(x, t)

    noise = np.random.default_rng(0).standard_normal((4, 70_000), np.float32)
    tracemalloc.start()
    calibrate(model, noise, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 70e6  # the references whole would take 215 MB


def test_runs_have_the_file_names_that_release_0_2_gave_them():
    stored = fs.Plan.load(Path(__file__).parents[1] / "plans" / "plan-v1.json")
    assert _plan_key(stored) == "aead6bcaf44067aa"
    assert _plan_key(fs.make_plan(velocity, solver="euler", steps=1)) == "74f5fd489d2a9e24"
