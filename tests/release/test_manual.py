"""The manual covers the product, its links lead somewhere, and its examples run."""

import re
import runpy

import pytest
import yaml
from yard import ROOT

from trialyard.hpo.cli import COMMANDS

PAGES = sorted((ROOT / "docs").glob("*.md"))
GENERATED = ["api.md", "cli.md"]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name not in GENERATED)
# A block fenced as "py" is a fragment, and one fenced as "python" is a whole program.
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.name != "recipes.md"
    for number, source in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_an_example_runs(yard, source):
    yard.write("example.py", source)
    if "def objective" in source and "optimize(" not in source:
        direction = "maximize" if "val_acc" in source else "minimize"
        done = yard(
            "run", "example.py", "--direction", direction, "--trials", 1, "--max-failures", 1
        )
    else:
        done = yard.python("example.py")
    assert "Traceback" not in done.err


def test_the_recipes_run_one_after_the_other(yard):
    text = (ROOT / "docs/recipes.md").read_text()
    checks = """
assert test_score > 0.85 and params.keys() == {"alpha", "penalty", "loss"}
assert min(scores.values()) > 0.85
"""
    yard.write("recipes.py", "\n".join(re.findall(r"(?ms)^```py\w*\n(.*?)^```", text)) + checks)
    assert "Warning" not in yard.python("recipes.py").err
    values = {trial.params["alpha"]: trial.value for trial in yard.trials("short")}
    taken = [values[trial.params["alpha"]] for trial in yard.trials("long")]
    assert sorted(taken) == sorted(values.values())[-3:]
    assert len(yard.trials("stage-2")) == 6
    yard(*re.search(r"^\$ trialyard (report .*)", text, re.M)[1].split())


@pytest.mark.parametrize("name", GENERATED)
def test_the_reference_is_current(name):
    written = runpy.run_path(str(ROOT / "scripts/write-reference.py"))["PAGES"][name]()
    assert (ROOT / "docs" / name).read_text() == written, "Run `make reference`."


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_explained_outside_the_reference(name):
    assert re.search(rf"`{name}`|trialyard {name}\b", MANUAL)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_fence_names_only_its_language():
    """The site shows a block with more words after the fence as running text, and does not warn."""
    assert re.findall(r"(?m)^ *```\w+ .*", MANUAL) == []


def test_the_navigation_lists_every_page():
    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]
    assert sorted(re.findall(r"[\w-]+\.md", str(navigation))) == [page.name for page in PAGES]
