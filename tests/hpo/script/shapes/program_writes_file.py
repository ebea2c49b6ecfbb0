"""Another program leaves each trial's score in the same file."""

import subprocess
from pathlib import Path

import optuna
from meeting import meet


def objective(trial):
    subprocess.run(f"echo {trial.suggest_int('n', 1, 4)} > score.txt", shell=True, check=True)
    meet()
    return int(Path("score.txt").read_text())


study = optuna.create_study()
for n in (4, 1, 3):
    study.enqueue_trial({"n": n})
study.optimize(objective, n_trials=3)
print([trial.value for trial in study.trials])
