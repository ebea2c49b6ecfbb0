"""The first script that anybody writes: no main guard, and no direction."""

import optuna


def objective(trial):
    x = trial.suggest_float("x", -10, 10)
    return (x - 2) ** 2


study = optuna.create_study()
study.optimize(objective, n_trials=12)
print(len(study.trials), "trials,", study.direction.name)
print(study.best_params)
