"""An earlier study, and a range that has been widened."""

import numpy as np
import optuna
import pytest

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import attrs


def train(trial, final, slowness=1.0, sign=1):
    for epoch in range(1, 31):
        trial.report(sign * (final + slowness / epoch**2), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return sign * final


def peak_at(x, sign=1):
    return lambda trial: train(trial, abs(trial.suggest_float("x", 0, 1) - x), sign=sign)


def new_study(storage=None, seed=0, earlier=None, **options):
    study = optuna.create_study(
        storage=storage, sampler=CurveSampler(seed), pruner=CurvePruner(), **options
    )
    if earlier:
        study._storage.set_study_system_attr(study._study_id, attrs.FROM, earlier)
    return study


def storage_with_earlier(objective, **options):
    storage = optuna.storages.InMemoryStorage()
    new_study(storage, 9, study_name="old", **options).optimize(objective, n_trials=40)
    return storage


def xs(study, objective, trials):
    study.optimize(objective, n_trials=trials)
    return np.array([trial.params["x"] for trial in study.trials])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_first_proposals_lean_on_an_earlier_study(sign):
    direction = "minimize" if sign == 1 else "maximize"
    storage = storage_with_earlier(peak_at(0.75, sign), direction=direction)

    def distance(earlier):
        early = [xs(new_study(storage, seed, earlier), peak_at(0.75), 3)[1:] for seed in range(12)]
        return np.abs(np.array(early) - 0.75).mean()

    assert distance("old") < 0.7 * distance(None)


def test_new_results_overrule_a_misleading_study():
    study = new_study(storage_with_earlier(peak_at(0.75)), earlier="old")
    assert np.median(np.abs(xs(study, peak_at(0.25), 40)[20:] - 0.25)) < 0.15


def test_an_earlier_study_that_is_gone_changes_nothing():
    gone = xs(new_study(earlier="old"), peak_at(0.5), 10)
    assert gone.tolist() == xs(new_study(), peak_at(0.5), 10).tolist()


@pytest.mark.parametrize(
    "suggest",
    [
        lambda trial: trial.suggest_float("other", 0, 1),
        lambda trial: trial.suggest_float("x", 2, 3) + trial.suggest_int("other", 0, 1),
        lambda trial: len(trial.suggest_categorical("x", ["a", "bb"])),
    ],
)
def test_an_earlier_study_may_have_another_space(suggest):
    study = new_study(storage_with_earlier(lambda t: train(t, suggest(t))), earlier="old")
    assert np.abs(xs(study, peak_at(0.5), 15) - 0.5).min() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_the_new_part_of_a_widened_range_gets_a_fair_look(seed):
    def objective(high):
        def run(trial):
            x = trial.suggest_float("x", 0, high)
            # All that was seen speaks against it, and it starts slowly too.
            return train(trial, -0.5, slowness=4) if x > 1 else train(trial, x)

        return run

    study = new_study(seed=seed)
    study.optimize(objective(1), n_trials=40)
    study.optimize(objective(1.2), n_trials=6)
    assert study.best_params["x"] > 1
