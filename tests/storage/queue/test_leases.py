"""The rules that the database enforces, on each kind of database."""

import json
from functools import partial

import optuna
import pytest
from optuna.study import StudyDirection
from optuna.trial import TrialState

from trialyard.storage import Storage, attrs
from trialyard.storage.errors import LeaseLost, StudyGone
from trialyard.storage.queue import leases, runners
from trialyard.storage.queue.claims import NoTrial, claim
from trialyard.storage.rows import study_identity, study_rows
from trialyard.storage.rows.trial_writes import Changes
from trialyard.storage.status.ranking import rank

RESULT = Changes(state=TrialState.COMPLETE, values=[1.0], reports={1: 1.0})


class Study:
    def __init__(self, url, budget=2, name="s"):
        self.storage = Storage(url)
        self.write = self.storage._write
        self.runner = runners.Runner(lease_seconds=600)

        def create(session):
            study_id, _ = study_rows.create(session, name, [StudyDirection.MINIMIZE])
            study_rows.system_attrs.set(session, study_id, attrs.BUDGET, {"trials": budget})
            key = study_identity.register(session, study_id)
            runners.write_heartbeat(session, key, self.runner)
            return key

        self.key = self.write(create)
        self.optuna = optuna.load_study(study_name=name, storage=self.storage)

    def claim(self, worker):
        return self.write(partial(claim, key=self.key, runner=self.runner.id, worker=worker))

    def send(self, lease, changes):
        self.write(lambda session: leases.write(session, lease, changes, 0))


def test_the_budget_counts_running_trials_and_not_failed_ones(url):
    study = Study(url)
    first, second = study.claim(0), study.claim(1)
    assert study.claim(2) is NoTrial.LATER
    study.send(first, Changes(state=TrialState.FAIL))
    third = study.claim(2)
    study.send(second, RESULT)
    study.send(third, Changes(state=TrialState.PRUNED))
    assert (third.number, study.claim(0)) == (2, NoTrial.FINISHED)


def test_a_claim_or_a_result_whose_answer_was_lost_can_be_sent_again(url):
    study = Study(url)
    lease = study.claim(0)
    assert study.claim(0) == lease
    study.send(lease, RESULT)
    study.send(lease, RESULT)
    assert [(t.value, t.intermediate_values) for t in study.optuna.trials] == [(1.0, {1: 1.0})]


def test_a_superseded_attempt_can_change_nothing(url):
    study = Study(url)
    old = study.claim(0)
    assert study.write(partial(leases.release, lease=old))
    new = study.claim(1)
    assert (new.number, new.attempt) == (0, 2)
    before = study.optuna.trials
    for changes in (RESULT, Changes(reports={1: 2.0}), Changes(user_attrs={"a": json.dumps(1)})):
        with pytest.raises(LeaseLost):
            study.send(old, changes)
    assert not study.write(partial(leases.release, lease=old))
    assert study.optuna.trials == before
    study.send(new, RESULT)
    with pytest.raises(LeaseLost):
        study.send(old, RESULT)


def test_a_lease_does_not_reach_a_study_that_replaced_its_own(url):
    study = Study(url)
    lease = study.claim(0)
    optuna.delete_study(study_name="s", storage=url)
    other = optuna.create_study(study_name="s", storage=url)
    other.ask()
    with pytest.raises(LeaseLost):
        study.send(lease, RESULT)
    with pytest.raises(StudyGone):
        study.claim(0)
    assert other.trials[0].state is TrialState.RUNNING


def test_a_renamed_study_keeps_its_identity_and_a_copy_gets_its_own(url):
    study = Study(url)
    optuna.copy_study(from_study_name="s", from_storage=url, to_storage=url, to_study_name="copy")
    assert Study(url, name="copy").key.uuid != study.key.uuid
    optuna.copy_study(from_study_name="s", from_storage=url, to_storage=url, to_study_name="new")
    optuna.delete_study(study_name="s", storage=url)
    assert Study(url, name="new").key.uuid == study.key.uuid


@pytest.mark.parametrize("directions", [["maximize"], ["minimize", "maximize"]])
def test_the_ranking_agrees_with_optuna(url, directions):
    def objective(trial):
        trial.set_constraint("c", trial.suggest_int("c", -2, 1))
        return [trial.suggest_int(f"v{i}", 0, 6) for i in range(len(directions))]

    storage = Storage(url)
    sampler = optuna.samplers.RandomSampler(seed=1)
    study = optuna.create_study(storage=storage, directions=directions, sampler=sampler)
    study.optimize(objective, n_trials=40)
    ranking = storage._read(lambda session: rank(session, study._study_id))
    expected = study.best_trials if len(directions) > 1 else [study.best_trial]
    assert sorted(ranking.best) == [trial._trial_id for trial in expected]
    assert len(ranking.infeasible) == sum(trial.params["c"] > 0 for trial in study.trials)
