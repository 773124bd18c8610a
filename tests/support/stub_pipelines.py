"""Real pipeline classes around stand-in networks, one for each way of driving a scheduler.

A stand-in is a smooth, nonlinear function of the latent and the time that it is given, so any
difference in either shows in the result.
"""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import diffusers as d
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition

from tests.support import tiny_pipelines
from tests.support.tiny_pipelines import SD_BETAS, Tiny, _random

TEXT = {"prompt_embeds": _random(1, 3, 8), "negative_prompt_embeds": _random(1, 3, 8, seed=2)}
MASKS = {
    "prompt_attention_mask": torch.ones(1, 3),
    "negative_prompt_attention_mask": torch.ones(1, 3),
}
LEVELS = [1, 0.9, 0.7, 0.4, 0.1]


class Output(tuple):
    sample = predicted_image_embedding = image_embeds = property(lambda self: self[0])


class Part(torch.nn.Module):
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, **config):
        super().__init__()
        self.config, self.weight = FrozenDict(config), torch.nn.Parameter(torch.ones(()))

    def having(self, **attributes):
        self.__dict__.update(attributes)
        return self


class Network(Part):
    def __init__(self, period=1000, read=lambda x: x, bare=False, **config):
        super().__init__(**config)
        self.period, self.read, self.bare = period, read, bare

    def cache_context(self, *arguments, **options):
        return nullcontext()

    def forward(self, *arguments, **named):
        x = self.read(
            arguments[0] if arguments else named.get("hidden_states", named.get("sample"))
        )
        times = (named[key] for key in ("timestep", "timestep_ratio", "r") if key in named)
        t = torch.as_tensor(arguments[1] if len(arguments) > 1 else next(times)) / self.period
        output = torch.sin(x + t.reshape(*t.shape, *[1] * (x.ndim - t.ndim))) / 2 + x / 2
        return output if self.bare else Output((output,))


def autoencoder(encode=lambda image: image, **config):
    def encoded(image, **options):
        latents = encode(image)
        spread = SimpleNamespace(mode=lambda: latents, sample=lambda generator=None: latents)
        return FrozenDict(latent_dist=spread, latents=latents)

    def decoded(latents, **options):
        return {"sample": latents / 100, 0: latents / 100}

    config = {"block_out_channels": (4,), "scaling_factor": 1.0, "force_upcast": False, **config}
    return Part(**config).having(encode=encoded, decode=decoded)


def build(name, inputs, **parts):
    kind = getattr(d, f"{name}Pipeline")
    required = inspect.signature(kind).parameters.values()
    absent = {each.name: None for each in required if each.default is each.empty}
    return Tiny(kind(**{**absent, **parts}), inputs)


def swapped(tiny, scheduler, **inputs):
    tiny.pipe.scheduler = scheduler
    return Tiny(tiny.pipe, {**tiny.inputs, **inputs})


def playground(task="text"):
    return swapped(tiny_pipelines.sdxl(task), d.EDMDPMSolverMultistepScheduler())


def stable_video():
    unet = Network(1, lambda x: x[:, :, :3], in_channels=6, addition_time_embed_dim=1)
    unet.having(add_embedding=SimpleNamespace(linear_1=SimpleNamespace(in_features=3)))
    scheduler = d.EulerDiscreteScheduler(
        **{**SD_BETAS, "prediction_type": "v_prediction", "timestep_type": "continuous"},
        **{"use_karras_sigmas": True, "sigma_min": 0.002, "sigma_max": 700.0},
        timestep_spacing="leading",
    )
    inputs = {"image": _random(1, 3, 8, 8).sigmoid(), "height": 8, "width": 8, "num_frames": 2}
    encoder = Part().having(forward=lambda image: Output((torch.zeros(1, 8),)))
    parts = {"unet": unet, "vae": autoencoder(), "image_encoder": encoder}
    parts["feature_extractor"] = Part().having(
        forward=lambda images, **_: SimpleNamespace(pixel_values=images)
    )
    return build("StableVideoDiffusion", inputs, scheduler=scheduler, **parts)


