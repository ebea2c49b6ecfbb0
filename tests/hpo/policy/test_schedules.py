import optuna
import pytest
from optuna.trial import TrialState, create_trial

from trialyard.hpo import CurvePruner
from trialyard.storage import attrs

EPOCHS = 40


def stepped(level, drop=0.3):
    """It stalls from epoch 3 until the rate drops, after epoch 24."""
    noise = [0.05, 0.0] + [0.03] * 22 + [0.0, 0.0]
    noise = [more + 0.001 * (epoch % 2) for epoch, more in enumerate(noise + [0.03] * 14)]
    return [level + more - drop * (epoch >= 24) for epoch, more in enumerate(noise)]


def steady(level):
    return [level - 0.01 * epoch for epoch in range(EPOCHS)]


def study_of(*curves, attributes=None, pruned=0):
    study = optuna.create_study(pruner=CurvePruner(EPOCHS, count_trials=True))
    for curve in curves:
        reports = dict(enumerate(curve, start=1))
        study.add_trial(
            create_trial(value=min(curve), intermediate_values=reports, user_attrs=attributes)
        )
    for _ in range(pruned):
        study.add_trial(create_trial(state=TrialState.PRUNED, intermediate_values={1: 9.0}))
    return study


def pruned_at(study, curve, attributes=lambda epoch: {}):
    trial = study.ask()
    for epoch, value in enumerate(curve, start=1):
        for key, told in attributes(epoch).items():
            trial.set_user_attr(key, told)
        trial.report(value, epoch)
        if trial.should_prune():
            study.tell(trial, state=TrialState.PRUNED)
            return epoch
    study.tell(trial, min(curve))
    return None


def rates(epoch):
    return {attrs.LR_SCHEDULED: True, attrs.LR_RATIO: 0.1 if epoch > 24 else 1.0}


def by_hand(epoch):
    return rates(epoch) | {attrs.LR_SCHEDULED: epoch > 24}


@pytest.mark.parametrize("attributes", [rates, by_hand])
def test_a_stall_before_the_rate_drops_is_no_reason_to_prune(attributes):
    study = study_of(stepped(1.0), attributes=attributes(EPOCHS))
    assert pruned_at(study, stepped(0.95), attributes) is None
    assert study.best_trial.number == 1


def test_the_first_few_counted_trials_are_not_told_apart_by_less_than_the_drop_will_bring():
    study = study_of(*(stepped(1 + i / 100) for i in range(3)), attributes=rates(EPOCHS))
    assert pruned_at(study, stepped(1.05, drop=0.5), rates) is None
    assert pruned_at(study, stepped(2.0), rates) < 10


def test_a_stall_after_the_last_drop_is_one():
    study = study_of(stepped(1.0), attributes=rates(EPOCHS))
    assert 25 < pruned_at(study, stepped(0.8, drop=0.05), rates) < EPOCHS


def test_without_rates_two_late_drops_show_a_schedule():
    assert pruned_at(study_of(stepped(1.0), stepped(1.1)), stepped(0.95)) is None


@pytest.mark.parametrize(
    "peers",
    [
        [stepped(1.0)],
        [stepped(1.0), steady(1.2), steady(1.3)],
        [steady(1.1), steady(1.2), steady(1.3)],
    ],
    ids=["one late drop", "one among others", "steady gains"],
)
def test_with_no_sign_of_a_schedule_a_stalled_trial_is_pruned(peers):
    assert pruned_at(study_of(*peers), stepped(0.9)) <= EPOCHS / 4


def test_in_a_longer_study_a_single_late_drop_is_tested_once():
    study = study_of(stepped(1.0), pruned=10)
    assert pruned_at(study, stepped(0.95)) is None


def test_a_single_late_drop_that_was_not_repeated_is_not_tested_again():
    study = study_of(stepped(1.0), pruned=10)
    assert pruned_at(study, stepped(0.8, drop=0)) > EPOCHS / 2
    assert pruned_at(study, stepped(0.75, drop=0)) <= EPOCHS / 4


def test_a_protected_trial_is_never_pruned():
    study = study_of(steady(1.0))
    curve = [5.0] * 20 + [float("nan")] * 20
    assert pruned_at(study, curve, lambda epoch: {attrs.NO_PRUNE: True}) is None
