"""The manual covers the product, its links lead somewhere, and its examples run."""

import importlib
import re
import subprocess
import sys

import pytest
import yaml
from yard import ROOT

from trialyard.hpo.cli import COMMANDS, main

PAGES = sorted((ROOT / "docs").glob("*.md"))
MANUAL = "\n".join(page.read_text() for page in PAGES)
# A block fenced as "py" is a fragment, and one fenced as "python" is a whole program.
EXAMPLES = [
    pytest.param(source, id=f"{page.stem}-{number}")
    for page in PAGES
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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built leniently: `make docs` is what fails on a warning."""
    folder = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "mkdocs", "build", "--no-strict", "--site-dir", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return folder


@pytest.mark.slow
def test_the_reference_has_every_command_with_all_its_flags(site):
    sections = re.split(r'<h\d id="trialyard-', (site / "cli.html").read_text())[1:]
    texts = {section.partition('"')[0]: section for section in sections}
    assert sorted(texts) == sorted(COMMANDS)
    for name, text in texts.items():
        flags = [word for param in main.get_command(None, name).params for word in param.opts]
        flags = [word for word in flags if word.startswith("--")]
        assert [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", text)] == []


@pytest.mark.slow
def test_the_reference_has_every_public_name(site):
    described = re.findall(r'<h3 id="trialyard[\w.]*\.(\w+)"', (site / "api.html").read_text())
    for package in ["", ".hpo", ".observers", ".storage"]:
        assert set(importlib.import_module(f"trialyard{package}").__all__) <= set(described)


@pytest.mark.slow
def test_the_site_loads_nothing_from_the_network(site):
    remote = r'<(?:script|link|img)\b[^>]*\b(?:src|href)="(?:https?:)?//[^"]*'
    assert [
        url for page in site.glob("*.html") for url in re.findall(remote, page.read_text())
    ] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_explained_outside_the_reference(name):
    assert re.search(rf"`{name}`|trialyard {name}\b", MANUAL)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_fence_names_only_its_language():
    """MkDocs shows a block with more words after the fence as running text, and does not warn."""
    assert re.findall(r"(?m)^ *```\w+ .*", MANUAL) == []


def test_the_navigation_lists_every_page():
    navigation = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]
    assert sorted(re.findall(r"[\w-]+\.md", str(navigation))) == [page.name for page in PAGES]
