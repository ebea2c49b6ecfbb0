"""A grid, which ends the study by itself."""

import optuna

GRID = {"kernel": ["linear", "rbf"], "degree": [1, 2, 3]}


def objective(trial):
    kernel = trial.suggest_categorical("kernel", GRID["kernel"])
    return len(kernel) + trial.suggest_int("degree", 1, 3)


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.GridSampler(GRID))
study.optimize(objective)
print(len(study.trials), "trials,", study.direction.name)
print(sorted(tuple(trial.params.values()) for trial in study.trials))
