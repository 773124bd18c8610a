"""The commands run their networks on the accelerator, and give the CPU's result."""

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import flowsolve as fs
from flowsolve.cli import main
from tests.device.helpers import CPU, Network, normal

ACCELERATOR = torch.device("sim:0")
PLACED_NETWORK = Network().to("sim:1")
CPU_NETWORK = Network()


def run(*arguments):
    assert not main([*map(str, arguments), "--traceback"])


def sample(model, out, *options):
    run("sample", model, "-o", out, "--samples", 4, *options)
    return np.load(out)


@pytest.fixture
def pipeline_folder(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(
        4,
        block_out_channels=[4],
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
        **blocks,
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    return tmp_path / "pipeline"


def test_rectify_and_sampling_from_its_folder(tmp_path, layer_devices, monkeypatch):
    folder = tmp_path / "run"
    np.save(tmp_path / "data.npy", normal(64, 2).numpy())
    run("rectify", tmp_path / "data.npy", "-o", folder, "--steps", 3, "--pairs", 16)
    assert layer_devices == {ACCELERATOR}

    for steps in (1, 3):
        layer_devices.clear()
        samples = sample(folder, tmp_path / f"device-{steps}.npy", "--steps", steps)
        assert layer_devices == {ACCELERATOR}

        layer_devices.clear()
        with monkeypatch.context() as patch:
            patch.setenv("ACCELERATE_USE_CPU", "true")
            expected = sample(folder, tmp_path / f"cpu-{steps}.npy", "--steps", steps)
        assert layer_devices == {CPU}
        np.testing.assert_allclose(samples, expected, atol=1e-5)


def test_a_pretrained_pipeline_runs_on_the_accelerator(pipeline_folder, tmp_path, layer_devices):
    samples = sample(pipeline_folder, tmp_path / "samples.npy", "--steps", 2)
    assert layer_devices == {ACCELERATOR}
    assert samples.shape == (4, 3, 4, 4)


def test_sampling_a_network_where_its_module_put_it(tmp_path, layer_devices):
    samples = sample(f"{__name__}:PLACED_NETWORK", tmp_path / "device.npy", "--shape", 2)
    assert layer_devices == {torch.device("sim:1")}

    expected = sample(f"{__name__}:CPU_NETWORK", tmp_path / "cpu.npy", "--shape", 2)
    np.testing.assert_allclose(samples, expected, atol=1e-6)


def test_compare(capsys):
    def table(name):
        run("compare", f"{__name__}:{name}", "--shape", 2, "--calls", 4, "--solvers", "euler")
        return [line for line in capsys.readouterr().out.splitlines() if "euler" in line]

    assert table("PLACED_NETWORK") == table("CPU_NETWORK") != []


def test_calibrate(tmp_path):
    def times(name):
        out = tmp_path / f"{name}.json"
        run("calibrate", f"{__name__}:{name}", "--shape", 2, "--calls", 3, "-o", out)
        return fs.Plan.load(out).times

    assert times("PLACED_NETWORK") == pytest.approx(times("CPU_NETWORK"))
