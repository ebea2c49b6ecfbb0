"""Optuna's lines go to the root logger's file, and a callback notes each gain in the study."""

import logging
from pathlib import Path

import optuna

logging.basicConfig(filename="search.log", filemode="w", level=logging.INFO)
logging.info("Start")
optuna.logging.enable_propagation()
optuna.logging.disable_default_handler()


def note_gain(study, trial):
    if study.user_attrs.get("best") != study.best_value:
        study.set_user_attr("best", study.best_value)


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(lambda trial: trial.suggest_int("depth", 1, 6), callbacks=[note_gain])
log = Path("search.log").read_text()
print(log.count("Start"), log.count("finished with value"), study.best_value)
