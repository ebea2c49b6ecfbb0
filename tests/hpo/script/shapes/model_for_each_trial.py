"""It clears a folder, pickles a model for each trial there, and loads the best."""

import pickle
import shutil
from pathlib import Path

import optuna
from meeting import meet

MODELS = Path("models")
shutil.rmtree(MODELS, ignore_errors=True)
MODELS.mkdir()


def objective(trial):
    depth = trial.suggest_int("depth", 1, 6)
    meet()
    (MODELS / f"{trial.number}.pickle").write_bytes(pickle.dumps({"depth": depth}))
    return abs(depth - 4.2)


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
best = pickle.loads((MODELS / f"{study.best_trial.number}.pickle").read_bytes())
print(best, len(list(MODELS.iterdir())))
