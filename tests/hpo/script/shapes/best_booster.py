"""The objective leaves its model in a global, and a callback keeps the best one."""

import optuna
from meeting import meet

model = best_model = None


def objective(trial):
    global model
    model = {"depth": trial.suggest_int("depth", 1, 6)}
    meet()
    return abs(model["depth"] - 4.2)


def keep_best(study, trial):
    global best_model
    if study.best_trial.number == trial.number:
        best_model = model


study = optuna.create_study(sampler=optuna.samplers.GridSampler({"depth": range(1, 7)}))
study.optimize(objective, callbacks=[keep_best])
print(best_model)
