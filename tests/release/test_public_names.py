"""A program that follows the manual keeps working, so the reference must show each public name."""

import importlib
import re

import pytest
from yard import ROOT

REFERENCE = set(re.findall(r"^### (\S+)", (ROOT / "docs/api.md").read_text(), re.M))


@pytest.mark.parametrize("package", ["", ".hpo", ".storage", ".observers"])
def test_each_package_offers_what_the_reference_shows(package):
    module = importlib.import_module(f"trialyard{package}")
    assert set(module.__all__) <= REFERENCE
    assert all(callable(getattr(module, name)) for name in module.__all__)
