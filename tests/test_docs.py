"""The examples of the README and the manual print what they show, and the links lead somewhere."""

import re

import pytest
from matplotlib import pyplot

from tests.support.manual import EXAMPLE, FULL_SIZE, ROOT, outputs_agree, run_examples, words_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text())]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=name_of)
def test_the_examples_print_what_the_page_shows(page):
    text = page.read_text()
    quick_text = text.replace(FULL_SIZE, "QUICK = True")

    for example, printed in run_examples(quick_text, str(page)):
        shown = example["shown"]
        if shown is None:
            continue
        if quick_text == text:
            assert outputs_agree(shown, printed), f"shown:\n{shown}printed:\n{printed}"
        else:  # smaller sizes give other numbers
            assert words_of(shown) == words_of(printed)
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_output_follows_an_example_that_runs(page):
    text = page.read_text()
    checked = [example for example in EXAMPLE.finditer(text) if example["shown"]]
    assert len(checked) == len(re.findall(r'^```text title="Output"', text, re.MULTILINE))


@pytest.mark.parametrize(
    ("shown", "printed", "agree"),
    [
        ("error 0.25", "error   0.26", True),
        ("error 0.25", "error 0.27", False),
        ("1.0e-03", "9.9e-04", True),
        ("1.0e-03", "1.0e-04", False),
        ("[ 0.00 1.00]", "[-0.00 1.00]", True),
        ("0.50", "-0.50", False),
        ("10 calls", "11 calls", False),
        ("[2. 3.]", "[2. 4.]", False),
        ("10 calls", "10 steps", False),
        ("0.5", "0.5 0.5", False),
        ("0.5", "nan", False),
    ],
)
def test_outputs_may_differ_only_in_rounding(shown, printed, agree):
    assert outputs_agree(shown, printed) == agree


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if is_broken(*link)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_benchmarks_and_fitting_scripts_that_it_names_exist(page):
    modules = re.findall(r"python -m (tests\.[\w.]*\w)", page.read_text())
    paths = [ROOT / f"{module.replace('.', '/')}.py" for module in modules]
    assert [path for path in paths if not path.exists()] == []
