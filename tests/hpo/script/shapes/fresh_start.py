"""It deletes its study first, to start afresh."""

import contextlib

import optuna

URL = "sqlite:///tuning.db"

with contextlib.suppress(KeyError):
    optuna.delete_study(study_name="fresh", storage=URL)
study = optuna.create_study(study_name="fresh", storage=URL)
study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=10)
print(len(study.trials), "trials,", study.direction.name)
