"""A saved pipeline in a new process."""

import json
import subprocess
import sys

import diffusers

from flowsolve_torch import Scheduler

LOAD = """
import sys
import flowsolve_torch
assert not {"torch", "diffusers"} & sys.modules.keys()
import diffusers
print(diffusers.DiffusionPipeline.from_pretrained(sys.argv[1], unet=None).scheduler)
"""


def test_importing_the_package_is_enough(tmp_path):
    scheduler = Scheduler.from_config(diffusers.DDPMScheduler(), solver="heun")
    diffusers.DDPMPipeline(None, scheduler).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["scheduler"] == ["flowsolve_torch.scheduler", "Scheduler"]  # as 0.1.0 wrote it
    loaded = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert loaded.stdout.strip() == repr(scheduler), loaded.stderr
