"""Optuna's own tests of a sampler."""

import pytest

from trialyard.hpo import CurveSampler

suite = pytest.importorskip("optuna.testing.pytest_samplers", reason="older Optuna has no suite")


class TestOptunaSuite(suite.BasicSamplerTestCase, suite.MultiObjectiveSamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: CurveSampler(seed=0)
