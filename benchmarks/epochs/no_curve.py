"""The sampler's regret beside TPE's, on functions that report no curve.

    python benchmarks/epochs/no_curve.py --seeds 20

Each seed places each function's optimum at random. Regret is the best setting's distance from the
optimal value, without any noise, and a kind's figure is the median over the seeds.
"""

from __future__ import annotations

import argparse
import math
import time

import numpy as np
import optuna

from trialyard.hpo import CurveSampler

SAMPLERS = {"ours": CurveSampler, "TPE": lambda seed: optuna.samplers.TPESampler(seed=seed)}


def offsets(trial: optuna.Trial, optimum: np.ndarray, count: int) -> np.ndarray:
    return np.array([trial.suggest_float(f"x{i}", 0, 1) for i in range(count)]) - optimum[:count]


def valley(trial: optuna.Trial, optimum: np.ndarray) -> float:
    x = offsets(trial, optimum, 4)
    return 30 * (np.diff(x) ** 2).sum() + x.sum() ** 2 / 4


def bumpy(trial: optuna.Trial, optimum: np.ndarray) -> float:
    x = offsets(trial, optimum, 4)
    return (x**2 + 0.03 * (1 - np.cos(10 * np.pi * x))).sum()


def mixed(trial: optuna.Trial, optimum: np.ndarray) -> float:
    kind = trial.suggest_categorical("kind", [0, 1, 2])
    rate = math.log10(trial.suggest_float(f"rate_{kind}", 1e-4, 1, log=True)) / 4 + 1
    layers = abs(trial.suggest_int("layers", 1, 6) - math.ceil(6 * optimum[4]))
    wrong = (kind - int(3 * optimum[5])) % 3
    smooth = (offsets(trial, optimum, 2) ** 2).sum() + 2 * (rate - optimum[6 + kind]) ** 2
    return smooth + 0.03 * layers + 0.1 * wrong


def cliff(trial: optuna.Trial, optimum: np.ndarray) -> float:
    """Like a learning rate: best just short of where the loss explodes."""
    x = offsets(trial, optimum, 4)
    return 1e4 if x[0] > 0.08 else np.abs(x[0]) + (x[1:] ** 2).sum()


KINDS = {
    "bowl, 2": lambda trial, optimum: (offsets(trial, optimum, 2) ** 2).sum(),
    "bowl, 6": lambda trial, optimum: (offsets(trial, optimum, 6) ** 2).sum(),
    "narrow valley, 4": valley,
    "3 of 12 matter": lambda trial, optimum: (offsets(trial, optimum, 12)[:3] ** 2).sum(),
    "bumpy, 4": bumpy,
    "mixed and conditional": mixed,
    "cliff, 4": cliff,
    "noisy bowl, 4": lambda trial, optimum: (offsets(trial, optimum, 4) ** 2).sum(),
    "plateau with a dip, 3": lambda t, o: 1 - math.exp(-15 * (offsets(t, o, 3) ** 2).sum()),
}


def regret(kind: str, sampler: str, seed: int, trials: int) -> float:
    rng = np.random.default_rng([seed, *kind.encode()])
    optimum, exact = rng.uniform(0.05, 0.95, 12), []

    def objective(trial: optuna.Trial) -> float:
        exact.append(KINDS[kind](trial, optimum))
        return exact[-1] + 0.02 * rng.normal() * kind.startswith("noisy")

    study = optuna.create_study(sampler=SAMPLERS[sampler](seed))
    study.optimize(objective, n_trials=trials)
    return exact[study.best_trial.number]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=60)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    seconds, gains = dict.fromkeys(SAMPLERS, 0.0), []
    print("| Function | Ours | TPE | TPE's over ours |\n|---|---|---|---|")
    for kind in KINDS:
        medians = []
        for sampler in SAMPLERS:
            began = time.process_time()
            medians.append(np.median([regret(kind, sampler, s, args.trials) for s in seeds]))
            seconds[sampler] += time.process_time() - began
        gains.append(medians[1] / medians[0])
        print(f"| {kind} | {medians[0]:.2g} | {medians[1]:.2g} | {gains[-1]:.1f} |", flush=True)
    print(f"\nGeometric mean {np.exp(np.log(gains).mean()):.1f}, least {min(gains):.2f}.")
    for sampler, total in seconds.items():
        print(f"{sampler}: {1000 * total / len(KINDS) / args.seeds / args.trials:.1f} ms a trial")


if __name__ == "__main__":
    main()
