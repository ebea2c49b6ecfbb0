"""What runners and Slurm job arrays store, and the overview, on each kind of database."""

from dataclasses import replace
from functools import partial

import pytest
from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage.overview import OverviewReader
from trialyard.storage.queue import claims, leases, runners, slurm_arrays
from trialyard.storage.queue.runners import Stop
from trialyard.storage.queue.slurm_arrays import State, Submission
from trialyard.storage.rows import study_rows
from trialyard.storage.rows.trial_rows import Changes
from trialyard.storage.snapshots import WorkerStatus
from trialyard.storage.sql.connection import Session


def test_a_runner_is_seen_with_its_time_and_keeps_the_strongest_request_to_stop(url):
    study, worker = Study(url), WorkerStatus(id=3, host="h")
    key, timed = study.key, replace(study.runner, job="7", seconds_left=100.0, workers=(worker,))

    def check(session):
        runners.write_heartbeat(session, key, timed)
        (seen,) = runners.heartbeats(session, key)
        assert seen.live and replace(seen.runner, seconds_left=100.0) == timed
        assert 0 < claims.read_study_left(session, key).seconds <= 100.001
        assert [runners.study_of_job(session, job) for job in "78"] == ["s", None]
        for level in (Stop.NOW, Stop.SOON):
            runners.request_stop(session, key, level)
        runners.write_heartbeat(session, key, replace(timed, lease_seconds=-1))
        assert runners.runner_status(session, timed.id) == (Stop.NOW, False)
        assert runners.live_runners(session, key, timed.id) == []
        runners.remove(session, timed.id)
        assert runners.heartbeats(session, key) == []

    study.write(check)


def test_runners_get_their_own_worker_ids_and_one_gets_the_epilogue(url, monkeypatch):
    study = Study(url)
    reserve = partial(study_rows.reserve_worker_ids, key=study.key, count=2)
    assert [study.write(reserve), study.write(reserve)] == [range(2), range(2, 4)]
    first, second = (study_rows.epilogue_taker(study.key, 0.0) for _ in range(2))
    monkeypatch.setattr(Session, "now", lambda session: 5.0)  # SQLite's clock has milliseconds.
    assert [study.write(take) for take in (first, first, second)] == [True, True, False]


def test_a_job_array_keeps_its_first_deadline_and_its_furthest_state(url):
    array = Submission(token="t", job="1", job_name="j", study_name="s")

    def check(session):
        slurm_arrays.add(session, array)
        slurm_arrays.rename(session, array, "new")
        slurm_arrays.add(session, array)
        assert slurm_arrays.still_open(session) == [replace(array, study_name="new")]
        stalls = [slurm_arrays.count_stall(session, array, stalled=s) for s in (True, True, False)]
        assert stalls == [1, 2, 0]
        for seconds, state in ((100.0, State.STOPPED), (5000.0, State.FINISHED)):
            slurm_arrays.start_clock(session, array, seconds)
            slurm_arrays.close(session, array, state)
        stored = slurm_arrays.read(session, array)
        assert stored.deadline - session.now() == pytest.approx(100, abs=30)
        assert (stored.state, slurm_arrays.still_open(session)) == (State.STOPPED, [])

    Study(url).write(check)


def test_the_overview_follows_a_trial_through_its_pauses_to_its_end(url):
    study = Study(url)
    reader, who = OverviewReader(study.key), {"runner": study.runner.id, "worker": 0}
    resume = partial(claims.claim, key=study.key, choice=claims.Choice(0), **who)
    lease = study.claim(0)
    for epoch in (1, 2):
        noted = Changes(user_attrs={"yard:outcome": '"paused"', "yard:epoch": str(epoch)})
        study.write(partial(leases.release, lease=lease, pause=noted))
        assert [each.epochs_trained for each in study.write(reader.read).paused] == [epoch]
        lease = study.write(resume)
    study.send(lease, Changes(state=TrialState.COMPLETE, values=[0.5]))
    seen = study.write(reader.read)
    assert (seen.paused, seen.best, seen.best[0].values) == ((), seen.recent, (0.5,))
