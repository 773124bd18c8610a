"""What a reading of diffusers' source found, for each pipeline that is more than a plain loop."""

from dataclasses import dataclass

OWN_GRID = "works: our solver on its own grid"
OUR_WEIGHTS = "works: our weights on the original timesteps"
ORIGINAL_STEPS = "works: the original's steps"
RAISES = "raises"
WRONG = "silently wrong"


@dataclass(frozen=True)
class Review:
    finding: str
    uses: list[str]
    """What the survey sees in the source, and the finding explains."""
    pipelines: str
    """Class names without the final "Pipeline", separated by white space."""
    passes_nodes: bool = False
    """Whether they pass uneven sigmas or timesteps to `set_timesteps`."""
    steps: int | None = None
    """The count of steps, where the call's signature does not give it."""
    from_config: str | None = None
    """The verdict, where planning a run does not show it. Likewise `from_pipeline`."""
    from_pipeline: str | None = None


REVIEWS = [
    # Models that need first-order steps
    Review(
        "a flow map of 16 steps, which its scheduler's config does not show",
        ["takes two times", "is distilled"],
        "Flux3DistilledModular",
        from_config=WRONG,
    ),
    Review(
        "distilled for 10 steps, which its scheduler's config does not show",
        ["is distilled"],
        "WanAnimate2DistilledModular",
        from_config=WRONG,
    ),
    Review(
        "with a MeanFlow checkpoint at 10 steps or more; only the transformer's config shows one",
        ["takes two times"],
        "HunyuanImage HunyuanVideo15ImageToVideo HunyuanVideo15Modular",
        from_config=WRONG,
    ),
    Review(
        "the distilled checkpoints take fewer than 10 steps",
        ["is distilled"],
        """Flux2Klein Flux2KleinBaseModular Flux2KleinInpaint Flux2KleinKV Flux2KleinModular Krea2
        Krea2TurboModular""",
    ),
    Review(
        "distilled for a short list of sigmas",
        ["is distilled", "makes sigmas", "indexes its sigmas"],
        "Cosmos3DistilledModular LTX2DFR QwenImage21TurboModular SanaWMLTX2Refiner",
        passes_nodes=True,
        steps=8,
    ),
    Review("both times are equal, so it is the plain velocity", ["takes two times"], "AceStep"),
    # Pipelines that take part in the step
    Review(
        "it redoes the original's step with its private methods",
        [
            *("_get_variance", "_init_step_index", "_sigma_to_alpha_sigma_t", "_step_index="),
            *("convert_model_output", "dpm_solver_first_order_update", "final_alpha_cumprod"),
            *("lower_order_nums", "lower_order_nums=", "model_outputs", "step_index"),
            *("_is_ode_scheduler", "batch_step_no_noise", "rounds timesteps", "tests the class"),
        ],
        """CycleDiffusion LEditsPPPipelineStableDiffusion LEditsPPPipelineStableDiffusionXL
        StableDiffusionParadigms""",
        from_config=RAISES,
    ),
    Review(
        "it steps once to learn the predicted data, and undoes that step",
        ["_step_index=", "_get_conditioning_c_in"],
        "CosmosTextToWorld CosmosVideoToWorld",
    ),
    Review(
        "it writes EDM's keys into the config, and its even sigmas rise from 0 to 1",
        ["register_to_config", "makes sigmas"],
        "Cosmos2TextToImage Cosmos2VideoToWorld",
    ),
    Review(
        "it crops the latent and UniPC's history; our solver starts afresh at the new shape",
        ["counts enable_temporal_reasoning", "last_sample", "last_sample=", "model_outputs"],
        "ChronoEdit",
    ),
    Review(
        "each view restores its own copy of the scheduler's attributes",
        ["__dict__"],
        "StableDiffusionPanorama",
    ),
    Review(
        "each stream, frame or continuation has a deep copy, which holds a whole run",
        ["copies the scheduler"],
        """Cosmos3Omni Cosmos3OmniModular Kandinsky6TI2VA LTX2 LTX25Modular LTX2Condition LTX2DFR
        LTX2HDR LTX2ImageToVideo LTX2InContext LTX2Modular SkyReelsV2DiffusionForcing
        SkyReelsV2DiffusionForcingImageToVideo SkyReelsV2DiffusionForcingVideoToVideo
        TextToVideoZero TextToVideoZeroSDXL""",
    ),
    Review(
        "its parts hold the scheduler, so replacing its own has no effect",
        ["combines pipelines"],
        """KandinskyCombined KandinskyImg2ImgCombined KandinskyInpaintCombined KandinskyV22Combined
        KandinskyV22Img2ImgCombined KandinskyV22InpaintCombined VisualCloze""",
        from_config=ORIGINAL_STEPS,
        from_pipeline=RAISES,
    ),
    # Timesteps and sigmas
    Review(
        "it passes its own nodes to set_timesteps, and they are kept",
        ["makes sigmas"],
        """AceStep Bria CogView4 CogView4Control GlmImage Ideogram4 Ideogram46 Ideogram46Modular
        Ideogram4Modular LTXCondition Mochi StableAudio3 StableAudio3AudioToAudio
        StableAudio3Inpaint""",
        passes_nodes=True,
    ),
    Review(
        "they are even or absent, unless the pipeline's config names others, which are kept",
        ["makes sigmas"],
        """AnimaModular Cosmos3Omni Cosmos3OmniModular QwenImage21 QwenImageEditModular
        QwenImageEditPlusModular QwenImageLayeredModular QwenImageModular""",
    ),
    Review("they are the widths of a blur", ["makes sigmas"], "StableVideoDiffusion"),
    Review(
        "it needs whole timesteps, and keeps the original's",
        ["rounds timesteps", "adds noise itself"],
        """KandinskyImg2Img SkyReelsV2DiffusionForcing SkyReelsV2DiffusionForcingImageToVideo
        SkyReelsV2DiffusionForcingVideoToVideo StableDiffusionSAG""",
    ),
    Review("it only reads their dtype", ["rounds timesteps"], "SpectrogramDiffusion"),
    Review("it only casts them", ["timesteps="], "DanceDiffusion"),
    Review(
        "it stops one timestep early, on the original timesteps, and reads its sigmas from them",
        ["drops the last timestep", "indexes its sigmas"],
        "LTXI2VLongMultiPrompt",
    ),
    Review("only for LTX's ancestral scheduler", ["drops the last timestep"], "LTX2DFR"),
    Review(
        "the default window is the first fifth, where the solver's grid is near the original's",
        ["counts skip_layer_guidance_start", "counts skip_layer_guidance_stop"],
        "StableDiffusion3",
    ),
    Review(
        "max_iter_to_alter keeps the original timesteps",
        ["counts thresholds"],
        "StableDiffusionAttendAndExcite",
    ),
    # The scheduler's class and config
    Review(
        "the other branch is the ordinary loop, or only logs",
        ["tests the class"],
        """CogVideoX CogVideoXImageToVideo CogVideoXVideoToVideo CogView3Plus ConsisID HiDreamImage
        LTX2DFR LTXI2VLongMultiPrompt StableDiffusionModelEditing""",
    ),
    Review(
        "the other branch passes no mu, so under use_dynamic_shifting from_config's raises",
        ["tests the class"],
        "Bria EasyAnimate EasyAnimateControl EasyAnimateInpaint",
    ),
    Review(
        "a call takes the ordinary loop; encode insists on DDIM, and raises",
        ["tests the class", "final_alpha_cumprod"],
        "AudioDiffusion",
    ),
    Review("only the constructor replaces another class", ["tests the class"], "LongCatAudioDiT"),
    Review(
        "the constructor mends an old config, which set_timesteps then reads again",
        ["_internal_dict="],
        """AltDiffusion AltDiffusionImg2Img CycleDiffusion LEditsPPPipelineStableDiffusion
        StableDiffusion StableDiffusionDiffEdit StableDiffusionImg2Img StableDiffusionInpaint
        StableDiffusionInpaintPipelineLegacy StableDiffusionPAG StableDiffusionPAGImg2Img
        StableDiffusionPAGInpaint StableDiffusionPipelineSafe""",
    ),
]