def _cosmos(name, scheduler, **inputs):
    guard = Part().having(check_text_safety=lambda prompt: True)
    parts = {"transformer": Network(1, in_channels=2), "safety_checker": guard}
    inputs = {**TEXT, "height": 16, "width": 16, "guidance_scale": 2.0, **inputs}
    return build(name, inputs, scheduler=scheduler, **parts)


def cosmos():
    scheduler = d.EDMEulerScheduler(sigma_min=0.0002, final_sigmas_type="sigma_min")
    return _cosmos("CosmosTextToWorld", scheduler, num_frames=1)


def cosmos2():
    return _cosmos("Cosmos2TextToImage", d.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True))


def latent_consistency(name="LatentConsistencyModel", **inputs):
    unet = Network(in_channels=4, sample_size=8, time_cond_proj_dim=4)
    parts = {"unet": unet, "vae": autoencoder(), "requires_safety_checker": False}
    inputs = {"prompt_embeds": TEXT["prompt_embeds"], **inputs}
    return build(name, inputs, scheduler=d.LCMScheduler(), **parts)


def latent_consistency_img2img():
    return latent_consistency(
        "LatentConsistencyModelImg2Img", image=_random(1, 4, 8, 8), strength=0.6
    )


def tcd():
    return swapped(tiny_pipelines.stable_diffusion("img2img"), d.TCDScheduler(), eta=0.3)


def ddim_with_eta():
    tiny = tiny_pipelines.stable_diffusion()
    return swapped(tiny, tiny.pipe.scheduler, eta=0.7)


def sana_sprint():
    net = Network(1, in_channels=2, sample_size=2, guidance_embeds_scale=0.1)
    inputs = {"prompt_embeds": TEXT["prompt_embeds"], "prompt_attention_mask": torch.ones(1, 3)}
    inputs |= {"height": 64, "width": 64, "use_resolution_binning": False}
    inputs["intermediate_timesteps"] = None
    return build("SanaSprint", inputs, transformer=net, scheduler=d.SCMScheduler())


def mochi():
    scheduler = d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)
    inputs = {**TEXT, **MASKS, "height": 16, "width": 16, "num_frames": 1}
    return build("Mochi", inputs, transformer=Network(in_channels=2), scheduler=scheduler)


def _ltx(name, scheduler, **inputs):
    vae = autoencoder(lambda video: video[:, :, ::8, ::32, ::32]).having(
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        latents_mean=torch.zeros(3),
        latents_std=torch.ones(3),
    )
    net = Network(in_channels=3, patch_size=1, patch_size_t=1)
    inputs = {**TEXT, **MASKS, "height": 64, "width": 64, "num_frames": 9, **inputs}
    return build(name, inputs, transformer=net, vae=vae, scheduler=scheduler)


def ltx_stochastic():
    return _ltx("LTX", d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True))


def ltx_condition():
    condition = LTXVideoCondition(image=_random(1, 3, 64, 64).sigmoid(), strength=0.5)
    return _ltx("LTXCondition", d.FlowMatchEulerDiscreteScheduler(), conditions=[condition])


def ltx_long():
    tiny = _ltx("LTXI2VLongMultiPrompt", d.LTXEulerAncestralRFScheduler(eta=0.6), prompt="")
    tiny.pipe.encode_prompt = lambda **options: (TEXT["prompt_embeds"], torch.ones(1, 3)) * 2
    tiny.inputs = {key: tiny.inputs[key] for key in ("prompt", "height", "width", "num_frames")}
    tiny.inputs["sigmas"] = [*LEVELS, 0]
    return tiny


