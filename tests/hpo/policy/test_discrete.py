import optuna
import pytest

from trialyard.hpo import CurvePruner, CurveSampler


def flat(trial):
    first = trial.suggest_categorical("a", [1, 2, 3, 4])
    return first + trial.suggest_float("b", 0.1, 0.3, step=0.1) + trial.suggest_int("c", 1, 3)


def conditional(trial):
    layers = trial.suggest_int("layers", 1, 3)
    widths = [trial.suggest_categorical(f"width_{i}", [8, 16]) for i in range(layers)]
    return sum(widths) + trial.suggest_int("heads", 1, layers)


def run(space, trials, curves, study=None):
    def objective(trial):
        value = space(trial)
        for epoch in range(1, 6 * curves):
            trial.report(value + 1 / epoch, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = study or optuna.create_study(sampler=CurveSampler(1), pruner=CurvePruner())
    study.optimize(objective, n_trials=trials)
    return study


def distinct(trials):
    return len({tuple((k, round(v, 6)) for k, v in trial.params.items()) for trial in trials})


@pytest.mark.parametrize("curves", [False, True])
@pytest.mark.parametrize(("space", "size"), [(flat, 36), (conditional, 2 + 4 * 2 + 8 * 3)])
def test_every_setting_is_tried_before_any_is_repeated(space, size, curves):
    study = run(space, size + 3, curves)
    assert distinct(study.trials[:size]) == size


def test_a_queued_trial_counts_as_tried_and_may_itself_be_a_repeat():
    study = run(flat, 0, False)
    for _ in range(2):
        study.enqueue_trial({"a": 1, "b": 0.3, "c": 1})
    assert distinct(run(flat, 37, False, study).trials) == 36


def test_the_settings_of_a_widened_range_are_all_tried():
    def space(high):
        return lambda trial: trial.suggest_int("a", 1, 3) + trial.suggest_int("b", 1, high)

    study = run(space(4), 6, False, run(space(2), 6, False))
    assert distinct(study.trials) == 12


@pytest.mark.parametrize("error", [MemoryError, optuna.TrialPruned])
def test_a_trial_that_ends_between_two_parameters_does_not_rule_its_value_out(error):
    def objective(trial):
        optimizer = trial.suggest_categorical("optimizer", ["adam", "sgd"])
        if trial.number == 1:
            raise error
        return trial.suggest_float("lr", 0, 1) + (optimizer == "adam")

    study = optuna.create_study(sampler=CurveSampler(0))
    for _ in range(2):
        study.enqueue_trial({"optimizer": "sgd"})
    study.optimize(objective, n_trials=20, catch=[MemoryError])
    assert sum(trial.params["optimizer"] == "sgd" for trial in study.trials[2:]) >= 5
