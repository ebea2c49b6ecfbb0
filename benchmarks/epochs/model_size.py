"""Recorded curves with the model's size as a second objective, or as a constraint.

    python benchmarks/epochs/model_size.py [TABLES...] --seeds 10 --trials 60

Every side runs the same number of trials. With two objectives, it prints the hypervolume, and the
work until it is that which Optuna's default ends with. With the constraint, which half the table
breaks, it prints the regret of the best feasible trial.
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
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    paths, setting = table_paths(parser, args.tables), Setting(trials=args.trials, size=args.size)

    is_objective, goals = args.size == "objective", None
    titles = ["Hypervolume", "Full trials to TPE's hypervolume"] if is_objective else ["Regret"]
    header("Side", "Full trials", *titles)
    for side, (policy, scheduler) in SIDES.items():
        runs = [[simulate(p, policy, seed, setting, scheduler) for seed in seeds] for p in paths]
        work = f"{np.mean([run['work'][-1] for table in runs for run in table]):.1f}"
        if not is_objective:
            row(side, work, f"{np.mean([run['regret'] for table in runs for run in table]):.1%}")
            continue
        finals = np.array([[run["volumes"][-1][1] for run in table] for table in runs])
        goals = np.median(finals, axis=1) if goals is None else goals
        reached = [
            next((spent for spent, volume in run["volumes"] if volume >= goal), np.inf)
            for table, goal in zip(runs, goals, strict=True)
            for run in table
        ]
        row(side, work, f"{finals.mean():.1%}", f"{np.median(reached):.1f}")


if __name__ == "__main__":
    main()
