"""Trials take their data from one iterator, and a callback changes what they read."""

import optuna
from meeting import meet

chunks, bonus = iter([10, 20, 30, 40]), {"points": 0}


def objective(trial):
    meet()
    return next(chunks) + bonus["points"] + trial.suggest_int("n", 1, 1)


def reward(study, trial):
    bonus["points"] += 100


study = optuna.create_study()
study.optimize(objective, n_trials=4, callbacks=[reward])
print([trial.value for trial in study.trials])
