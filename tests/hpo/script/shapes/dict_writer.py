"""A csv.DictWriter that stays open around optimize."""

import csv
from pathlib import Path

import optuna
from meeting import meet

with Path("trials.csv").open("w", newline="") as file:
    writer = csv.DictWriter(file, ["depth", "loss"])
    writer.writeheader()

    def objective(trial):
        depth = trial.suggest_int("depth", 1, 6)
        meet()
        writer.writerow({"depth": depth, "loss": depth / 7})
        return depth / 7

    study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
    study.optimize(objective)
print(sorted(Path("trials.csv").read_text().split()))
