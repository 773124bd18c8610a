"""flowsolve's solvers as a ComfyUI node.

Install flowsolve where ComfyUI runs, copy this file into its custom_nodes folder, and connect the
node's output to the sampler input of SamplerCustom or SamplerCustomAdvanced.
"""

import comfy.model_sampling
import comfy.samplers

import flowsolve as fs
import flowsolve_torch as ft


def sample(model, x, sigmas, *, solver, eta, **arguments):
    # KSAMPLER wraps the guider, which wraps the model.
    sampling = model.inner_model.inner_model.model_sampling
    is_flow = isinstance(sampling, comfy.model_sampling.CONST)
    noise_scale = getattr(sampling, "noise_scale", 1.0)
    sampler = ft.k_sampler(solver, flow=is_flow, eta=eta, noise_scale=noise_scale)
    return sampler(model, x, sigmas, **arguments)


class FlowsolveSampler:
    RETURN_TYPES = ("SAMPLER",)
    FUNCTION = "get_sampler"
    CATEGORY = "sampling/custom_sampling/samplers"

    @classmethod
    def INPUT_TYPES(cls):
        solvers = [name for name in fs.solver_names() if not fs.get_solver(name).is_adaptive]
        eta = {"default": 0.0, "min": 0.0, "max": 2.0, "step": 0.05}
        return {"required": {"solver": (solvers, {"default": "default"}), "eta": ("FLOAT", eta)}}

    def get_sampler(self, solver, eta):
        return (comfy.samplers.KSAMPLER(sample, {"solver": solver, "eta": eta}),)


NODE_CLASS_MAPPINGS = {"FlowsolveSampler": FlowsolveSampler}
NODE_DISPLAY_NAME_MAPPINGS = {"FlowsolveSampler": "Sampler (flowsolve)"}
