from contextlib import closing

import pytest

from trialyard.storage import Storage

suite = pytest.importorskip("optuna.testing.pytest_storages", reason="older Optuna has no suite")


@pytest.fixture
def storage(url):
    with closing(Storage(url)) as opened:
        yield opened


class TestOptunasOwnSuite(suite.StorageTestCase):
    pass
