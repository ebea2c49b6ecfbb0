"""Arguments parsed at import, and a partial."""

import argparse
from functools import partial

import optuna

parser = argparse.ArgumentParser()
parser.add_argument("--trials", type=int, required=True)
parser.add_argument("--target", type=float, default=1.0)
args = parser.parse_args()


def score(trial, target):
    return -abs(trial.suggest_float("x", 0, 10) - target)


if __name__ == "__main__":
    study = optuna.create_study(direction=optuna.study.StudyDirection.MAXIMIZE)
    for step in range(args.trials):
        study.enqueue_trial({"x": step + 0.25})
    study.optimize(func=partial(score, target=args.target), n_trials=args.trials)
    print(len(study.trials), "trials,", study.direction.name)
    print("Aimed at", args.target, "and got", study.best_params["x"])
