import math
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import flowsolve as fs
from flowsolve.equations.schedules import SCHEDULES
from flowsolve.plans.grids import GRIDS
from flowsolve.solvers import SOLVERS
from flowsolve.testing import assert_order, check_schedule, check_solver
from tests.support import gaussian

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def fresh_registries(monkeypatch):
    for registry in (SOLVERS, SCHEDULES, GRIDS):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
        monkeypatch.setattr(registry, "_installed", None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package's metadata, as pip would write it, on the path."""

    def package(name, entry_points):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(tmp_path)

    return package


def midpoint(f, x, t, h):
    return x + h * f(x + h / 2 * f(x, t), t + h / 2)


def adams2(window):
    if len(window.nodes) == 1:
        return [window.moments[0]]
    slope = window.moments[1] / window.nodes[1]
    return [window.moments[0] - slope, slope]


@pytest.mark.parametrize(
    ("solver", "after_two_steps"),
    [
        (fs.RungeKutta(a=[[2 / 3]], b=[1 / 4, 3 / 4], c=[0, 2 / 3], order=2), 1.625**2),
        (fs.StepSolver(midpoint, order=2), 1.625**2),
        (fs.Multistep(adams2, history=2, order=2), 1.5 + (3 * 1.5 - 1) / 4),
    ],
)
def test_a_new_solver_works_by_name(solver, after_two_steps):
    fs.register_solver("mine", solver)
    assert "mine" in fs.solver_names()
    assert fs.solve(lambda x, t: x, 1.0, solver="mine", steps=2).x == pytest.approx(after_two_steps)
    check_solver("mine")
    with pytest.raises(AssertionError, match="mine on"):
        assert_order("mine", 3)


def test_a_new_schedule_works_by_name():
    schedule = fs.Schedule(lambda t: t * t, lambda t: 2 - 2 * t)
    fs.register_schedule("mine", schedule)
    ode = fs.FlowODE(gaussian.flow(schedule, "data").model, "mine", "data")
    assert fs.solve(ode, 1.0, solver="rk4", steps=100).x == pytest.approx(0.5 / 2, rel=1e-3)
    assert assert_order("rk4", schedule="mine").slope == pytest.approx(4, abs=0.1)
    check_schedule("mine")


def test_a_new_grid_works_by_name():
    def quadratic(steps, span, schedule):
        return span[0] + (span[1] - span[0]) * np.linspace(0, 1, steps + 1) ** 2

    fs.register_grid("mine", quadratic)
    solution = fs.solve(lambda x, t: x, 1.0, solver="euler", steps=2, grid="mine")
    assert (solution.x, solution.times.tolist()) == (1.25 * 1.75, [0, 0.25, 1])
    # On a smooth grid, weights for equal steps keep an order that a rough grid takes away.
    assert_order("ipndm", 2, grid="mine", problem="bare")


@pytest.mark.parametrize(
    ("register", "name", "entry"),
    [
        (fs.register_solver, "euler", fs.UniPC()),
        (fs.register_schedule, "rf", fs.VP()),
        (fs.register_grid, "uniform", fs.Karras()),
    ],
)
def test_taken_names_and_wrong_kinds_raise(register, name, entry):
    register("mine", entry)
    for taken in (name, "mine"):
        with pytest.raises(ValueError, match="replace=True"):
            register(taken, entry)
    with pytest.raises(TypeError, match="must be"):
        register("other", math.pi)
    with pytest.raises(TypeError, match="string"):
        register(entry, "other")


def test_a_replaced_solver_is_not_served_from_a_cache():
    for name, result in [("euler", 2), ("heun", 2.5)]:
        fs.register_solver("mine", fs.get_solver(name), replace=True)
        assert fs.solve(lambda x, t: x, 1.0, solver="mine", steps=1).x == result


def test_entry_points_load_on_first_use(install):
    install(
        "one",
        "[flowsolve.solvers]\ntheirs = flowsolve.solvers.classical:DDIM\n"
        "broken = no_such_module:x\n"
        "wrong = math:pi\n[flowsolve.grids]\ntheirs = flowsolve.plans.grids:uniform\n",
    )
    assert {"theirs", "broken"} < set(fs.solver_names())
    assert fs.solve(lambda x, t: x, 1.0, solver="theirs", grid="theirs", steps=2).x == 2.25
    with pytest.raises(ValueError, match="already registered"):
        fs.register_solver("broken", fs.UniPC())
    for name, source in [("broken", "no_such_module:x"), ("wrong", "math:pi")]:
        with pytest.raises(ImportError, match=f"{name}.*{source}"):
            fs.get_solver(name)


def test_an_entry_point_cannot_take_a_name(install):
    install("one", "[flowsolve.solvers]\nheun = flowsolve.solvers.classical:DDIM\n")
    with pytest.warns(UserWarning, match="'heun'.*taken"):
        fs.solver_names()
    assert fs.solve(lambda x, t: x, 1.0, solver="heun", steps=1).x == 2.5


def test_a_name_from_two_packages_raises(install):
    install("one", "[flowsolve.solvers]\ntwice = flowsolve.solvers.classical:DDIM\n")
    install("two", "[flowsolve.solvers]\ntwice = flowsolve.solvers.unipc:DPMPP\n")
    with pytest.raises(ImportError, match="is both"):
        fs.get_solver("twice")


def test_the_example_plugin_installs_and_passes_its_tests(tmp_path):
    """The new venv borrows this one's packages, so nothing is downloaded."""
    home, source = tmp_path / "venv", tmp_path / "plugin"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    Path(paths["purelib"], "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    shutil.copytree(ROOT / "docs/examples/plugin", source)

    def run(*arguments):
        command = [shutil.which("python", path=paths["scripts"]), "-m", *arguments]
        done = subprocess.run(command, cwd=source, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", ".")
    (source / "flowsolve_example.py").unlink()
    assert "4 passed" in run("pytest")
