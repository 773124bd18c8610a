"""Every pipeline class in the installed diffusers, and whether `ft.Scheduler` serves it.

    python -m tests.benchmarks.survey [--all]

Each class is read from source, with its parents and its module's functions. Its stock scheduler is
converted, and every attribute and argument that it uses is looked up on the result. A use that a
look-up cannot vouch for, such as a test of the scheduler's class, must be explained in `REVIEWED`.
What is left is "unreviewed", so a new release of diffusers cannot pass unread.
"""

import ast
import inspect
import re
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import diffusers

import flowsolve_torch as ft
from flowsolve_torch.scheduling.habits import HABITS, STEP_COUNTS, STEP_SHARES

DISCRETE = re.compile("Amused|VQDiffusion|BlockRefinement")
STAND_INS = {"KarrasDiffusionSchedulers": "DDIMScheduler", "SchedulerMixin": "DDIMScheduler"}
# Where the annotation is not the scheduler that the pipeline's published model has.
PUBLISHED = {"SanaSprint": "SCM", "SanaSprintImg2Img": "SCM", "DanceDiffusion": "IPNDM"}
ORDINARY = {
    *("sigmas", "alphas", "betas", "alphas_cumprod", "num_inference_steps", "__class__"),
    *("config", "set_timesteps", "timesteps", "step", "order", "init_noise_sigma"),
    *("scale_model_input", "add_noise", "scale_noise", "set_begin_index", "register_to_config"),
}
NOT_LEVELS = {"self", "timesteps", "num_inference_steps", "callback_steps", "images", "prompt"}
"""Arguments that an index is compared with, but not to pick a noise level."""
SUSPECT = {
    "class": r"(isinstance|type)\((self\.)?\w*scheduler\b|scheduler\.__class__\.__name__ not in",
    "drops last": r"timesteps\[:-1\]",
    "mean flow": r"\b(timestep_r|r_timestep)\b",
    "whole timestep": r"\b(t|timestep)\.(long|int)\(\)|\bint\(t\)",
    "own noising": r"self\.add_noise\(",
    "own sigmas": r"(?<![\w.])sigmas\w*\[(i|index|step\w*)\b",
}
# (use, why it works): the pipelines
REVIEWED = {
    ("_internal_dict=", "the constructor mends an old config, which is then read again"): """
        AltDiffusion AltDiffusionImg2Img StableDiffusion StableDiffusionDiffEdit
        StableDiffusionImg2Img StableDiffusionInpaint StableDiffusionInpaintPipelineLegacy
        StableDiffusionPAG StableDiffusionPAGImg2Img StableDiffusionPAGInpaint
        StableDiffusionPipelineSafe
    """,
    ("class", "the other branch is the ordinary loop, or only logs"): """
        AudioDiffusion CogVideoX CogVideoXImageToVideo CogVideoXVideoToVideo CogView3Plus ConsisID
        HiDreamImage LTXI2VLongMultiPrompt StableDiffusionModelEditing
    """,
    ("class", "its habit makes up for the stock branch"): """
        Bria EasyAnimate EasyAnimateControl EasyAnimateInpaint LTX2DFR StableCascadeDecoder
        StableCascadePrior
    """,
    ("class", "only the constructor replaces another class"): "LongCatAudioDiT",
    ("final_alpha_cumprod", "only encode reads it, and that insists on DDIM"): "AudioDiffusion",
    ("drops last", "the timesteps list the end"): """
        LTXI2VLongMultiPrompt SanaSprint SanaSprintImg2Img WuerstchenDecoder WuerstchenPrior
    """,
    ("drops last", "only in the stock class's branch"): """
        LTX2DFR StableCascadeDecoder StableCascadePrior
    """,
    ("mean flow", "its habit takes Euler's steps"): """
        AnyFlow AnyFlowFAR HunyuanImage HunyuanVideo15ImageToVideo
    """,
    ("mean flow", "both times are the same, so it is the plain velocity"): "AceStep",
    ("own sigmas", "they were read from the scheduler"): """
        AnyFlow LTXI2VLongMultiPrompt SanaWMLTX2Refiner
    """,
    ("whole timestep", "its habit gives them"): "StableCascadeDecoder StableCascadePrior",
    ("own noising", "its habit keeps the stock nodes, whole"): "KandinskyImg2Img",
    **{
        (
            f"step index by skip_layer_guidance_{end}",
            "skip_guidance_layers keeps the stock nodes",
        ): "StableDiffusion3"
        for end in ("start", "stop")
    },
    (
        "step index by thresholds",
        "max_iter_to_alter keeps the stock nodes",
    ): "StableDiffusionAttendAndExcite",
    ("_step_index=", "the step is taken back"): "CosmosTextToWorld CosmosVideoToWorld",
    ("_get_conditioning_c_in", "it is provided"): "CosmosVideoToWorld",
    **{
        (use, "the history is empty, and the run restarts at the new shape"): "ChronoEdit"
        for use in ("model_outputs", "last_sample", "last_sample=")
    },
    ("timesteps=", "it only casts them"): "DanceDiffusion",
    ("__dict__", "a deep copy holds the whole run"): "StableDiffusionPanorama",
}


