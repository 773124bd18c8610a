"""What the scheduler reads from a config and from `set_timesteps`, and what it saves."""

import copy
import json
import math
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

import flowsolve as fs
from flowsolve_torch import Scheduler
from tests.flowsolve_torch.pipelines.test_model_types import sample
from tests.support import gaussian
from tests.support.tiny_pipelines import SD_BETAS, WAN_FLOW

STORED = Path(__file__).with_name("stored")
FLOW = {"shift": 3.0}
SHIFTED = pytest.approx([1, 0.9, 0.75, 0.5, 0])
PLAN = fs.make_plan(gaussian.flow(), solver="unipc", times=[0, 0.2, 0.4, 0.7, 1])


def sigmas_of(config, steps=4, grid=None, **arguments):
    scheduler = Scheduler.from_config(config, solver="ddim", grid=grid)
    scheduler.set_timesteps(steps, **arguments)
    return scheduler.sigmas.tolist()


def reloaded(scheduler, folder):
    scheduler.save_pretrained(folder)
    return type(scheduler).from_pretrained(folder)


@pytest.mark.parametrize(
    "original",
    [
        FlowMatchEulerDiscreteScheduler(**FLOW),
        UniPCMultistepScheduler(**WAN_FLOW),
        diffusers.DPMSolverMultistepScheduler(**WAN_FLOW),
        FlowMatchEulerDiscreteScheduler.from_config({**WAN_FLOW, "flow_shift": 7}, shift=3.0),
        UniPCMultistepScheduler.from_config({"shift": 7}, **WAN_FLOW),
    ],
    ids=lambda original: type(original).__name__,
)
def test_a_flow_keeps_its_timesteps_however_it_travels(original, tmp_path):
    scheduler = Scheduler.from_config(original.config)
    original.save_pretrained(tmp_path)
    original.set_timesteps(4)
    for each in (scheduler, Scheduler.from_pretrained(tmp_path), reloaded(scheduler, tmp_path)):
        assert sigmas_of(each.config) == original.sigmas.tolist()
        assert each.ode.shift == 3
        assert (each.ode.schedule, each.ode.prediction) == (fs.RF(), "velocity")


@pytest.mark.parametrize("kind", ["exponential", "linear"])
@pytest.mark.parametrize("terminal", [None, 0.1])
def test_dynamic_and_terminal_shifts_are_the_original_ones(kind, terminal):
    original = FlowMatchEulerDiscreteScheduler(
        shift=2.0, use_dynamic_shifting=True, time_shift_type=kind, shift_terminal=terminal
    )
    arguments = {"sigmas": [1, 0.8, 0.3, 0.1], "mu": 1.3}
    original.set_timesteps(**arguments)
    assert sigmas_of(original.config, **arguments) == pytest.approx(original.sigmas.tolist())


@pytest.mark.parametrize(
    "original",
    [
        diffusers.PNDMScheduler(**SD_BETAS, skip_prk_steps=True),
        diffusers.DDPMScheduler(beta_schedule="sigmoid", num_train_timesteps=200),
        diffusers.EulerDiscreteScheduler(trained_betas=np.linspace(0.001, 0.01, 1000)),
        diffusers.CogVideoXDDIMScheduler(rescale_betas_zero_snr=True),
    ],
    ids=lambda original: type(original).__name__,
)
def test_vp_tables_are_the_original_ones(original, tmp_path):
    table = reloaded(Scheduler.from_config(original.config), tmp_path).alphas_cumprod
    torch.testing.assert_close(table, original.alphas_cumprod)
    schedule = Scheduler.from_config(original.config).ode.schedule
    times = torch.linspace(1, 0, len(table) + 1, dtype=torch.float64)[1:]
    torch.testing.assert_close(schedule.alpha(times).float() ** 2, table.float())


def test_the_grid_is_chosen_in_order():
    passed = [1, 0.5, 0.25, 0.1]
    assert sigmas_of(FLOW, grid="uniform", sigmas=passed) == [1, 0.75, 0.5, 0.25, 0]
    assert sigmas_of(FLOW, sigmas=passed) == pytest.approx([1, 0.75, 0.5, 0.25, 0])
    assert sigmas_of(FLOW, sigmas=[1, 0.75, 0.5, 0.25]) == SHIFTED
    assert sigmas_of({"shift": 1}, 2, timesteps=[800, 123.5]) == pytest.approx([0.8, 0.1235, 0])
    assert sigmas_of(FLOW, mu=9.0) == SHIFTED
    scheduler = Scheduler(SD_BETAS, solver="ipndm", grid="auto")
    scheduler.set_timesteps(4)
    assert scheduler.plan == fs.make_plan(scheduler.ode, solver="ipndm", steps=4)


