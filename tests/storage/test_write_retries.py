import threading

import pytest
from yard import wait_until

from trialyard.storage import write_buffer
from trialyard.storage.errors import StorageError, Unavailable


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr(write_buffer, "RETRY_SECONDS", 0.001)
    return write_buffer.RetryExecutor()


def test_jobs_wait_in_order_for_an_outage_to_end(executor):
    is_back, done = threading.Event(), []

    def first():
        if not is_back.is_set():
            raise Unavailable("It is down.")
        done.append(1)

    executor.submit(first)
    second = executor.submit(lambda: done.append(2) or "answer")
    wait_until(lambda: executor.lagging)
    assert done == []
    is_back.set()
    assert (second.result(60), done, executor.lagging) == ("answer", [1, 2], False)


def test_another_error_goes_to_the_caller_and_is_not_retried(executor):
    tries = []

    def job():
        tries.append(1)
        raise StorageError("No such column.")

    with pytest.raises(StorageError, match="No such column"):
        executor.submit(job).result(60)
    assert (executor.submit(lambda: len(tries)).result(60), executor.lagging) == (1, False)


def test_it_lags_until_a_job_that_was_given_up_on_is_done(executor):
    release = threading.Event()
    slow = executor.submit(release.wait)
    executor.give_up_on(slow)
    assert executor.lagging
    release.set()
    assert slow.result(60) and not executor.lagging
