"""A split that is drawn at random once, by a cached function, beside one that draws nothing."""

import functools
import random

import optuna
from meeting import meet


@functools.cache
def samples():
    return list(range(100))


@functools.lru_cache
def split(size):
    return {"val": random.sample(samples(), size)}


def objective(trial):
    trial.suggest_float("x", 0, 1)
    meet()
    return hash(tuple(split(size=10)["val"])) % 10**9


study = optuna.create_study()
study.optimize(objective, n_trials=5)
afterwards = hash(tuple(split(size=10)["val"])) % 10**9
print(len({afterwards, *(trial.value for trial in study.trials)}), "split")
