"""A lambda over the locals of main(), whose result is the exit status."""

import sys

import numpy as np
from optuna import create_study
from optuna.samplers import TPESampler


def error(trial, x, y):
    return np.mean((trial.suggest_float("slope", 0, 5) * x - y) ** 2)


def main():
    x = np.linspace(0, 1, 20)
    study = create_study(direction="minimize", sampler=TPESampler(seed=1))
    for step in range(10):
        study.enqueue_trial({"slope": step / 2})
    study.optimize(lambda trial: error(trial, x, 3 * x), 10, show_progress_bar=True)
    print(len(study.trials), "trials,", study.direction.name)
    print(f"slope {study.best_params['slope']:.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
