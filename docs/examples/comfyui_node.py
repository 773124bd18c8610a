"""flowsolve's solvers, grid and profiles as ComfyUI nodes.

Install flowsolve where ComfyUI runs, and copy this file into its custom_nodes folder. Connect the
sampler and the sigmas to SamplerCustom or SamplerCustomAdvanced. Profiles are kept in the folder
models/flowsolve.
"""

from functools import partial
from pathlib import Path

import comfy.model_sampling
import comfy.sample
import comfy.samplers
import folder_paths
import torch

import flowsolve as fs
import flowsolve_torch as ft

PROFILE = "FLOWSOLVE_PROFILE"
PROFILE_FOLDER = Path(folder_paths.models_dir) / "flowsolve"


def sampler_for(sampling, solver, **options):
    """Return flowsolve's sampler for a model's `model_sampling`."""
    if not isinstance(sampling, comfy.model_sampling.CONST):
        sigma_range = (float(sampling.sigma_min), float(sampling.sigma_max))
        return ft.k_sampler(solver, sigma_range=sigma_range, **options)

    # A flow's table of sigmas passes shift / (1 + shift) halfway. The attribute `shift` is of no
    # use, as it is a logarithm for Flux.
    halfway = float(sampling.sigmas[len(sampling.sigmas) // 2 - 1])
    noise_scale = getattr(sampling, "noise_scale", 1.0)
    shift = halfway / (1 - halfway)
    return ft.k_sampler(solver, flow=True, shift=shift, noise_scale=noise_scale, **options)


def sampler_inside(model, solver, eta=0.0):
    """Return flowsolve's sampler for the denoiser that KSAMPLER passes to its function."""
    guider = model.inner_model
    return sampler_for(
        guider.inner_model.model_sampling,
        solver,
        eta=eta,
        network=guider.inner_model.diffusion_model,
        guidance=getattr(guider, "cfg", None),
    )


def sample(model, x, sigmas, *, solver, eta, **arguments):
    return sampler_inside(model, solver, eta)(model, x, sigmas, **arguments)


def solver_inputs():
    solvers = [name for name in fs.solver_names() if not fs.get_solver(name).is_adaptive]
    return {
        "solver": (solvers, {"default": "default"}),
        "eta": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 2.0, "step": 0.05}),
    }


class FlowsolveSampler:
    DESCRIPTION = "Takes the steps with one of flowsolve's solvers, or with a profile."
    CATEGORY = "sampling/custom_sampling/samplers"
    RETURN_TYPES = ("SAMPLER",)
    FUNCTION = "get_sampler"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": solver_inputs(), "optional": {"profile": (PROFILE,)}}

    def get_sampler(self, solver, eta, profile=None):
        return (comfy.samplers.KSAMPLER(sample, {"solver": profile or solver, "eta": eta}),)


class FlowsolveScheduler:
    DESCRIPTION = "Gives the solver's own sigmas. Set the solver and eta as in the sampler."
    CATEGORY = "sampling/custom_sampling/schedulers"
    RETURN_TYPES = ("SIGMAS",)
    FUNCTION = "get_sigmas"

    @classmethod
    def INPUT_TYPES(cls):
        required = {
            "model": ("MODEL",),
            "latent": ("LATENT",),
            "steps": ("INT", {"default": 20, "min": 1, "max": 10000}),
            "denoise": ("FLOAT", {"default": 1.0, "min": 0.0, "max": 1.0, "step": 0.01}),
        }
        return {"required": required | solver_inputs(), "optional": {"profile": (PROFILE,)}}

    def get_sigmas(self, model, latent, steps, denoise, solver, eta, profile=None):
        if denoise == 0:
            return (torch.empty(0),)

        # The grid starts at the sigma that `denoise` gives with ComfyUI's "simple" scheduler.
        sampling = model.get_model_object("model_sampling")
        start = float(sampling.sigmas[max(round(denoise * len(sampling.sigmas)) - 1, 0)])
        shape = comfy.sample.fix_empty_latent_channels(model, latent["samples"]).shape
        sampler = sampler_for(sampling, profile or solver, eta=eta)
        return (sampler.sigmas(steps, shape, start=start),)


class FlowsolveCalibrate:
    DESCRIPTION = "Fits a profile to a guider and saves it. Give an empty latent with a batch of 8."
    CATEGORY = "sampling/custom_sampling"
    RETURN_TYPES = (PROFILE,)
    FUNCTION = "calibrate"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        required = {
            "noise": ("NOISE",),
            "guider": ("GUIDER",),
            "latent": ("LATENT",),
            "name": ("STRING", {"default": "profile"}),
            "overwrite": ("BOOLEAN", {"default": False}),
        }
        return {"required": required}

    def calibrate(self, noise, guider, latent, name, overwrite):
        path = profile_path(f"{name}.json")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; choose another name, or turn on overwrite")

        # The model is loaded, and has its conditions, only while the guider runs a sampler.
        model = guider.model_patcher
        empty = comfy.sample.fix_empty_latent_channels(model, latent["samples"])
        start = noise.generate_noise({**latent, "samples": empty})
        sigmas = torch.tensor([float(model.get_model_object("model_sampling").sigma_max), 0.0])
        sampler = comfy.samplers.KSAMPLER(partial(fit_and_save, path))
        guider.sample(start, empty, sampler, sigmas, seed=noise.seed)
        return (fs.Profile.load(path),)


def fit_and_save(path, model, x, sigmas, extra_args, callback, disable):
    profile = sampler_inside(model, "default").calibrate(model, x, extra_args)
    path.parent.mkdir(parents=True, exist_ok=True)
    profile.save(path, overwrite=True)
    return x


class FlowsolveLoadProfile:
    DESCRIPTION = "Loads a profile from models/flowsolve."
    CATEGORY = "loaders"
    RETURN_TYPES = (PROFILE,)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"name": (sorted(path.name for path in PROFILE_FOLDER.glob("*.json")),)}
        }

    @classmethod
    def IS_CHANGED(cls, name):
        return profile_path(name).stat().st_mtime_ns

    def load(self, name):
        return (fs.Profile.load(profile_path(name)),)


def profile_path(name):
    """Return a profile's file. A workflow may come from anyone, so it cannot name a folder."""
    if Path(name).name != name:
        raise ValueError(f"a profile's name must be a plain file name, not {name!r}")
    return PROFILE_FOLDER / name


NODE_CLASS_MAPPINGS = {
    "FlowsolveSampler": FlowsolveSampler,
    "FlowsolveScheduler": FlowsolveScheduler,
    "FlowsolveCalibrate": FlowsolveCalibrate,
    "FlowsolveLoadProfile": FlowsolveLoadProfile,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "FlowsolveSampler": "Sampler (flowsolve)",
    "FlowsolveScheduler": "Scheduler (flowsolve)",
    "FlowsolveCalibrate": "Calibrate Profile (flowsolve)",
    "FlowsolveLoadProfile": "Load Profile (flowsolve)",
}
