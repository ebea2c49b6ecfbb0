"""A manager collects a row for each trial, and sorts them afterwards."""

import optuna
from meeting import meet


class Search:
    def __init__(self):
        self.rows = []
        self.study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())

    def objective(self, trial):
        depth = trial.suggest_int("depth", 1, 6)
        meet()
        self.rows.append((depth / 7, depth))
        return depth / 7

    def run(self):
        self.study.optimize(self.objective)
        return sorted(self.rows)


print(Search().run())
