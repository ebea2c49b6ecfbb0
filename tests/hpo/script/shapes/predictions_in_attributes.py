"""Each trial keeps its out-of-fold predictions, an array, in an attribute."""

import numpy as np
import optuna
from meeting import meet


def objective(trial):
    predictions = np.full(3, trial.suggest_int("depth", 1, 6))
    meet()
    trial.set_user_attr("oof", predictions)
    return predictions.mean()


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
print(study.best_trial.user_attrs["oof"] * 2)
