"""Folds that are made once and cached, one that gives NaN, and a dump of the study."""

import functools
import math
import pickle
from pathlib import Path

import optuna
from meeting import meet

FOLDS = {}


@functools.cache
def size():
    return 100


def fold(index):
    if index not in FOLDS:
        FOLDS[index] = [index / 10] * size()
    return FOLDS[index]


def objective(trial):
    depth, scores = trial.suggest_int("depth", 1, 6), []
    meet()
    for index in range(3):
        scores.append(math.nan if (depth, index) == (6, 2) else depth + fold(index)[0])
        trial.report(scores[-1], index)
    return sum(scores) / 3


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
Path("study.pickle").write_bytes(pickle.dumps(study))
print(pickle.loads(Path("study.pickle").read_bytes()).best_params)
