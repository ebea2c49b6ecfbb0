"""A study for each column of the labels, in a loop."""

from functools import partial

import optuna


def objective(trial, target):
    return abs(trial.suggest_int("depth", 1, 4) - target)


for target in (2, 3):
    study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
    study.optimize(partial(objective, target=target))
    print(target, study.best_params)
