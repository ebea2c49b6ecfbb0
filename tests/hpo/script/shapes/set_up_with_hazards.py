"""The set-up uses torch's threads, holds a data file open, and has an exit handler."""

import atexit
from pathlib import Path

import optuna
import torch
from meeting import meet

torch.set_num_threads(2)
data = torch.ones(400, 400)
(data @ data).sum()
Path("data.bin").write_bytes(bytes(range(200)))
file = Path("data.bin").open("rb", buffering=0)  # noqa: SIM115
atexit.register(print, "once, at the end")


def objective(trial):
    file.seek(trial.suggest_int("at", 0, 199))
    meet()
    return file.read(1)[0] + float((data * 2).sum())


study = optuna.create_study()
for at in (7, 90, 3):
    study.enqueue_trial({"at": at})
study.optimize(objective, n_trials=3)
print([trial.value for trial in study.trials])
