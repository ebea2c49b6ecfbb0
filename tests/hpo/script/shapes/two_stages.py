"""A coarse search, more trials, and then a second study with the same sampler."""

import optuna


def objective(trial, low=-10.0, high=10.0):
    return abs(trial.suggest_float("x", low, high) - 3)


sampler = optuna.samplers.TPESampler(seed=42)
coarse = optuna.create_study(sampler=sampler)
coarse.optimize(objective, n_trials=6)
coarse.optimize(objective, n_trials=3)
print(len(coarse.trials), "trials,", coarse.direction.name)

centre = coarse.best_params["x"]
fine = optuna.create_study(sampler=sampler)
fine.enqueue_trial(coarse.best_params)
fine.optimize(lambda trial: objective(trial, centre - 1, centre + 1), n_trials=4)
print(len(fine.trials), "trials,", fine.direction.name)
print("No worse:", fine.best_value <= coarse.best_value)
