"""Every pipeline class in the installed diffusers, and what each way in does for it.

    python -m tests.benchmarks.survey [--all]

The pipelines are read, not run. Each class's original scheduler goes through `from_config` and
`from_pipeline`, and a run is planned at the class's default count, to see who takes the steps.
That vouches for an ordinary loop only. Whatever else the source does with its scheduler must be
explained in `pipeline_reviews.py`, so a new release of diffusers cannot pass unread.
"""

import inspect
import re
import sys
import warnings
from collections import Counter

import diffusers
import numpy as np
import torch

import flowsolve_torch as ft
from flowsolve_torch.pipelines.overrides import ARGUMENTS_THAT_PICK_STEPS, call_arguments
from tests.benchmarks.pipeline_reviews import ORIGINAL_STEPS, OUR_WEIGHTS, OWN_GRID, RAISES, REVIEWS
from tests.benchmarks.pipeline_sources import modular_pipelines, standard_pipelines
from tests.support.tiny_pipelines import WAN_FLOW

UNREVIEWED = "unreviewed"
NO_SCHEDULER = "takes no scheduler"
DISCRETE = "samples discrete tokens"
WORKS = (OWN_GRID, OUR_WEIGHTS, ORIGINAL_STEPS)

STEPS = 20
"""For a pipeline that has no default count."""

PUBLISHED = {
    "DanceDiffusion": "IPNDMScheduler",
    "SanaSprint": "SCMScheduler",
    "SanaSprintImg2Img": "SCMScheduler",
    "WanAnimate2Modular": "UniPCMultistepScheduler",
    "WanAnimate2DistilledModular": "FlowMatchEulerDiscreteScheduler",
}
"""The original scheduler, where the source names none or one that does not fit the model."""

CONFIGS = {
    "UniPCMultistepScheduler": WAN_FLOW,
    "RFD4ProteinaScheduler": {
        "schedule_mode": "log",
        "noise_mode": "tan",
        "tsr_k": 1,
        "tsr_sigma": 1,
    },
}
"""Arguments of the original scheduler, where its defaults do not serve."""

ORDINARY_ATTRIBUTES = {
    *("config", "set_timesteps", "timesteps", "step", "order", "init_noise_sigma", "__class__"),
    *("scale_model_input", "add_noise", "scale_noise", "set_begin_index", "num_inference_steps"),
    *("sigmas", "alphas", "alphas_cumprod"),
}
EVEN_SIGMAS = (
    r"(np|torch)\.linspace\(1(\.0)?, (1(\.0)? / [\w.]+|0(\.0)?), |None|block_state\.sigmas|sigmas\b"
    r"|get_default_z_image_sigmas"
)
PATTERNS = {
    "tests the class": r"(isinstance|type)\(\s*[\w.]*scheduler\b",
    "copies the scheduler": r"copy\([\w.]*scheduler\)",
    "drops the last timestep": r"timesteps\[:-1\]",
    "takes two times": r"\b(timestep_r|r_timestep|target_timestep)\b",
    "rounds timesteps": r"\b(t|timesteps?|step_template)\.(long|int)\(\)|\bint\(t\)"
    r"|timesteps\.dtype",
    "makes sigmas": rf"(?m)^ *(block_state\.)?sigmas = (?!{EVEN_SIGMAS})|sigmas=\w+\.tolist",
    "indexes its sigmas": r"(?<![\w.])sigmas\w*\[(i|index|step\w*)\b",
    "adds noise itself": r"self\.add_noise\(",
    "is distilled": r"\bis_distilled\b|class \w*(Distilled|Turbo)",
    "combines pipelines": r"self\.\w+_pipe = ",
}
NOT_NOISE_LEVELS = {
    *("self", "timesteps", "num_inference_steps", "callback", "callback_steps", "generator"),
    *("image", "images", "prompt"),
}
"""Arguments that stand in a condition on the loop's index, but pick no noise level."""


def short_name(source):
    return source.name.removesuffix("Pipeline")


