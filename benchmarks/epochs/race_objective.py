"""What race.py tunes: task.py's network with a cosine schedule, trained to the end.

`trialyard run` calls ``objective``. Run as a script, it is one worker of plain Optuna, which pays
for no records or checkpoints.
"""

from __future__ import annotations

import math
import os
import sys
import time
from functools import cache
from pathlib import Path

import optuna
import task
import torch

torch.set_num_threads(1)
torch.set_flush_denormal(True)
DATA = task.load("fashion", int(os.environ.get("RACE_IMAGES", 3000)))
COSINE = {"schedule": "cosine"}

# The first optimizer step takes seconds, which no side should be charged.
_SETTING = {"optimizer": "adamw", "adamw_lr": 1e-3, "layers": 1, "width": 16, "batch_size": 384}
task.Training(_SETTING | {"dropout": 0.1, "weight_decay": 0.0} | COSINE, DATA).epoch()


@cache
def note_start() -> None:
    if folder := os.environ.get("RACE_FOLDER"):
        Path(folder, f"began-{os.getpid()}").write_text(str(time.time()))


def objective(trial: optuna.Trial) -> float:
    import trialyard

    note_start()
    training = task.Training(task.suggest(trial, schedules=False) | COSINE, DATA)
    saved = {"model": training.model, "optimizer": training.optimizer, "cosine": training.cosine}
    with trialyard.observe(trial, epochs=task.EPOCHS, checkpoint=saved) as run:
        for _ in run.epochs():
            run.report(training.epoch()[0])
    return run.best


def plain_objective(trial: optuna.Trial) -> float:
    note_start()
    training = task.Training(task.suggest(trial, schedules=False) | COSINE, DATA)
    best = math.inf
    for epoch in range(1, task.EPOCHS + 1):
        if not math.isfinite(loss := training.epoch()[0]):
            break
        best = min(best, loss)
        trial.report(loss, epoch)
        if epoch < task.EPOCHS and trial.should_prune():
            raise optuna.TrialPruned
    if best == math.inf:
        raise optuna.TrialPruned
    return best


if __name__ == "__main__":
    url, seed, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
    torch.manual_seed(seed)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.load_study(storage=url, study_name="race", sampler=sampler)
    study.optimize(plain_objective, timeout=seconds)