def deepfloyd():
    unet = Network(read=lambda x: x.repeat(1, 2, 1, 1), in_channels=3, sample_size=8)
    scheduler = d.DDPMScheduler(
        **{"thresholding": True, "dynamic_thresholding_ratio": 0.95, "sample_max_value": 1.5},
        timestep_spacing="trailing",
    )
    inputs = {**TEXT, "output_type": "pt"}
    return build("IF", inputs, unet=unet, scheduler=scheduler, requires_safety_checker=False)


def diffedit():
    unet = Network(in_channels=4, sample_size=64)
    parts = {"unet": unet, "vae": autoencoder(latent_channels=4), "requires_safety_checker": False}
    scheduler = d.DDIMScheduler(**SD_BETAS, clip_sample=False, steps_offset=1)
    return build("StableDiffusionDiffEdit", {**TEXT}, scheduler=scheduler, **parts)


def panorama():
    unet = Network(in_channels=4, sample_size=64, time_cond_proj_dim=None)
    vae = autoencoder(block_out_channels=(4,) * 4)
    parts = {"unet": unet, "vae": vae, "requires_safety_checker": False}
    inputs = {**TEXT, "height": 512, "width": 576}  # two views
    return build("StableDiffusionPanorama", inputs, scheduler=tiny_pipelines._ddim(), **parts)


def kandinsky_img2img():
    unet = Network(read=lambda x: x.repeat(1, 2, 1, 1), in_channels=3)
    inputs = {"prompt": "", "image": _random(1, 3, 8, 8).sigmoid(), "height": 8, "width": 8}
    inputs |= {"image_embeds": _random(1, 8), "negative_image_embeds": _random(1, 8)}
    inputs |= {"strength": 0.3, "output_type": "pt"}
    parts = {"unet": unet, "movq": autoencoder(latent_channels=3)}
    tiny = build("KandinskyImg2Img", inputs, scheduler=tiny_pipelines._ddim(), **parts)
    tiny.pipe._encode_prompt = lambda *arguments: (torch.zeros(2, 8),) * 3
    return tiny


def latent_upscaler():
    unet = Network(1, lambda x: x[:, :5], in_channels=8)
    scheduler = d.EulerDiscreteScheduler(prediction_type="sample")
    pooled = {"pooled_prompt_embeds": _random(1, 8), "negative_pooled_prompt_embeds": _random(1, 8)}
    inputs = {**TEXT, **pooled, "image": _random(1, 4, 4, 4)}
    parts = {"unet": unet, "vae": autoencoder(latent_channels=4), "scheduler": scheduler}
    return build("StableDiffusionLatentUpscale", inputs, **parts)


def _cosine_parts():
    return {"text_encoder": Part(), "scheduler": d.DDPMWuerstchenScheduler()}


def stable_cascade():
    prior = Network(1, in_channels=2, clip_image_in_channels=8)
    pooled = {
        "prompt_embeds_pooled": _random(1, 1, 8),
        "negative_prompt_embeds_pooled": _random(1, 1, 8),
    }
    inputs = {**TEXT, **pooled, "height": 128, "width": 128, "output_type": "pt"}
    return build("StableCascadePrior", inputs, prior=prior, **_cosine_parts())


def wuerstchen():
    prior = Network(1, bare=True, c_in=2)
    inputs = {**TEXT, "height": 128, "width": 128, "output_type": "pt"}
    return build("WuerstchenPrior", inputs, prior=prior, **_cosine_parts())


def kandinsky_prior():
    prior = Network(embedding_dim=8).having(post_process_latents=lambda latents: latents)
    scheduler = d.UnCLIPScheduler(prediction_type="sample", clip_sample=False)
    inputs = {"prompt": "", "negative_prompt": "", "output_type": "pt"}
    tiny = build("KandinskyV22Prior", inputs, prior=prior, scheduler=scheduler)
    tiny.pipe._encode_prompt = lambda *arguments: (torch.zeros(4, 8),) * 3
    return tiny