def unusual_uses(source):
    """Return what the source does beyond the ordinary loop."""
    code = source.code
    uses = {name for name, pattern in PATTERNS.items() if re.search(pattern, code)}
    for name, assigned in re.findall(r"scheduler\.([a-z_]\w*)( [-+]?= )?", code):
        if assigned or name not in ORDINARY_ATTRIBUTES:
            uses.add(f"{name}=" if assigned else name)

    comparisons = "\n".join(re.findall(r"(?m)^.*\b(?:if|and|or) \(?i\b.*$", code))
    arguments = call_arguments(source.pipe) - NOT_NOISE_LEVELS - ARGUMENTS_THAT_PICK_STEPS
    uses |= {f"counts {name}" for name in arguments & set(re.findall(r"\w+", comparisons))}

    accepted = inspect.signature(ft.Scheduler.step).parameters
    for call in re.findall(r"scheduler\.step\(((?:[^()]|\([^()]*\))*)\)", code):
        keywords = re.findall(r"(\w+)=", re.sub(r"\([^()]*\)", "", call))
        uses |= {f"step({name})" for name in keywords if name not in accepted}
    return uses


def original_of(source):
    """Build the original scheduler."""
    name = PUBLISHED.get(short_name(source), source.original)
    cls = getattr(diffusers, name)
    return cls(**CONFIGS.get(name, {}))


def who_takes_the_steps(scheduler, original, steps, passes_nodes):
    """Plan a run with our scheduler and with the original, and compare them."""
    if not isinstance(scheduler, ft.Scheduler):
        return ORIGINAL_STEPS
    arguments = {"num_inference_steps": steps}
    if passes_nodes:
        arguments["sigmas"] = np.linspace(1, 0, steps, endpoint=False) ** 2
    scheduler.set_timesteps(**arguments)
    original.set_timesteps(**arguments)
    if scheduler.plan is None:
        return ORIGINAL_STEPS
    is_same = torch.equal(scheduler.timesteps.float(), original.timesteps.float())
    return OUR_WEIGHTS if is_same else OWN_GRID


def judge(source):
    """Return the verdict for `from_config`, the one for `from_pipeline`, and a remark."""
    if source.original is None:
        return NO_SCHEDULER, NO_SCHEDULER, ""
    if re.match("Amused|VQDiffusion|BlockRefinement", source.original):
        return DISCRETE, DISCRETE, source.original

    original = original_of(source)
    setattr(source.pipe, source.attribute, original)
    reviews = [each for each in REVIEWS if short_name(source) in each.pipelines.split()]
    passes_nodes = any(each.passes_nodes for each in reviews)
    remarks = [each.finding for each in reviews if each.from_config or each.from_pipeline]

    steps = next(filter(None, (each.steps for each in reviews)), source.default_steps or STEPS)
    config = {**original.config, "_class_name": type(original).__name__}  # as after loading

    verdicts = []
    for way, argument in (("from_config", config), ("from_pipeline", source.pipe)):
        try:
            scheduler = getattr(ft.Scheduler, way)(argument)
            verdict = who_takes_the_steps(scheduler, original, steps, passes_nodes)
        except ValueError as error:
            verdict = RAISES
            remarks.append(str(error).split(";")[0])
        verdicts.append(next(filter(None, (getattr(each, way) for each in reviews)), verdict))

    # A scheduler that both ways return as it is needs no review.
    if ft.Scheduler.from_config(original) is not original:
        explained = {use for each in reviews for use in each.uses}
        unexplained = unusual_uses(source) - explained
        if unexplained:
            return UNREVIEWED, UNREVIEWED, ", ".join(sorted(unexplained))
    return *verdicts, "; ".join(remarks)


def read_sources():
    with warnings.catch_warnings(action="ignore"):
        return [*standard_pipelines(), *modular_pipelines()]


def main():
    diffusers.logging.set_verbosity_error()
    results = {source.name: judge(source) for source in read_sources()}
    print("| Pipeline | from_config | from_pipeline | Remark |\n|---|---|---|---|")
    for name, (*verdicts, remark) in sorted(results.items()):
        if "--all" in sys.argv or not set(verdicts) <= {*WORKS, NO_SCHEDULER, DISCRETE}:
            print(f"| {name} | {' | '.join(verdicts)} | {remark} |")

    modular = sum(name.endswith("ModularPipeline") for name in results)
    print(f"\ndiffusers {diffusers.__version__}: {len(results)} classes, {modular} of them modular")
    for column, way in enumerate(("from_config", "from_pipeline")):
        counts = Counter(result[column] for result in results.values())
        continuous = len(results) - counts[NO_SCHEDULER] - counts[DISCRETE]
        working = sum(counts[verdict] for verdict in WORKS)
        print(f"\n{way}: {working} of {continuous} work, or {working / continuous:.1%}")
        for verdict, count in counts.most_common():
            print(f"  {count:4} {verdict}")


if __name__ == "__main__":
    main()
