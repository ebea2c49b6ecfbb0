"""What a worker asks of the database during an epoch, and how current its answers are."""

import optuna
import pytest
from leased_study import Study
from optuna.trial import TrialState
from yard import wait_until

from trialyard.storage import attrs, database_thread, worker_queue, worker_storage
from trialyard.storage.errors import WaitState
from trialyard.storage.optuna_storage import database_of, trials_before_queue
from trialyard.storage.queue.claims import Choice, NoTrial
from trialyard.storage.rows.trial_rows import Changes


@pytest.fixture
def start(tmp_path):
    """Starts a worker's trial. Gives the study as others see it, the queue, and the trial."""
    study = Study(f"sqlite:///{tmp_path}/s.db")
    study.storage.set_study_system_attr(study.key.study_id, attrs.BUDGET, {"epochs": 100})
    queues = []

    def start():
        url = database_of(study.storage).url
        queues.append(queue := worker_queue.WorkerQueue(url, study.key, WaitState()))
        storage = worker_storage.WorkerStorage(queue, ["minimize"])
        queue.begin(buffer := queue.claim(study.runner.id, 0, None).result())
        own = optuna.load_study(study_name="s", storage=storage)
        return study, queue, optuna.Trial(own, buffer.lease.trial_id)

    yield start
    for queue in queues:
        queue.close()


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(database_thread, "PERIOD_SECONDS", 1000)
    monkeypatch.setattr(worker_queue, "FRESH_SECONDS", 1000)
    monkeypatch.setattr(worker_storage, "SLOW_EPOCH_SECONDS", 1000)


def test_a_quick_epoch_runs_no_statement_and_sees_its_own_progress(start, stopped_clock):
    study, queue, trial = start()
    storage, statements = trial.storage, []
    queue.study_left()
    storage._read(lambda session: session.connection.set_trace_callback(statements.append))
    for epoch in range(1, 6):
        trial.report(1 / epoch, epoch)
        queue.buffer.progress = epoch, 0
        storage.get_study_system_attrs(study.key.study_id)
        assert trials_before_queue(storage, study.key.study_id)[0].last_step == epoch
        assert queue.study_left().epochs == 100 - epoch
    assert statements == []
    queue.thread.wait(queue.thread.periodic)
    queue.forget_reads()
    assert (queue.study_left().epochs, study.optuna.trials[0].last_step) == (95, 5)


def test_parameters_its_own_writes_and_the_users_reads_are_never_late(start, stopped_clock):
    study, _, trial = start()
    x = trial.suggest_float("x", 0, 1)
    assert study.optuna.trials[0].params == {"x": x}
    trial.study.add_trial(optuna.create_trial(value=2.0))
    assert len(trials_before_queue(trial.storage, study.key.study_id)) == 2
    study.send(study.claim(1), Changes(state=TrialState.COMPLETE, values=[1.0]))
    study.optuna.set_user_attr("best", 1)
    assert (trial.study.best_value, trial.study.user_attrs) == (1.0, {"best": 1})


def test_reports_and_other_workers_trials_arrive_by_themselves(start):
    study, _, trial = start()
    trial.report(0.5, 1)
    study.claim(1)
    wait_until(lambda: study.optuna.trials[0].intermediate_values == {1: 0.5})
    wait_until(lambda: len(trials_before_queue(trial.storage, study.key.study_id)) == 2)


def test_the_choice_of_a_paused_trial_goes_by_what_the_claim_has_read(start, stopped_clock):
    study, queue, trial = start()
    storage, study_id, statements = trial.storage, study.key.study_id, []
    trial.report(0.5, 1)
    queue.buffer.progress = 1, 0
    queue.buffer.pause = Changes(user_attrs={attrs.OUTCOME: '"paused"'})
    queue.end()
    assert queue.claim(study.runner.id, 0, None).result() is NoTrial.NEEDS_CHOICE
    storage._read(lambda session: session.connection.set_trace_callback(statements.append))
    (paused,) = trials_before_queue(storage, study_id)
    assert (paused.state, paused.last_step, queue.study_left().epochs) == (
        TrialState.WAITING,
        1,
        99,
    )
    assert attrs.BUDGET in storage.get_study_system_attrs(study_id)
    assert statements == []
    queue.begin(queue.claim(study.runner.id, 0, None, Choice(0)).result())
    assert [t.state for t in trials_before_queue(storage, study_id)] == [TrialState.RUNNING]
    assert queue.buffer.earlier_reports == {1: 0.5}
