"""Reads every pipeline class of the installed diffusers, for the survey.

A standard pipeline is read without importing it, as many need packages that are not installed.
"""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import diffusers

ROOT = Path(diffusers.__file__).parent
ANY_SCHEDULER = {"KarrasDiffusionSchedulers": "DDIMScheduler", "SchedulerMixin": "DDIMScheduler"}


@dataclass
class Source:
    name: str
    code: str
    """The class, its parents or blocks, and their modules' functions, without docstrings."""
    pipe: Any
    """An object with the class names, arguments and properties that `from_pipeline` reads."""
    attribute: str | None
    """Where the pipeline keeps its scheduler, if it takes one."""
    original: str | None
    """The first scheduler class that the pipeline names."""
    default_steps: int | None


@dataclass
class ClassSource:
    node: ast.ClassDef
    text: str
    helpers: str
    """The functions of its module."""

    @property
    def code(self):
        return re.sub(r'(?s)""".*?"""|(?m:^\s*#[^\n]*)', "", f"{self.text}\n{self.helpers}")

    def method(self, name):
        return next((each for each in self.node.body if getattr(each, "name", "") == name), None)


@cache
def classes_in(path):
    """Return the classes of one file, by name."""
    text = path.read_text()
    lines = text.splitlines()
    body = ast.parse(text).body

    def text_of(node):
        return "\n".join(lines[node.lineno - 1 : node.end_lineno])

    functions = [each for each in body if isinstance(each, ast.FunctionDef)]
    helpers = "\n".join(text_of(each) for each in functions if each.name != "retrieve_timesteps")
    classes = [each for each in body if isinstance(each, ast.ClassDef)]
    return {each.name: ClassSource(each, text_of(each), helpers) for each in classes}


def standard_pipelines():
    """Yield a `Source` for each subclass of `DiffusionPipeline`."""
    classes = {}
    for path in sorted((ROOT / "pipelines").glob("*/**/*.py")):
        if re.search(r"^class \w+\([^)]*Pipeline", path.read_text(), re.MULTILINE):
            classes |= classes_in(path)

    def lineage(name):
        bases = map(ast.unparse, classes[name].node.bases) if name in classes else ()
        return [name, *(ancestor for base in bases for ancestor in lineage(base))]

    for name in classes:
        names = list(dict.fromkeys(lineage(name)))
        if "DiffusionPipeline" in names and not name.startswith("_"):
            yield _standard_source(names, [classes[each] for each in names if each in classes])


def _standard_source(names, classes):
    def arguments(method):
        """Return each argument of the method, with its default."""
        found = next(filter(None, (each.method(method) for each in classes)), None)
        if found is None:
            return {}
        defaults = [None] * (len(found.args.args) - len(found.args.defaults)) + found.args.defaults
        return dict(zip(found.args.args, defaults, strict=True))

    code = "\n".join(each.code for each in classes)
    defaults = {argument.arg: default for argument, default in arguments("__call__").items()}
    members = {"default_call_parameters": list(defaults)}
    if "self._denoising_end = denoising_end" in code and "def denoising_end(" in code:
        members["denoising_end"] = None
    parents = tuple(type(name, (), {}) for name in names[1:])
    pipe = type(names[0], parents, members)()

    schedulers = [each for each in arguments("__init__") if each.arg.endswith("scheduler")]
    if not schedulers:
        return Source(names[0], code, pipe, None, None, None)
    argument = next((each for each in schedulers if each.arg == "scheduler"), schedulers[0])
    text = " ".join([ast.unparse(argument), *(each.text for each in classes)])
    original = re.search(r"\b[A-Z]\w*Scheduler\w*|SchedulerMixin", text)[0]
    steps = getattr(defaults.get("num_inference_steps"), "value", None)
    return Source(names[0], code, pipe, argument.arg, ANY_SCHEDULER.get(original, original), steps)


def modular_pipelines():
    """Yield a `Source` for each subclass of `ModularPipeline`, with its default blocks."""
    for name in dir(diffusers):
        if not name.endswith("ModularPipeline") or name == "ModularPipeline":
            continue
        pipe = getattr(diffusers, name)()
        blocks = pipe.blocks
        code = "\n".join(dict.fromkeys(_code_of_blocks(blocks)))
        steps = pipe.default_call_parameters.get("num_inference_steps")

        specs = [spec for spec in blocks.expected_components if spec.name == "scheduler"]
        if specs:
            original = specs[0].type_hint.__name__
            yield Source(
                name, code, pipe, "scheduler", ANY_SCHEDULER.get(original, original), steps
            )
        else:
            yield Source(name, code, pipe, None, None, None)


def _code_of_blocks(blocks):
    for cls in type(blocks).__mro__:
        parts = cls.__module__.split(".")
        if len(parts) == 4:  # diffusers.modular_pipelines.<model>.<file>
            yield classes_in(ROOT.joinpath(*parts[1:]).with_suffix(".py"))[cls.__name__].code
    for block in blocks.sub_blocks.values():
        yield from _code_of_blocks(block)