def test_vp_sigmas_are_the_original_eulers():
    sigmas = diffusers.schedulers.AysSchedules["StableDiffusionXLSigmas"]
    original = diffusers.EulerDiscreteScheduler(**SD_BETAS)
    scheduler = Scheduler.from_config(original.config, solver="ddim")
    for each in (original, scheduler):
        each.set_timesteps(sigmas=sigmas)
    torch.testing.assert_close(scheduler.timesteps, original.timesteps, atol=0.02, rtol=0)
    assert scheduler.sigmas.tolist() == pytest.approx(sigmas, rel=1e-4)


def test_sigmas_with_timesteps_set_the_models_clock():
    original = FlowMatchEulerDiscreteScheduler(**FLOW)
    scheduler = Scheduler.from_config(original.config, solver="euler")
    for each in (original, scheduler):
        each.set_timesteps(sigmas=[1, 0.5, 0.2], timesteps=[1000, 500, 200])
    torch.testing.assert_close(scheduler.timesteps, original.timesteps)
    torch.testing.assert_close(scheduler.sigmas, original.sigmas)


def test_cosmos_karras_grid_has_one_call_more_and_no_shift():
    r = np.linspace(200 ** (1 / 7), 0.01 ** (1 / 7), 7) ** 7
    sigmas = sigmas_of({"shift": 1}, 6, shift=5, use_kerras_sigma=True)
    assert sigmas == pytest.approx([*(r / (1 + r)), 0])


def test_options_and_later_changes_replace_the_models_keys():
    assert sigmas_of(Scheduler.from_config({"shift": 7.0}, flow_shift=3.0).config) == SHIFTED
    scheduler = Scheduler.from_config(SD_BETAS)
    scheduler.register_to_config(prediction_type="v_prediction")
    scheduler.set_timesteps(2)
    assert scheduler.ode.prediction == "v"


@pytest.mark.parametrize(
    "original",
    [
        DDIMScheduler(**SD_BETAS, clip_sample=False, steps_offset=1),
        FlowMatchEulerDiscreteScheduler(shift=3.0, base_shift=0.3),
        UniPCMultistepScheduler(solver_order=3, **WAN_FLOW),
    ],
    ids=lambda original: type(original).__name__,
)
def test_the_original_scheduler_comes_back(original):
    back = type(original).from_config(Scheduler.from_config(original.config, solver="heun").config)
    assert all(back.config[key] == value for key, value in original.config.items() if key[0] != "_")
    assert "solver" not in back.config


@pytest.mark.parametrize(
    ("solver", "grid"),
    [
        (fs.UniPC(order=2, variant="bh2"), fs.Shifted(np.float32(5))),
        (fs.RungeKutta(a=[[2 / 3]], b=[1 / 4, 3 / 4], c=[0, 2 / 3], order=2), fs.LogSNR(0.1, 9)),
        (fs.get_solver("dpmpp"), fs.Karras(rho=3)),
        ("heun", "uniform"),
        (PLAN, None),
    ],
)
def test_solvers_and_grids_travel(solver, grid, tmp_path):
    scheduler = Scheduler.from_config(FLOW, solver=solver, grid=grid)
    expected = fs.make_plan(gaussian.flow(), solver=solver, steps=4, grid=grid)
    copies = copy.deepcopy(scheduler), Scheduler.from_config(scheduler.config)
    for each in (*copies, reloaded(scheduler, tmp_path)):
        each.set_timesteps(4)
        assert each.plan.times == pytest.approx(expected.times)
        assert each.plan.coefficients[-1].next_state == tuple(
            (lag, pytest.approx(weight)) for lag, weight in expected.coefficients[-1].next_state
        )


def test_code_is_copied_but_not_saved(tmp_path):
    Scheduler.from_config(FLOW).save_pretrained(tmp_path)
    scheduler = Scheduler.from_config(FLOW, grid=lambda n, span, _: np.linspace(*span, n + 1) ** 2)
    twin = Scheduler.from_config(copy.deepcopy(scheduler).config)
    twin.set_timesteps(2)
    assert twin.plan.times == (0, 0.25, 1)
    with pytest.raises(ValueError, match=r"fs\.register_grid"):
        scheduler.save_pretrained(tmp_path)
    assert sigmas_of(Scheduler.from_pretrained(tmp_path).config) == SHIFTED


def test_a_subclass_name_does_not_make_a_flow(tmp_path):
    class FlowRecorder(Scheduler):
        pass

    assert reloaded(FlowRecorder.from_config(SD_BETAS), tmp_path).ode.prediction == "noise"


