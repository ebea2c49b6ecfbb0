"""Objectives whose curves mislead a policy that compares the best values at equal steps."""

import math

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import attrs


def new_study(direction="minimize", seed=0):
    sampler, pruner = CurveSampler(seed=seed), CurvePruner(count_trials=True)
    return optuna.create_study(direction=direction, sampler=sampler, pruner=pruner)


def report(trial, curve, steps=None):
    for step, value in zip(steps or range(1, len(curve) + 1), curve, strict=True):
        trial.report(value, step)
        if trial.should_prune():
            raise optuna.TrialPruned


def completes(study, curve, value, steps=None, planned=None):
    def objective(trial):
        trial.suggest_float("x", 0, 1)
        if planned:
            trial.set_user_attr(attrs.EPOCHS, planned)
        report(trial, curve, steps)
        return value

    study.optimize(objective, n_trials=1)
    return study.trials[-1].state == TrialState.COMPLETE


def test_a_score_that_starts_at_zero_is_found_though_the_first_trial_stayed_there():
    study = new_study("maximize")
    assert completes(study, [0.0] * 20, 0.0)
    assert completes(study, [0.0] * 6 + [epoch / 14 for epoch in range(1, 15)], 1.0)


@pytest.mark.parametrize("missing", [math.inf, math.nan])
def test_trials_that_first_validate_in_the_fifth_epoch_complete(missing):
    study = new_study()
    for floor in (0.3, 0.2, 0.1):
        curve = [missing] * 4 + [floor + 1 / epoch for epoch in range(5, 21)]
        assert completes(study, curve, curve[-1])
    assert not completes(study, [missing] * 20, missing)
    assert len(study.trials[-1].intermediate_values) == 5


def test_one_lucky_report_does_not_beat_a_better_mean():
    study = new_study("maximize")
    lucky, steady, poor = [500.0] + [200.0, 210.0] * 20, [450.0, 440.0] * 20, [100.0, 90.0] * 20
    assert completes(study, lucky, np.mean(lucky))
    assert completes(study, [500.0, *steady], np.mean(steady))
    assert not completes(study, poor, np.mean(poor))


def decayed(epochs, floor=0.0):
    shares = np.arange(1, epochs + 1) / epochs
    return list(floor + 1 / (shares * epochs) + 0.3 * (1 + np.cos(np.pi * shares)))


def test_a_longer_schedule_is_compared_at_the_same_share_of_its_epochs():
    study = new_study()
    for floor in np.linspace(0.05, 0, 8):
        completes(study, decayed(5, floor), decayed(5, floor)[-1], planned=5)
    assert not completes(study, decayed(40, 2), decayed(40, 2)[-1], planned=40)
    assert completes(study, decayed(40), decayed(40)[-1], planned=40)


def test_a_smaller_batch_is_compared_after_as_many_epochs_and_not_steps():
    study = new_study()

    def run(floor, per_epoch):
        curve = [floor + 1 / epoch for epoch in range(1, 11)]
        return completes(study, curve, curve[-1], range(per_epoch, 11 * per_epoch, per_epoch))

    for floor in np.linspace(0.15, 0.1, 8):
        run(floor, 200)
    assert not run(0.5, 3200)
    assert run(0.0, 3200)


def falling(trial):
    floor = (trial.suggest_float("x", 0, 1) - 0.3) ** 2
    report(trial, [floor + 1 / epoch for epoch in range(1, 11)])
    return floor + 0.1


def test_a_poor_choice_without_a_curve_does_not_take_over_the_study():
    def objective(trial):
        return 0.9 if trial.suggest_categorical("linear", [True, False]) else falling(trial)

    study = new_study()
    study.optimize(objective, n_trials=40)
    assert sum(trial.params["linear"] for trial in study.trials) <= 13


def test_the_sampler_leaves_settings_that_the_objective_gives_up_at_once():
    def objective(trial):
        if trial.suggest_float("size", 0, 1) > 0.5:
            raise optuna.TrialPruned
        return falling(trial)

    study = new_study()
    study.optimize(objective, n_trials=40)
    assert sum(trial.params["size"] > 0.5 for trial in study.trials[15:]) <= 10


def test_a_study_of_the_accuracy_whose_trials_report_their_loss_finds_the_best():
    def objective(trial):
        floor = (trial.suggest_float("x", 0, 1) - 0.3) ** 2
        report(trial, [floor + 1 / epoch for epoch in range(1, 11)])
        return 0.9 - floor

    study = new_study("maximize")
    study.optimize(objective, n_trials=20)
    assert all(trial.state == TrialState.COMPLETE for trial in study.trials)
    assert study.best_params["x"] == pytest.approx(0.3, abs=0.02)


def test_a_trial_that_stalls_only_by_the_usual_last_epoch_completes():
    study = new_study()
    assert completes(study, [0.1 + 1 / epoch for epoch in range(1, 4)], 0.1 + 1 / 3)
    assert completes(study, [0.5, 0.7, 0.8], 0.5)