def pipeline_classes():
    """name -> the nodes of its code: the class, its module's functions, and its parents'."""
    found = {}
    for path in sorted((Path(diffusers.__file__).parent / "pipelines").rglob("*.py")):
        text = path.read_text()
        if "Pipeline" not in text or path.parent.name == "pipelines":
            continue
        body = ast.parse(text).body
        lines = text.splitlines()
        methods = [each for top in body if isinstance(top, ast.ClassDef) for each in top.body]
        for each in (*body, *methods):
            each.text = "\n".join(lines[each.lineno - 1 : each.end_lineno])
        helpers = [each for each in body if isinstance(each, ast.FunctionDef)]
        helpers = [each for each in helpers if each.name != "retrieve_timesteps"]
        found |= {each.name: [each, *helpers] for each in body if isinstance(each, ast.ClassDef)}

    def lineage(name):
        bases = [ast.unparse(base) for base in found[name][0].bases]
        return [name, *bases, *(up for base in bases if base in found for up in lineage(base))]

    return {
        name: [node for each in dict.fromkeys(line) for node in found.get(each, ())]
        for name in found
        if "DiffusionPipeline" in (line := lineage(name)) and not name.startswith("_")
    }


def stock_of(name, nodes):
    """The first scheduler class that its constructor or docstring names; None if it takes none."""
    if name in PUBLISHED:
        return f"{PUBLISHED[name]}Scheduler"
    methods = [each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body]
    constructor = next((each for each in methods if getattr(each, "name", "") == "__init__"), None)
    taken = (
        [each for each in constructor.args.args if "scheduler" in each.arg] if constructor else []
    )
    if not taken:
        return None
    text = " ".join([ast.unparse(each) for each in taken] + [node.text for node in nodes])
    named = re.search(r"\b[A-Z]\w*Scheduler\w*|SchedulerMixin", text)[0]
    return STAND_INS.get(named, named)


def uses(nodes):
    """The scheduler's attributes that the code reads, "method(argument)", and suspect patterns."""
    found, arguments = set(), call_arguments(nodes) - NOT_LEVELS - {*STEP_COUNTS, *STEP_SHARES}
    parts = (
        each for top in nodes for each in (top.body if isinstance(top, ast.ClassDef) else [top])
    )
    for node in (each for part in parts if "scheduler" in part.text for each in ast.walk(part)):
        if isinstance(node, ast.Call) and is_on_scheduler(node.func):
            found |= {f"{node.func.attr}({each.arg})" for each in node.keywords if each.arg}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "retrieve_timesteps":
            found |= {f"set_timesteps({each.arg})" for each in node.keywords if each.arg}
        elif is_on_scheduler(node):
            found.add(node.attr + "=" * isinstance(node.ctx, ast.Store))
        elif isinstance(node, ast.Compare) and "i" in (names := names_in(node)):
            found |= {f"step index by {name}" for name in names & arguments}
    code = "\n".join(node.text for node in nodes)
    return found | {name for name, pattern in SUSPECT.items() if re.search(pattern, code)}


def call_arguments(nodes):
    methods = (each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body)
    calls = (each for each in methods if getattr(each, "name", "") == "__call__")
    return {argument.arg for call in calls for argument in call.args.args}


def names_in(node):
    """Those in its arithmetic and calls, but not in what it indexes."""
    parts = () if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
    return {node.id} if isinstance(node, ast.Name) else set().union(*map(names_in, parts))


def is_on_scheduler(node):
    owner = node.value if isinstance(node, ast.Attribute) else None
    return getattr(owner, "attr", getattr(owner, "id", "")).endswith("scheduler")


def is_ordinary(use, scheduler):
    if call := re.fullmatch(r"(\w+)\((\w+)\)", use):
        method = getattr(scheduler, call[1], None)
        is_passed_on = call[1] == "register_to_config" or call[2] == "scheduler"
        return bool(method) and (is_passed_on or call[2] in inspect.signature(method).parameters)
    return use in ORDINARY and hasattr(scheduler, use)


@cache
def converted(stock):
    arguments = inspect.signature(getattr(diffusers, stock)).parameters.values()
    config = {each.name: each.default for each in arguments if each.default is not each.empty}
    return ft.Scheduler.from_config({**config, "_class_name": stock})


def judge(name, nodes):
    """(verdict, cause)"""
    stock = stock_of(name, nodes)
    if stock is None:
        return "takes no scheduler", ""
    if DISCRETE.match(stock):
        return "discrete tokens", stock
    try:
        scheduler = converted(stock)
    except ValueError as error:
        return "refused", str(error).split(", so keep")[0]
    if name in HABITS and HABITS[name].refusal:
        return "refused", HABITS[name].refusal
    unusual = {use for use in uses(nodes) if not is_ordinary(use, scheduler)}
    explained = {use for (use, _), names in REVIEWED.items() if name in names.split()}
    if unusual - explained:
        return "unreviewed", f"{stock} {', '.join(sorted(unusual - explained))}"
    return "works", stock


def survey():
    with warnings.catch_warnings(action="ignore"):
        classes = {name.removesuffix("Pipeline"): code for name, code in pipeline_classes().items()}
        return {name: judge(name, code) for name, code in classes.items()}


if __name__ == "__main__":
    results = survey()
    for name, (verdict, cause) in sorted(results.items(), key=lambda item: (item[1][0], item[0])):
        if verdict != "works" or "--all" in sys.argv:
            print(f"| {name} | {verdict} | {cause} |")
    counts = Counter(verdict for verdict, _ in results.values())
    share = counts["works"] / (counts["works"] + counts["refused"] + counts["unreviewed"])
    print(f"diffusers {diffusers.__version__}: {len(results)} classes, {dict(counts)}; {share:.1%}")