def test_version_1_loads():
    saved = json.loads((STORED / "version_1.json").read_text())
    scheduler = Scheduler.from_config(saved)
    scheduler.set_timesteps(4)
    expected = fs.make_plan(
        gaussian.flow(), solver=fs.UniPC(3, "bh2"), times=[0, 0.1, 0.25, 0.5, 1]
    )
    assert scheduler.sigmas.tolist() == SHIFTED
    assert dict(scheduler.plan.coefficients[2].next_state) == pytest.approx(
        dict(expected.coefficients[2].next_state)
    )


def test_a_plan_raises_for_another_run():
    dynamic = {**FLOW, "use_dynamic_shifting": True}
    scheduler = Scheduler.from_config(dynamic, solver=PLAN, plan_mu=0.8)
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25], mu=0.8)
    assert scheduler.plan == PLAN
    with pytest.raises(ValueError, match="takes 4 steps, not 5"):
        scheduler.set_timesteps(5, mu=0.8)
    with pytest.raises(ValueError, match=r"mu=0\.8, not mu=1\.1"):
        scheduler.set_timesteps(4, mu=1.1)
    with pytest.raises(ValueError, match=r"mu=None, not mu=0\.8"):
        Scheduler.from_config(scheduler.config, solver=PLAN).set_timesteps(4, mu=0.8)
    Scheduler.from_config(FLOW, solver=PLAN).set_timesteps(4, mu=0.8)  # this config ignores mu


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (FLOW, {"inverse": True, "eta": 1.0}, "cannot be inverted"),
        (FLOW, {"solver": "heun", "eta": 1.0}, "cannot add noise"),
        (diffusers.LCMScheduler(), {"eta": 1.0}, "leave eta= out"),
        ({**WAN_FLOW, "prediction_type": "v_prediction"}, {}, "unknown prediction_type"),
        ({**FLOW, "stochastic_sampling": True}, {"solver": "unipc"}, "stochastic_sampling"),
        (diffusers.MiniMaxH3Scheduler(), {"solver": "heun"}, "MiniMaxH3Scheduler"),
        ({"_class_name": "FutureScheduler", **SD_BETAS}, {}, "FutureScheduler"),
        ({}, {}, "neither a VP model nor a flow"),
        ({"shift": -1}, {}, "shift must be positive"),
        ({**FLOW, "flowsolve_version": 4}, {}, "upgrade flowsolve"),
        ({**FLOW, "solver": {"type": "Path"}}, {}, "unknown solver type"),
        (SD_BETAS, {"shift": 3}, "is for flows"),
        (SD_BETAS, {"stochastic_sampling": True}, "would have no effect"),
        (FlowMatchEulerDiscreteScheduler(), {"prediction_type": "epsilon"}, "would have no effect"),
        (FLOW, {"solver_order": 3}, "choose from solver, grid"),
        (FLOW, {"solver": "eulr"}, "choose from .*euler"),
        (FLOW, {"solver": "dopri5"}, "has no plan"),
        (FLOW, {"solver": PLAN, "grid": "karras"}, "its own grid"),
        (SD_BETAS, {"solver": PLAN}, "made for the schedule 'rf'"),
    ],
)
def test_bad_configs_raise_by_name(config, options, message):
    with pytest.raises(ValueError, match=message):
        Scheduler.from_config(config, **options)


@pytest.mark.parametrize(
    ("config", "steps", "arguments", "message"),
    [
        (FLOW, 0, {}, "num_inference_steps must be"),
        (FLOW, None, {"sigmas": [1, 0.5, 0.6]}, "entry 2"),
        (FLOW, None, {"sigmas": [14.6, 1]}, "between 1"),
        (FLOW, 3, {"sigmas": [1, 0.5]}, "same length"),
        (FLOW, 2, {"sigmas": [1, 0.5], "timesteps": [900]}, "same length"),
        ({**FLOW, "use_dynamic_shifting": True}, 3, {}, "`mu` must be passed"),
        (FLOW, 3, {"mu": math.nan}, "mu must be finite"),
        (SD_BETAS, None, {"sigmas": [0.1, 5]}, "must fall"),
        (FLOW, None, {"sigmas": [0.1, 0.5, 0.9]}, "must fall.*highest first"),
        (FLOW, None, {"timesteps": [100, 900]}, "must fall.*highest first"),
        (FLOW, None, {"sigmas": [0]}, "no step"),
        (SD_BETAS, None, {"sigmas": [29.2292, 5.5, 0.65, 0.0292, 0]}, r"between 14\.6.*29\.2"),
        (SD_BETAS, 3, {"shift": 3}, "for flows"),
    ],
)
def test_bad_grids_raise_by_name(config, steps, arguments, message):
    with pytest.raises(ValueError, match=message):
        sigmas_of(config, steps, **arguments)


