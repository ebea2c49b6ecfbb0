"""CPU time per trial of the sampler and pruner, beside TPE's, in memory.

    python benchmarks/epochs/overhead.py

Each trial has 5 parameters and 20 reports, and asks the pruner after each. Then the time of one
verdict, on a short curve and on a long one.
"""

import math
import time

import numpy as np
import optuna
from optuna.pruners import MedianPruner, NopPruner
from optuna.samplers import RandomSampler, TPESampler

from trialyard.hpo import CurvePruner, CurveSampler

ROUNDS, TRIALS = 9, 5
SIZES = (1000, 10_000)
PAIRS = {
    "CurveSampler, CurvePruner": lambda: (CurveSampler(0), CurvePruner()),
    "TPE, no pruner": lambda: (TPESampler(seed=0), NopPruner()),
    "TPE, median": lambda: (TPESampler(seed=0), MedianPruner()),
    "Random, no pruner": lambda: (RandomSampler(seed=0), NopPruner()),
}


def objective(trial: optuna.Trial) -> float:
    """Runs all its epochs whatever the pruner says, so that every pair has the same work."""
    final = sum((trial.suggest_float(f"x{i}", 0, 1) - 0.3) ** 2 for i in range(4))
    final += abs(math.log10(trial.suggest_float("lr", 1e-5, 1, log=True)) + 3) / 5
    for epoch in range(1, 21):
        trial.report(final + 1 / epoch, epoch)
        trial.should_prune()
    return final + 1 / 20


def verdict_seconds(reports: int) -> float:
    """The mean over 2,000 further reports, of a trial that has beaten the best and then stalled."""
    study = optuna.create_study(pruner=CurvePruner())
    study.add_trial(optuna.trial.create_trial(value=1.0, intermediate_values={1: 1.0}))
    study.ask()
    trial = study.trials[-1]  # A copy: the storage's own cost of a report is not the pruner's.
    trial.intermediate_values = dict.fromkeys(range(1, reports + 1), 0.5)
    study.pruner.prune(study, trial)
    started = time.process_time()
    for step in range(reports + 1, reports + 2001):
        trial.intermediate_values[step] = 0.5
        study.pruner.prune(study, trial)
    return (time.process_time() - started) / 2000


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    source = optuna.create_study(sampler=RandomSampler(seed=1), pruner=NopPruner())
    source.optimize(objective, n_trials=1000)
    studies = []
    for stored in SIZES:
        for build in PAIRS.values():
            sampler, pruner = build()
            studies.append(study := optuna.create_study(sampler=sampler, pruner=pruner))
            study.add_trials(source.get_trials(deepcopy=False) * (stored // 1000))
            study.optimize(objective, n_trials=1)  # Fills the caches.
    # All take turns, so that a busy machine slows them alike.
    seconds = np.empty((ROUNDS, len(studies)))
    for turn, index in np.ndindex(seconds.shape):
        started = time.process_time()
        studies[index].optimize(objective, n_trials=TRIALS)
        seconds[turn, index] = (time.process_time() - started) / TRIALS
    print("| Trials stored |", " | ".join(PAIRS), "|\n" + "|---" * (len(PAIRS) + 1) + "|")
    for stored, row in zip(SIZES, np.median(seconds, axis=0).reshape(len(SIZES), -1), strict=True):
        print(f"| {stored:,} |", " | ".join(f"{1000 * value:.1f} ms" for value in row), "|")
    for reports in (1000, 100_000):
        print(f"A verdict after {reports:,} reports: {1000 * verdict_seconds(reports):.3f} ms")


if __name__ == "__main__":
    main()
