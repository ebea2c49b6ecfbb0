"""What the race tunes: an MLP on Fashion-MNIST under AdamW, as one of three jobs.

    python benchmarks/race/jobs.py JOB        # finds the job's target again

Every side appends each epoch's times and loss to a file in its working directory, and is judged by
that alone.
"""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "epochs"))
import task

torch.set_num_threads(1)
torch.set_flush_denormal(True)
optuna.logging.set_verbosity(optuna.logging.ERROR)

# A job's target is the second best result of this many random settings, each trained in full.
RANDOM_SETTINGS = 50

# Each parameter's low end, high end, whether it is on a log scale, and a usual value for PriorBand.
COMMON = {
    "adamw_lr": (1e-4, 1e-1, True, 1e-3),
    "weight_decay": (1e-6, 1e-1, True, 1e-2),
    "dropout": (0.0, 0.5, False, 0.1),
    "layers": (1, 3, False, 2),
}
ALIKE = COMMON | {"width": (48, 96, True, 64), "batch_size": (64, 128, True, 96)}
UNLIKE = COMMON | {"width": (16, 256, True, 64), "batch_size": (32, 512, True, 128)}


@dataclass
class Job:
    images: int
    epochs: int
    schedule: str
    space: dict[str, tuple[Any, Any, bool, Any]]
    target: float
    seconds: float  # A run's limit: about 50 full trials between the two workers.

    @cached_property
    def data(self) -> task.Data:
        return task.load("fashion", self.images)

    def warm_up(self) -> None:
        """The data and the first optimizer step take seconds, which no side is charged."""
        self.build({name: usual for name, (*_, usual) in self.space.items()}).epoch()

    def suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        for name, (low, high, log, _) in self.space.items():
            ask = trial.suggest_int if isinstance(low, int) else trial.suggest_float
            ask(name, low, high, log=log)
        return trial.params

    def build(self, params: dict[str, Any]) -> task.Training:
        fixed = {"optimizer": "adamw", "schedule": self.schedule}
        return task.Training(params | fixed, self.data, self.epochs)

    def parts(self, training: task.Training) -> dict[str, Any]:
        """What a checkpoint holds."""
        schedule = {"cosine": training.cosine} if self.schedule == "cosine" else {}
        return {"model": training.model, "optimizer": training.optimizer, **schedule}

    def train_epoch(self, training: task.Training) -> float:
        began = time.time()
        loss = training.epoch()[0]
        with Path("epochs").open("a") as file:
            print(began, time.time(), loss, os.getpid(), file=file)
        return loss


JOBS = {
    "short": Job(3500, 30, "constant", ALIKE, target=0.4791, seconds=30),
    "cosine": Job(30_000, 12, "cosine", ALIKE, target=0.3485, seconds=100),
    "costs": Job(8000, 15, "constant", UNLIKE, target=0.4148, seconds=45),
}


def find_target(job: Job) -> None:
    study, results = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), []
    job.warm_up()
    for number in range(RANDOM_SETTINGS):
        torch.manual_seed(number)
        training, began = job.build(job.suggest(study.ask())), time.process_time()
        best = np.fmin.reduce([training.epoch()[0] for _ in range(job.epochs)])
        results.append((best, (time.process_time() - began) / job.epochs))
    losses, seconds = np.sort(results, axis=0).T
    print(f"The target is {losses[1]:.4f}. The best losses: {losses[:8].round(4)}")
    print("Seconds of an epoch, least, median and most:", np.quantile(seconds, (0, 0.5, 1)))


if __name__ == "__main__":
    find_target(JOBS[sys.argv[1]])
