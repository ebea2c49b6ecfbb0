"""What the race tunes: an MLP on Fashion-MNIST under AdamW, as one of three jobs.

``RACE_JOB`` names the job. Every side appends each epoch's time and loss to a file in
``RACE_FOLDER``, and is judged by that alone. `trialyard run` calls ``objective``.
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import optuna
import task
import torch

import trialyard

# Each parameter's low end, high end, whether it is on a log scale, and a usual value for PriorBand.
COMMON = {
    "adamw_lr": (1e-4, 1e-1, True, 1e-3),
    "weight_decay": (1e-6, 1e-1, True, 1e-2),
    "dropout": (0.0, 0.5, False, 0.1),
    "layers": (1, 3, False, 2),
}
ALIKE = COMMON | {"width": (48, 96, True, 64), "batch_size": (64, 128, True, 96)}
UNLIKE = COMMON | {"width": (16, 512, True, 64), "batch_size": (32, 512, True, 128)}
JOBS = {  # Images, schedule and space.
    "short": (4000, "constant", ALIKE),  # Epochs of about 40 ms.
    "cosine": (36_000, "cosine", ALIKE),  # Of 0.3 s or more.
    "costs": (12_000, "constant", UNLIKE),  # Epochs that differ more than tenfold.
}
IMAGES, SCHEDULE, SPACE = JOBS[os.environ["RACE_JOB"]]

torch.set_num_threads(1)
torch.set_flush_denormal(True)
DATA = task.load("fashion", IMAGES)


def suggest(trial: optuna.Trial) -> dict[str, Any]:
    for name, (low, high, log, _) in SPACE.items():
        ask = trial.suggest_int if isinstance(low, int) else trial.suggest_float
        ask(name, low, high, log=log)
    return trial.params


def build(params: dict[str, Any]) -> task.Training:
    return task.Training(params | {"optimizer": "adamw", "schedule": SCHEDULE}, DATA)


def parts(training: task.Training) -> dict[str, Any]:
    """What a checkpoint holds."""
    schedule = {"cosine": training.cosine} if SCHEDULE == "cosine" else {}
    return {"model": training.model, "optimizer": training.optimizer, **schedule}


def train_epoch(training: task.Training) -> float:
    began = time.time()
    loss = training.epoch()[0]
    with Path(os.environ["RACE_FOLDER"], f"epochs-{os.getpid()}").open("a") as file:
        print(began, time.time(), loss, file=file)
    return loss


def objective(trial: optuna.Trial) -> float:
    training = build(suggest(trial))
    with trialyard.observe(trial, epochs=task.EPOCHS, checkpoint=parts(training)) as run:
        for _ in run.epochs():
            run.report(train_epoch(training))
    return run.best


# The first optimizer step takes seconds, which no side is charged.
build({name: usual for name, (*_, usual) in SPACE.items()}).epoch()
