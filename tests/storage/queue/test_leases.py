"""The rules that the database enforces, on each kind of database."""

import json
from functools import partial

import optuna
import pytest
from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage import Storage
from trialyard.storage.errors import LeaseLost, StudyGone
from trialyard.storage.overview import rank
from trialyard.storage.queue import leases
from trialyard.storage.queue.claims import NoTrial, steps_saved
from trialyard.storage.rows import study_rows
from trialyard.storage.rows.study_rows import read_budget
from trialyard.storage.rows.trial_rows import Changes

RESULT = Changes(state=TrialState.COMPLETE, values=[1.0], reports={1: 1.0})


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


def test_a_copy_of_the_user_attributes_is_the_study_only_once_the_original_is_gone(url):
    """That is how stock optuna-dashboard renames a study."""
    study = Study(url, budget=7)
    copy = optuna.create_study(study_name="new", storage=url)
    for key, value in optuna.load_study(study_name="s", storage=url).user_attrs.items():
        copy.set_user_attr(key, value)
    assert study.storage.get_study_system_attrs(copy._study_id) == {}
    optuna.delete_study(study_name="s", storage=url)
    key = study.write(partial(study_rows.register, study_id=copy._study_id))
    assert (key.uuid, study.write(partial(read_budget, key=key)).trials) == (study.key.uuid, 7)
    assert study.storage.get_study_user_attrs(key.study_id) == {}


@pytest.mark.parametrize("directions", [["maximize"], ["minimize", "maximize"]])
def test_the_ranking_agrees_with_optuna(url, directions):
    def objective(trial):
        constraint = trial.suggest_int("c", -2, 1)
        if hasattr(trial, "set_constraint"):
            trial.set_constraint("c", constraint)
        else:  # As samplers store it before Optuna 5.
            storage.set_trial_system_attr(trial._trial_id, "constraints", [constraint])
        return [trial.suggest_int(f"v{i}", 0, 6) for i in range(len(directions))]

    storage = Storage(url)
    sampler = optuna.samplers.RandomSampler(seed=1)
    study = optuna.create_study(storage=storage, directions=directions, sampler=sampler)
    study.optimize(objective, n_trials=40)
    ranking = storage._read(lambda session: rank(session, study._study_id))
    expected = study.best_trials if len(directions) > 1 else [study.best_trial]
    assert sorted(ranking.best) == [trial._trial_id for trial in expected]
    assert len(ranking.infeasible) == sum(trial.params["c"] > 0 for trial in study.trials)


def test_a_checkpoint_within_an_epoch_is_progress_between_two_crashes(url):
    study = Study(url)
    lease = study.claim(0)
    counts = [
        study.write(partial(leases.count_crash, lease=lease, epochs=0, steps=steps))
        for steps in (0, 0, 40, 40, 80)
    ]
    assert counts == [1, 2, 1, 2, 1]
    assert study.write(partial(steps_saved, key=study.key)) == 80


@pytest.mark.parametrize(
    ("saved", "counts"), [((0, 1, 2, 3), [1, 1, 1, 1]), ((0, 0, 0, 0), [1, 1, 2, 3])]
)
def test_epochs_that_were_lost_with_a_process_hide_no_later_progress(url, saved, counts):
    study = Study(url)
    lease = study.claim(0)
    study.write(partial(leases.hold, lease=lease, epochs=4))
    assert [
        study.write(partial(leases.count_crash, lease=lease, epochs=n)) for n in saved
    ] == counts
