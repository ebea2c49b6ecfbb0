"""Every trial saves its weights under one name with torch.save, and loads them again."""

import optuna
import torch
from meeting import meet


def objective(trial):
    torch.save({"w": trial.suggest_int("w", 1, 4)}, "{}.pt".format("checkpoint"))
    meet()
    return torch.load("checkpoint.pt")["w"]


study = optuna.create_study()
for w in (4, 1, 3):
    study.enqueue_trial({"w": w})
study.optimize(objective, n_trials=3)
print([trial.value for trial in study.trials])
