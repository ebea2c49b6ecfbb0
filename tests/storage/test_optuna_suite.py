from contextlib import closing

import pytest
from optuna.testing.pytest_storages import StorageTestCase

from trialyard.storage import Storage


@pytest.fixture
def storage(url):
    with closing(Storage(url)) as opened:
        yield opened


class TestOptunasOwnSuite(StorageTestCase):
    pass
