"""Whichever trial finds the log new gives it a header."""

from pathlib import Path

import optuna
from meeting import meet


def objective(trial):
    is_new = not Path("log.csv").exists()
    meet()
    with Path("log.csv").open("a") as log:
        print("number,n\n" * is_new + f"{trial.number},0", file=log)
    return trial.suggest_int("n", 0, 0)


optuna.create_study().optimize(objective, n_trials=4)
print("done")
