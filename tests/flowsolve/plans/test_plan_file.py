import json
from pathlib import Path

import numpy as np
import pytest

import flowsolve as fs
from tests.support.gaussian import LINEAR_BETAS, SCHEDULES, exact, flow, velocity

VERSION_1 = Path(__file__).parent / "plan-v1.json"
TABLE = flow(SCHEDULES["table"], "noise")


def test_a_version_1_plan_opens_whole(tmp_path):
    plan = fs.Plan.load(VERSION_1)
    assert (plan.calls, plan.report.model, plan.report.state_shape) == (4, "model", (2,))
    assert fs.solve(TABLE, 1.0, solver=plan).x == pytest.approx(exact(SCHEDULES["table"]), abs=1e-4)
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("solver", ["default", "rk4", fs.UniPC(4, start="full")])
def test_a_plan_loads_to_the_same_bits(solver, tmp_path):
    plan = fs.make_plan(TABLE, solver=solver, steps=7)
    plan.save(tmp_path / "plan.json")
    loaded = fs.Plan.load(tmp_path / "plan.json")
    assert loaded == plan
    assert fs.solve(TABLE, 1.0, solver=loaded).x == fs.solve(TABLE, 1.0, solver=solver, steps=7).x


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_an_editor_is_the_same(encoding, tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent=2, sort_keys=True)
    (tmp_path / "plan.json").write_bytes(
        text.replace(".0,\n", ",\n").replace("\n", "\r\n").encode(encoding)
    )
    assert fs.Plan.load(tmp_path / "plan.json") == fs.Plan.load(VERSION_1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[]", "not a flowsolve plan"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "upgrade"),
        (lambda text: text.replace('"rows"', '"row"'), "'rows' is missing"),
        (lambda text: text.replace("[[1, ", "[[9, ", 1), "lag"),
        (lambda text: text.replace("[[1, ", "[[1, 1e-9], [1, ", 1), "checksum"),
    ],
)
def test_damage_raises_with_the_reason(damage, message, tmp_path):
    (tmp_path / "plan.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message):
        fs.Plan.load(tmp_path / "plan.json")


def test_a_plan_keeps_to_its_schedule_and_span_but_not_to_a_prediction_type():
    plan = fs.Plan.load(VERSION_1)
    rounded = flow(fs.VP(betas=LINEAR_BETAS.astype(np.float32)), "v")
    assert fs.solve(rounded, 1.0, solver=plan).x == pytest.approx(
        fs.solve(TABLE, 1.0, solver=plan).x
    )
    for ode in (velocity, flow(SCHEDULES["linear"], "noise")):
        with pytest.raises(ValueError, match="schedule"):
            fs.solve(ode, 1.0, solver=plan)
    for arguments in ({"span": (0, 0.5)}, {"steps": 5}, {"grid": "karras"}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            fs.solve(TABLE, 1.0, solver=plan, **arguments)


def test_a_fitted_plan_keeps_to_its_sample_shape_unless_told():
    plan, truth = fs.Plan.load(VERSION_1), pytest.approx(exact(SCHEDULES["table"]), abs=1e-4)
    for shape in [(2,), (5, 2)]:
        assert fs.solve(TABLE, np.ones(shape), solver=plan).x == truth
    for shape in [(5, 16), (2, 16), (5, 3, 2), (16,)]:
        with pytest.raises(ValueError, match=r"shape \(2,\).*for_any_shape"):
            fs.solve(TABLE, np.ones(shape), solver=plan)
        assert fs.solve(TABLE, np.ones(shape), solver=plan.for_any_shape()).x == truth


def test_saving_overwrites_only_when_asked(tmp_path):
    plan, path = fs.Plan.load(VERSION_1), tmp_path / "plan.json"
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        plan.save(path)
    assert path.read_text() == "mine"
    plan.save(path, overwrite=True)
    assert fs.Plan.load(path) == plan
    assert list(tmp_path.iterdir()) == [path]


def test_a_plan_beyond_a_flows_times_raises():
    plan = fs.make_plan(lambda x, t: x, steps=4, span=(0, 10))
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        fs.solve(fs.FlowODE(lambda x, t: x, prediction="data"), 1.0, solver=plan)
