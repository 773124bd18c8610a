"""diffusers' real pipeline classes on tiny random networks. Nothing is downloaded.

Each builder gives a pipeline with its original scheduler, and the arguments that it needs.
"""

from dataclasses import dataclass
from typing import Any

import diffusers
import torch

SD_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
WAN_FLOW = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
_TEXT_PARTS = ("text_encoder", "tokenizer")


@dataclass
class Tiny:
    pipe: Any
    inputs: dict[str, Any]

    def __post_init__(self):
        self.pipe.set_progress_bar_config(disable=True)
        self.original = self.pipe.scheduler
        self.config = self.original.config

    def __call__(self, scheduler=None, steps=None, seed=0, **arguments):
        """The final latents."""
        if scheduler is not None:
            self.pipe.scheduler = scheduler
        arguments = {"output_type": "latent", **self.inputs, **arguments}
        generator = torch.Generator().manual_seed(seed)
        return self.pipe(num_inference_steps=steps, generator=generator, **arguments)[0]


def _seeded(kind, **config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(**config).eval()


def _random(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _no_text(*suffixes):
    return {part + suffix: None for part in _TEXT_PARTS for suffix in ("", *suffixes)}


def _prompts(pooled=False):
    names = {"prompt_embeds": (1, 3, 8), **({"pooled_prompt_embeds": (1, 8)} if pooled else {})}
    return {
        prefix + name: _random(*shape, seed=seed)
        for name, shape in names.items()
        for seed, prefix in enumerate(("", "negative_"))
    }


def _task_inputs(task):
    if task == "text":
        return {"height": 8, "width": 8}
    image = {"image": _random(1, 3, 8, 8).sigmoid(), "strength": 0.5}
    mask = {"mask_image": (torch.arange(8) < 4).float().expand(1, 1, 8, 8), "height": 8, "width": 8}
    return image if task == "img2img" else {**image, **mask}


def _pipeline_class(family, task):
    return getattr(diffusers, f"{family}{task.title() if task != 'text' else ''}Pipeline")


def _vae(**config):
    return _seeded(
        diffusers.AutoencoderKL, block_out_channels=(4,), norm_num_groups=2, sample_size=8, **config
    )


def _unet(**config):
    unet = _seeded(
        diffusers.UNet2DConditionModel,
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
        **config,
    )
    return _smooth_in_time(unet, unet.time_embedding)


def _smooth_in_time(net, embedding):
    """Random weights on the fast sinusoids make a field too rough for any solver. Drop them."""
    weight = embedding.linear_1.weight.data
    half = weight.shape[1] // 2
    weight[:, torch.arange(2 * half) % half < 0.7 * half] = 0
    return net


def _ddim():
    return diffusers.DDIMScheduler(
        **SD_BETAS, clip_sample=False, steps_offset=1, timestep_spacing="trailing"
    )


def stable_diffusion(task="text"):
    """`task` is "text", "img2img" or "inpaint", here and below."""
    pipe = _pipeline_class("StableDiffusion", task)(
        vae=_vae(),
        unet=_unet(),
        scheduler=_ddim(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_no_text(),
    )
    return Tiny(pipe, {**_prompts(), **_task_inputs(task), "guidance_scale": 2.0})


def sdxl(task="text"):
    unet = _unet(
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6 * 2 + 8,
    )
    pipe = _pipeline_class("StableDiffusionXL", task)(
        vae=_vae(), unet=unet, scheduler=_ddim(), add_watermarker=False, **_no_text("_2")
    )
    return Tiny(pipe, {**_prompts(pooled=True), **_task_inputs(task), "guidance_scale": 2.0})


def kandinsky_img2img():
    unet = _unet(
        out_channels=8,
        addition_embed_type="image",
        encoder_hid_dim=8,
        encoder_hid_dim_type="image_proj",
    )
    movq = _seeded(diffusers.VQModel, block_out_channels=(4,), norm_num_groups=2, latent_channels=4)
    pipe = diffusers.KandinskyV22Img2ImgPipeline(unet=unet, scheduler=_ddim(), movq=movq)
    embeds = {"image_embeds": _random(1, 8), "negative_image_embeds": _random(1, 8, seed=2)}
    return Tiny(pipe, {**embeds, **_task_inputs("img2img"), "height": 8, "width": 8})


def sd3(task="text"):
    net = _seeded(
        diffusers.SD3Transformer2DModel,
        sample_size=8,
        patch_size=2,
        in_channels=16,
        out_channels=16,
        num_layers=1,
        attention_head_dim=4,
        num_attention_heads=2,
        caption_projection_dim=8,
        joint_attention_dim=8,
        pooled_projection_dim=8,
    )
    pipe = _pipeline_class("StableDiffusion3", task)(
        transformer=_smooth_in_time(net, net.time_text_embed.timestep_embedder),
        vae=_vae(shift_factor=0.1, latent_channels=16),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **_no_text("_2", "_3"),
    )
    inputs = {"height": 8, "width": 8, "guidance_scale": 2.0}
    return Tiny(pipe, {**_prompts(pooled=True), **_task_inputs(task), **inputs})


def flux(task="text"):
    net = _seeded(
        diffusers.FluxTransformer2DModel,
        in_channels=16,
        num_layers=1,
        num_single_layers=0,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    pipe = _pipeline_class("Flux", task)(
        transformer=_smooth_in_time(net, net.time_text_embed.timestep_embedder),
        vae=_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        **_no_text("_2"),
    )
    prompts = {name: each for name, each in _prompts(pooled=True).items() if "negative" not in name}
    return Tiny(pipe, {**prompts, **_task_inputs(task), "height": 8, "width": 8})


def wan(task="text"):
    """`task` is "text" or "video"."""
    net = _seeded(
        diffusers.WanTransformer3DModel,
        num_attention_heads=2,
        attention_head_dim=6,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=16,
        ffn_dim=8,
        num_layers=1,
        rope_max_seq_len=8,
    )
    vae = _seeded(
        diffusers.AutoencoderKLWan,
        base_dim=2,
        z_dim=4,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )
    kind = diffusers.WanPipeline if task == "text" else diffusers.WanVideoToVideoPipeline
    pipe = kind(
        transformer=_smooth_in_time(net, net.condition_embedder.time_embedder),
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(**WAN_FLOW),
        **_no_text(),
    )
    video = {"video": _random(1, 5, 3, 16, 16).sigmoid(), "strength": 0.5}
    inputs = {"num_frames": 5} if task == "text" else video
    return Tiny(pipe, {**_prompts(), **inputs, "height": 16, "width": 16, "guidance_scale": 2.0})
