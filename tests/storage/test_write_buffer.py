import pytest
from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage.errors import StorageError, Unavailable
from trialyard.storage.queue import leases
from trialyard.storage.rows.trial_rows import Changes
from trialyard.storage.write_buffer import WriteBuffer


class Flaky:
    """The real database, with faults in its next transactions."""

    def __init__(self, study):
        self.study, self.faults, self.transactions = study, [], 0

    def write(self, work):
        self.transactions += 1
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        self.study.write(work)
        if fault == "answer lost":
            raise Unavailable("The answer was lost.")


def buffer_of(database):
    lease = database.study.claim(0)
    trial = database.study.storage.get_trial(lease.trial_id)
    trial.intermediate_values = {}
    return WriteBuffer(database, lease, trial, sampling=False)


@pytest.fixture
def database(url):
    return Flaky(Study(url))


def stored(database):
    return database.study.optuna.trials[0]


def test_changes_are_seen_at_once_and_written_together(database):
    buffer = buffer_of(database)
    buffer.add(Changes(reports={1: 0.5}))
    buffer.add(Changes(reports={2: 0.4}, user_attrs={"note": '"a"'}))
    assert buffer.snapshot().intermediate_values == {1: 0.5, 2: 0.4}
    assert stored(database).intermediate_values == {}
    buffer.flush()
    buffer.flush()
    assert stored(database) == buffer.snapshot()
    assert (database.transactions, buffer.has_pending) == (1, False)


@pytest.mark.parametrize("fault", [Unavailable("It is down."), "answer lost"], ids=str)
def test_a_result_is_sent_again_after_an_outage(database, fault):
    buffer = buffer_of(database)
    buffer.add(Changes(reports={1: 0.5}, state=TrialState.COMPLETE, values=[0.5]))
    database.faults.append(fault)
    with pytest.raises(Unavailable):
        buffer.flush()
    assert not buffer.ended
    buffer.flush()
    assert (buffer.ended, buffer.lost, stored(database).values) == (True, False, [0.5])


def test_nothing_is_written_once_the_lease_is_lost(database):
    buffer = buffer_of(database)
    database.study.write(lambda session: leases.release(session, buffer.lease))
    buffer.add(Changes(reports={1: 0.5}))
    buffer.flush()
    assert (buffer.lost, stored(database).intermediate_values) == (True, {})


def test_a_later_attempt_drops_what_was_reported_past_its_checkpoint(database):
    first = buffer_of(database)
    first.add(Changes(reports={1: 9.0, 2: 8.0, 3: 7.0}))
    first.flush()
    database.study.write(lambda session: leases.release(session, first.lease))
    second = buffer_of(database)
    second.add(Changes(reports={2: 1.0}))
    second.flush()
    assert stored(database).intermediate_values == {1: 9.0, 2: 1.0}


def test_a_rejected_write_is_raised_once_and_not_sent_again(database):
    buffer = buffer_of(database)
    buffer.add(Changes(user_attrs={"note": '"a"'}))
    database.faults.append(StorageError("Too long."))
    buffer.flush()
    with pytest.raises(StorageError, match="Too long"):
        buffer.raise_rejected_write()
    buffer.raise_rejected_write()
    assert not buffer.has_pending
