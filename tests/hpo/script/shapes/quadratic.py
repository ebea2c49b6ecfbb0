"""The first script that anybody writes: no main guard, and no direction."""

import optuna
from meeting import meet


def objective(trial):
    x = trial.suggest_float("x", -10, 10)
    meet()
    return (x - 2) ** 2


study = optuna.create_study()
for step in range(12):
    study.enqueue_trial({"x": step - 5.25})
study.optimize(objective, n_trials=12)
print(len(study.trials), "trials,", study.direction.name)
print(study.best_params)
