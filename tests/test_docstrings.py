"""Every example in a docstring runs, and every public name is fully documented."""

import doctest
import importlib.util
import inspect
import pkgutil
import re
import typing

import pytest
import torch

import flowsolve
import flowsolve.testing
import flowsolve_torch
from flowsolve.testing.problems import GaussianMixture

# Examples


def modules_with_examples():
    for package in (flowsolve, flowsolve_torch):
        found = pkgutil.walk_packages(package.__path__, prefix=f"{package.__name__}.")
        for name in (package.__name__, *(module.name for module in found)):
            # Reading the source spares importing, and so running, a `__main__`.
            if ">>> " in importlib.util.find_spec(name).loader.get_source(name):
                yield importlib.import_module(name)


DOCTESTS = [
    test
    for module in modules_with_examples()
    for test in doctest.DocTestFinder().find(module, globs={"__name__": "example"})
    if test.examples
]


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_the_example_runs(test):
    """It starts with no names defined, so it must import what it uses."""
    torch.manual_seed(0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not result.failed, "".join(report)


# Sections

PUBLIC_NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (flowsolve, flowsolve.testing, flowsolve_torch)
    for name in module.__all__
} | {"flowsolve.testing.problems.GaussianMixture": GaussianMixture}
# Its keywords are those of the user's pipeline, so no type can list them.
FORWARD_THEIR_OPTIONS = [flowsolve_torch.calibrate_pipeline]


def sections_of(documented):
    """Return the text under each heading of a Google-style docstring."""
    parts = re.split(
        r"^(\w[\w ]*):\n(?=    )", inspect.getdoc(documented) or "", flags=re.MULTILINE
    )
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def described_names(sections):
    """Return the names that have an entry, such as `rtol: ...`, among the arguments."""
    text = "".join(sections.get(heading, "") for heading in ("Args", "Attributes"))
    entries = re.findall(r"^    ([\w*, ]+):\s+\S", text, flags=re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(entries)))


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def argument_problems(function, sections):
    """Yield a message for each argument that is not described, or that hides its options."""
    described = described_names(sections)
    for parameter in parameters_of(function):
        if parameter.kind is not parameter.VAR_KEYWORD:
            if parameter.name not in described:
                yield f"{parameter.name} is not described"
        elif function in FORWARD_THEIR_OPTIONS:
            if parameter.name not in described:
                yield f"**{parameter.name} is not described"
        elif typing.get_origin(parameter.annotation) is not typing.Unpack:
            yield f"**{parameter.name} is not typed with Unpack"
        elif not (parameter.name in described or options_of(parameter) <= described):
            yield f"**{parameter.name} is not described"


def options_of(parameter):
    (options,) = typing.get_args(parameter.annotation)
    return set(options.__annotations__)


def returns_a_value(function):
    return inspect.signature(function).return_annotation not in (None, "None")


def function_problems(function):
    sections = sections_of(function)
    yield from argument_problems(function, sections)
    if returns_a_value(function) and "Returns" not in sections:
        yield "it has no Returns section"
    if parameters_of(function) and "Raises" not in sections:
        yield "it has no Raises section"


def class_problems(cls):
    sections = sections_of(cls)
    if inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__):  # not a builtin's
        yield from argument_problems(cls, sections)

    for name, member in vars(cls).items():
        is_method = inspect.isroutine(member) or isinstance(member, property)
        if name.startswith("_") or not is_method or name in described_names(sections):
            continue
        if not inspect.getdoc(getattr(cls, name)):
            yield f"{name} has no docstring"


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_the_docstring_is_complete(name):
    documented = PUBLIC_NAMES[name]
    find_problems = class_problems if inspect.isclass(documented) else function_problems

    problems = list(find_problems(documented))
    if ">>> " not in sections_of(documented).get("Example", ""):
        problems.append("it has no Example section with a doctest")
    assert not problems, "; ".join(problems)
