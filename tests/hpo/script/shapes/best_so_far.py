"""A global guards the file of the best model, and each trial appends to a log."""

from pathlib import Path

import optuna
from meeting import meet

best_loss, results = float("inf"), []


def objective(trial):
    global best_loss
    loss = trial.suggest_float("loss", 0, 1)
    with Path("log.txt").open("a") as log:
        print(trial.number, file=log)
    meet()
    results.append((loss, len(results)))
    if loss < best_loss:
        best_loss = loss
        Path("best.txt").write_text(str(trial.number))
    return loss


study = optuna.create_study()
for loss in (0.2, 0.5, 0.1, 0.9):
    study.enqueue_trial({"loss": loss})
study.optimize(objective, n_trials=4)
print(best_loss, results)
