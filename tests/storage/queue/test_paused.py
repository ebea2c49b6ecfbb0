"""Paused trials in the queue, on each kind of database."""

from functools import partial

from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage.queue import claims, leases
from trialyard.storage.queue.claims import Choice, NoTrial, claim, read_study_left
from trialyard.storage.rows.trial_cache import StudyCache, as_states
from trialyard.storage.rows.trial_rows import Changes

PAUSE = Changes(user_attrs={"yard:outcome": '"paused"', "yard:reason": '"behind"'})


def with_one_paused(url, budget=2):
    study = Study(url, budget)
    lease = study.claim(0)
    study.send(lease, Changes(reports={1: 0.5}))
    study.write(partial(leases.release, lease=lease, pause=PAUSE))
    return study, lease


def choose(study, worker, resume):
    who = {"key": study.key, "runner": study.runner.id, "worker": worker}
    return study.write(partial(claim, **who, choice=Choice(resume)))


def test_a_paused_trial_holds_its_place_in_the_budget_and_is_resumed_once(url):
    study, _ = with_one_paused(url)
    assert study.optuna.trials[0].state is TrialState.WAITING
    assert study.claim(0) is NoTrial.NEEDS_CHOICE
    assert study.write(partial(read_study_left, key=study.key)).trials == 1
    assert choose(study, 0, None).number == 1
    assert choose(study, 1, None) is NoTrial.LATER
    resumed = choose(study, 1, 0)
    assert (resumed.number, resumed.attempt, study.optuna.trials[0].user_attrs) == (0, 2, {})
    assert choose(study, 2, 0) is NoTrial.NEEDS_CHOICE


def test_interrupted_and_queued_trials_come_before_a_paused_one(url):
    study, _ = with_one_paused(url, budget=3)
    study.write(partial(leases.release, lease=choose(study, 0, None)))
    study.optuna.enqueue_trial({"x": 1})
    assert [choose(study, worker, 0).number for worker in range(3)] == [1, 2, 0]


def test_an_attempt_that_has_lost_its_lease_pauses_nothing(url):
    study, first = with_one_paused(url)
    choose(study, 1, 0)
    study.write(partial(leases.release, lease=first, pause=PAUSE))
    assert (study.optuna.trials[0].state, study.optuna.trials[0].user_attrs) == (
        TrialState.RUNNING,
        {},
    )


def test_only_a_trial_that_is_still_paused_is_pruned(url):
    study, _ = with_one_paused(url)
    choose(study, 0, None)
    prune = partial(claims.prune, key=study.key, reasons={0: "hopeless", 1: "running"})
    assert [trial.number for trial in study.write(prune)] == [0]
    assert study.write(prune) == []
    first, second = study.optuna.trials
    assert (first.state, first.value, second.state) == (TrialState.PRUNED, 0.5, TrialState.RUNNING)
    assert (first.user_attrs["yard:outcome"], first.user_attrs["yard:reason"]) == (
        "pruned",
        "hopeless",
    )


def test_a_worker_reads_a_paused_trial_again_only_once_it_has_run(url):
    study, _ = with_one_paused(url)
    cache, every = StudyCache(study.key.study_id, keeps_waiting=True), as_states(None)

    def read():
        study.storage._read(lambda session: cache.refresh(session, every))
        return cache.trials(every)[0]

    def pause_at(epoch):
        lease = choose(study, 0, 0)
        study.send(lease, Changes(reports={epoch: 0.25}))
        seconds = {"yard:seconds": "0.033"}  # Two quick attempts can end with the same total.
        noted = Changes(
            user_attrs=PAUSE.user_attrs | seconds, system_attrs={"yard:paused_at": str(epoch)}
        )
        study.write(partial(leases.release, lease=lease, pause=noted))

    pause_at(2)
    assert read() is read()
    pause_at(3)
    assert list(read().intermediate_values) == [1, 2, 3]
    study.write(partial(leases.release, lease=choose(study, 0, 0)))
    assert "yard:outcome" not in read().user_attrs
