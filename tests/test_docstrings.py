"""Every example in a docstring runs."""

import doctest
import importlib.util
import pkgutil

import pytest
import torch

import flowsolve
import flowsolve_torch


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
