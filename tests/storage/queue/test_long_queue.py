"""What a worker reads of a study, whatever others do to its queue and however long that is."""

import random
from functools import partial

import optuna
from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage.queue import claims, leases
from trialyard.storage.queue.leases import Lease
from trialyard.storage.rows.trial_cache import StudyCache, as_states
from trialyard.storage.rows.trial_rows import Changes, insert_trial

RESULT = Changes(state=TrialState.COMPLETE, values=[1.0])
EVERY = as_states(None)


def test_a_workers_cache_agrees_with_the_database_through_random_events(url):
    study, held, draw = Study(url, budget=None), [], random.Random(0)
    cache = StudyCache(study.key.study_id, keeps_waiting=True)

    def claim(step):
        who = {"key": study.key, "runner": study.runner.id, "worker": step}
        paused = study.write(partial(claims.paused_trials, key=study.key))
        choice = claims.Choice(draw.choice([None, *paused]))
        if isinstance(lease := study.write(partial(claims.claim, **who, choice=choice)), Lease):
            held.append(lease)

    def pause(step):
        outcome, epoch = {"yard:outcome": '"paused"'}, {"yard:paused_at": str(step)}
        noted = Changes(user_attrs=outcome, system_attrs=epoch)
        study.write(partial(leases.release, lease=held.pop(0), pause=noted))

    def fail_a_waiting_one(step):
        for trial in study.optuna.get_trials(states=[TrialState.WAITING])[-1:]:
            study.storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)

    anytime = [
        *[claim] * 3,
        *[lambda step: study.optuna.enqueue_trial({"x": step})] * 2,
        lambda step: study.optuna.add_trial(optuna.create_trial(value=step)),
        fail_a_waiting_one,
    ]
    while_held = [
        *[lambda step: study.send(held.pop(), RESULT)] * 2,
        lambda step: study.write(partial(leases.release, lease=held.pop())),
        pause,
    ]
    for step in range(200):
        draw.choice(anytime + while_held * bool(held))(step)
        if draw.random() < 0.5:
            queue = draw.random() < 0.5
            study.storage._read(partial(cache.refresh, states=EVERY, queue=queue))
            seen, stored = cache.trials(EVERY, queue=queue), study.optuna.get_trials(False)
            assert seen == (stored if queue else stored[: len(seen)])
            assert not any(trial.datetime_start for trial in stored[len(seen) :])


def test_a_trials_work_in_the_database_does_not_grow_with_the_queue(tmp_path):
    def sqlite_steps(queued):
        study, steps = Study(f"sqlite:///{tmp_path}/{queued}.db", budget=10), []
        key, template = study.key, optuna.create_trial(state=TrialState.WAITING)
        study.write(
            lambda s: [insert_trial(s, key.study_id, template, None) for _ in range(queued)]
        )
        cache = StudyCache(key.study_id, keeps_waiting=True)
        study.write(lambda s: s.connection.set_progress_handler(lambda: steps.append(1), 10))
        for _ in range(3):
            lease = study.claim(0)
            study.storage._read(partial(cache.refresh, states=EVERY, queue=False))
            study.storage._read(partial(claims.read_study_left, key=key))
            study.send(lease, RESULT)
        return len(steps)

    assert sqlite_steps(1000) < 1.1 * sqlite_steps(10)