def test_an_assignment_to_the_config_is_obeyed():
    scheduler = Scheduler.from_config({"shift": 7.0})
    scheduler.config.shift = 3.0
    scheduler.config["prediction_type"] = "sample"
    scheduler.set_timesteps(4)
    assert (scheduler.sigmas.tolist(), scheduler.ode.prediction) == (SHIFTED, "data")


def test_only_a_vp_model_has_a_table_and_a_v_target():
    x = torch.ones(1)
    assert not hasattr(Scheduler.from_config(diffusers.EDMEulerScheduler()), "alphas_cumprod")
    with pytest.raises(ValueError, match="noise - sample"):
        Scheduler.from_config(FLOW).get_velocity(x, x, 500)


def test_the_old_scheduler_brings_the_shift_that_it_was_set_to():
    original = FlowMatchEulerDiscreteScheduler(shift=7.0)
    original.set_shift(3.0)
    assert sigmas_of(original, sigmas=[1, 0.75, 0.5, 0.25]) == SHIFTED


def test_a_saved_stochastic_config_opens_and_runs_once_told_to_draw_no_noise():
    saved = json.loads((STORED / "version_1.json").read_text())
    scheduler = Scheduler.from_config({**saved, "stochastic_sampling": True})
    with pytest.raises(ValueError, match="stochastic_sampling"):
        scheduler.set_timesteps(4)
    scheduler = Scheduler.from_config(scheduler.config, stochastic_sampling=False)
    scheduler.set_timesteps(4)
    assert scheduler.sigmas.tolist() == SHIFTED


@pytest.mark.parametrize(
    "name", ["RePaint", "CMStochasticIterative", "ScoreSdeVe", "MiniMaxH3", "Helios", "DDIMInverse"]
)
def test_a_class_with_an_interface_of_its_own_comes_back_as_it_is(name, tmp_path):
    original = getattr(diffusers, f"{name}Scheduler")()
    original.save_pretrained(tmp_path)
    for source in (
        original,
        original.config,
        dict(original.config),
        original.load_config(tmp_path),
    ):
        result = Scheduler.from_config(source)
        assert type(result) is type(original)
        assert all(
            result.config[key] == original.config[key] for key in original.config if key[0] != "_"
        )


def test_a_scheduler_with_steps_that_diffusers_lacks_raises():
    class MyScheduler(DDIMScheduler):
        def step(self, *arguments):
            return arguments

    with pytest.raises(ValueError, match="MyScheduler is not a scheduler of diffusers"):
        Scheduler.from_config(MyScheduler())


@pytest.mark.parametrize("name", ["LCMScheduler", "TCDScheduler", "FlowMatchHeunDiscreteScheduler"])
def test_classes_with_the_same_keys_need_a_name_or_the_scheduler_itself(name, tmp_path):
    cls = getattr(diffusers, name)
    ours = Scheduler.from_config(DDIMScheduler().config, solver="heun")
    ours.save_pretrained(tmp_path)
    for source in (
        cls(),
        cls.from_config(ours.config).config,
        cls.from_pretrained(tmp_path).config,
    ):
        config = Scheduler.from_config(source).config
        assert (config["original_class"], config["solver"]) == (name, None)

    alive = cls()
    for config in (alive.config, cls().config):
        with pytest.raises(ValueError, match="pass the scheduler itself"):
            Scheduler.from_config(config)


VERSION_2 = json.loads((STORED / "version_2.json").read_text())
# The default solver improves between releases, so the release sampled these with a fixed one.
ON_THE_DEFAULT_SOLVER = {"ddpm", "euler", "sd3", "wan with noise", "inverse", "edm", "svd"}


@pytest.mark.parametrize("name", VERSION_2)
def test_version_2_gives_the_samples_that_it_gave(name):
    arguments = {
        "flow map": {"sigmas": [1, 0.9, 0.7, 0.4, 0.1]},
        "ltx": {"sigmas": [1, 0.9, 0.7, 0.4, 0.1, 0]},
    }.get(name, {"num_inference_steps": 12})
    options = {"solver": "dpmpp", "grid": "uniform"} if name in ON_THE_DEFAULT_SOLVER else {}
    scheduler = Scheduler.from_config(VERSION_2[name]["config"], **options)
    result = sample(scheduler, arguments).flatten()[:4]
    assert result.tolist() == pytest.approx(VERSION_2[name]["sample"], rel=2e-3, abs=2e-3)
