"""The manual covers the product, its links lead somewhere, and its examples run."""

import importlib
import re

import pytest
from yard import ROOT

from trialyard.hpo.cli import COMMANDS, main

PAGES = sorted((ROOT / "docs").glob("*.md"))
MANUAL = "\n".join(page.read_text() for page in PAGES)
# A block fenced as "python fragment" is not a whole program.
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_an_example_runs(yard, source):
    yard.write("example.py", source)
    assert "Traceback" not in yard.python("example.py").err


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_described_with_all_its_flags(name):
    params = main.get_command(None, name).params
    flags = [word for param in params for word in param.opts if word.startswith("--")]
    assert f"`{name}`" in MANUAL
    assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", MANUAL)] == []


@pytest.mark.parametrize("package", ["", ".hpo", ".observers", ".storage"])
def test_every_public_name_is_described(package):
    names = importlib.import_module(f"trialyard{package}").__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", MANUAL)] == []


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"docs/{page.name}" not in readme] == []
