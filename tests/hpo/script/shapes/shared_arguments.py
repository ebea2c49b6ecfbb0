"""Each trial writes its settings into the parsed arguments, and so does the last run."""

import argparse

import optuna
from meeting import meet

parser = argparse.ArgumentParser()
parser.add_argument("--depth", type=int, default=2)
args = parser.parse_args()


def train(args):
    return abs(args.width - 9.5) + len(args.name)


def objective(trial):
    args.depth = trial.suggest_int("depth", 1, 6)
    meet()
    args.width, args.name = 2**args.depth, f"depth-{args.depth}"
    return train(args)


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
args.width = 2 ** study.best_params["depth"]
print(args.width, train(args))
