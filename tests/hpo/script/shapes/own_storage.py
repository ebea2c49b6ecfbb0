"""A named study in its own database, which tops itself up to a total."""

import logging
import sys

import optuna

optuna.logging.get_logger("optuna").addHandler(logging.StreamHandler(sys.stdout))
URL = "sqlite:///tuning.db"


def objective(trial):
    return trial.suggest_float("x", -1, 1) ** 2


study = optuna.create_study(study_name="my study", storage=URL, load_if_exists=True)
study.optimize(objective, n_trials=10 - len(study.trials))
again = optuna.load_study(study_name="my study", storage=URL)
print(len(again.trials), "trials,", again.direction.name)
print(optuna.get_all_study_names(URL))
