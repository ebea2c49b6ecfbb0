"""Recorded curves with the model's size as a second objective, or as a constraint.

    python benchmarks/epochs/model_size.py [TABLES...] --seeds 10 --trials 60

Every side runs the same number of trials. With two objectives, it prints the hypervolume as a share
of the whole table's. With the constraint, which half the table breaks, it prints the regret of the
best feasible trial.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import optuna
from optuna.pruners import NopPruner
from optuna.samplers import RandomSampler, TPESampler
from replay import Policy
from run import HERE, PAIR, header, row, table_paths
from simulate import Setting, simulate

from trialyard.hpo import CurvePruner
from trialyard.hpo.pausing import PauseScheduler

RANDOM = Policy(lambda seed, epochs: (RandomSampler(seed), CurvePruner(epochs)))
SIDES = {
    "TPE, no pruner": (Policy(lambda seed, _: (TPESampler(seed=seed), NopPruner())), None),
    "trialyard": (PAIR, PauseScheduler),
    "trialyard, no pausing": (PAIR, None),
    "Random, no pruner": (Policy(lambda seed, _: (RandomSampler(seed), NopPruner())), None),
    "Random, pausing": (RANDOM, PauseScheduler),
    "Random, pruning": (RANDOM, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", type=Path, nargs="*", default=[HERE / "tables"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--size", choices=("objective", "constraint"), default="objective")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    paths, setting = table_paths(parser, args.tables), Setting(trials=args.trials, size=args.size)

    is_objective = args.size == "objective"
    header("Side", "Full trials", "Hypervolume" if is_objective else "Regret")
    for side in args.sides:
        policy, scheduler = SIDES[side]
        runs = [
            simulate(path, policy, seed, setting, scheduler) for path in paths for seed in seeds
        ]
        work = np.mean([run["work"][-1] for run in runs])
        result = np.mean([run["hypervolume" if is_objective else "regret"] for run in runs])
        row(side, f"{work:.1f}", f"{result:.1%}")


if __name__ == "__main__":
    main()
