"""Callbacks that keep a log and pickle the study, which a rerun would load."""

import pickle
from pathlib import Path

import optuna

SAVED = Path("study.pkl")


def note(study, trial):
    with Path("notes.txt").open("a") as file:
        print(trial.number, trial.value, file=file)


study = pickle.loads(SAVED.read_bytes()) if SAVED.exists() else optuna.create_study()
for step in range(8):
    study.enqueue_trial({"x": step / 10})
study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=8, callbacks=[note])
SAVED.write_bytes(pickle.dumps(study))
print(len(pickle.loads(SAVED.read_bytes()).trials), "trials,", study.direction.name)
print("A note for each:", len(Path("notes.txt").read_text().splitlines()) == len(study.trials))
