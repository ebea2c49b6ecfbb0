import threading

import pytest
from yard import wait_until

from trialyard.storage import database_thread
from trialyard.storage.errors import StorageError, Unavailable


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr(database_thread, "RETRY_SECONDS", 0.001)
    monkeypatch.setattr(database_thread, "BRIEF_WAIT_SECONDS", 0)
    thread = database_thread.DatabaseThread(lambda: None, lambda seconds: None)
    yield thread
    thread.shut_down()


def test_jobs_wait_in_order_for_an_outage_to_end(executor):
    is_back, done = threading.Event(), []

    def first():
        if not is_back.is_set():
            raise Unavailable("It is down.")
        done.append(1)

    executor.submit(first)
    second = executor.submit(lambda: done.append(2) or "answer")
    wait_until(lambda: executor.is_lagging)
    assert done == []
    is_back.set()
    assert (second.result(60), done, executor.is_lagging) == ("answer", [1, 2], False)


def test_another_error_goes_to_the_caller_and_is_not_retried(executor):
    tries = []

    def job():
        tries.append(1)
        raise StorageError("No such column.")

    with pytest.raises(StorageError, match="No such column"):
        executor.submit(job).result(60)
    assert (executor.submit(lambda: len(tries)).result(60), executor.is_lagging) == (1, False)


def test_it_lags_until_a_job_that_was_given_up_on_is_done(executor):
    release = threading.Event()
    executor.wait_briefly(release.wait)
    assert executor.is_lagging
    release.set()
    assert executor.wait(lambda: True) and not executor.is_lagging
