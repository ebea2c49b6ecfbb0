"""A dataclass as the objective, and a last run with the best trial."""

from __future__ import annotations

from dataclasses import dataclass

import optuna


@dataclass
class Objective:
    low: int
    high: int

    def __call__(self, trial: optuna.Trial) -> float:
        return trial.suggest_int("n", self.low, self.high, step=2) ** 2


if __name__ == "__main__":
    objective = Objective(-10, 10)
    study = optuna.study.create_study(directions=["minimize"])
    study.optimize(objective, n_trials=9, gc_after_trial=True)
    print(len(study.trials), "trials,", study.direction.name)
    print("The same again:", objective(study.best_trial) == study.best_value)
