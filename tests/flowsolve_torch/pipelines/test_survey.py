"""The survey of diffusers' pipelines is complete, and agrees with the overrides."""

import pytest

from flowsolve_torch.pipelines import overrides
from tests.benchmarks import survey
from tests.benchmarks.pipeline_reviews import ORIGINAL_STEPS, OWN_GRID, REVIEWS, WRONG


@pytest.fixture(scope="module")
def sources():
    return {source.name: source for source in survey.read_sources()}


@pytest.fixture(scope="module")
def verdicts(sources):
    return {name: survey.judge(source) for name, source in sources.items()}


def test_nothing_is_unreviewed(verdicts):
    assert {name: each for name, each in verdicts.items() if survey.UNREVIEWED in each} == {}


def test_every_review_explains_something_in_each_of_its_pipelines(sources):
    by_short_name = {survey.short_name(source): source for source in sources.values()}
    for review in REVIEWS:
        for name in review.pipelines.split():
            assert survey.unusual_uses(by_short_name[name]) & set(review.uses), name


def test_no_override_is_unused(sources):
    classes = (
        overrides.NEEDS_ORIGINAL_TIMESTEPS
        | overrides.NEEDS_ORIGINAL_SCHEDULER
        | overrides.STEP_DISTILLED
        | overrides.PASSES_MU_TO_ORIGINAL_ONLY
    )
    assert classes - sources.keys() == set()
    arguments = set().union(*(overrides.call_arguments(each.pipe) for each in sources.values()))
    assert overrides.ARGUMENTS_THAT_PICK_STEPS - arguments == set()


def test_from_pipeline_keeps_the_original_where_from_config_is_wrong(sources, verdicts):
    for name, (from_config, from_pipeline, _) in verdicts.items():
        if from_config == WRONG and "use_meanflow" not in sources[name].code:
            assert from_pipeline == ORIGINAL_STEPS, name


@pytest.mark.parametrize("name", ["StableDiffusionXL", "StableDiffusion3", "Flux", "Wan"])
def test_the_most_used_pipelines_get_the_solvers_grid(verdicts, name):
    assert verdicts[f"{name}Pipeline"][1] == OWN_GRID
