"""A live race: the default pair against plain Optuna, training for real on 2 worker processes.

    python benchmarks/epochs/race.py --seeds 5 --seconds 12

Both sides tune task.py on Fashion-MNIST for the same time, with stock ``study.optimize`` and
replay.py's patience. Ours has trialyard's Storage and pair; plain Optuna has its own defaults.
Both use SQLite. The clock starts when both workers have loaded torch and the data.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import task
from replay import PATIENCE, Table
from simulate import targets

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.storage import Storage

SIDES = ("trialyard", "plain Optuna")
WORKERS = 2
CLOCKS = {"wall": time.monotonic, "cpu": time.process_time}


@cache
def data() -> Any:
    return task.load("fashion")


def warm_up(barrier: Any) -> None:
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    next(task.train(task.suggest(optuna.create_study().ask()), data(), seed=0))
    barrier.wait()


def open_study(side: str, url: str, seed: int, worker: int) -> optuna.Study:
    if side == "trialyard":
        parts = {"storage": Storage(url), "sampler": CurveSampler(seed), "pruner": CurvePruner()}
    else:
        parts = {
            "storage": url,
            "sampler": optuna.samplers.TPESampler(seed=seed * WORKERS + worker),
        }
    return optuna.create_study(study_name="race", load_if_exists=True, **parts)


def work(
    side: str, url: str, seed: int, worker: int, seconds: float, clock: str
) -> list[tuple[float, float]]:
    """The time and value of each trial that this worker completed before the bell."""
    study, now = open_study(side, url, seed, worker), CLOCKS[clock]
    started, completed = now(), []

    def objective(trial: optuna.Trial) -> float:
        best, best_epoch = math.inf, 0
        curve = task.train(task.suggest(trial), data(), seed=1000 * seed + trial.number)
        for epoch, (loss, _) in enumerate(curve, start=1):
            if now() - started > seconds:
                study.stop()
                raise optuna.TrialPruned
            trial.report(loss, epoch)
            if loss < best:
                best, best_epoch = loss, epoch
            stalled = epoch - best_epoch >= PATIENCE * task.EPOCHS
            if stalled or epoch == task.EPOCHS or not math.isfinite(loss):
                break
            if trial.should_prune():
                raise optuna.TrialPruned
        if best == math.inf:
            raise optuna.TrialPruned
        completed.append((now() - started, best))
        return best

    study.optimize(objective)
    return completed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu, on a busy machine")
    args = parser.parse_args()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    goal = targets(Table.load(Path(__file__).parent / "tables" / "fashion-loss.npz"))[0]
    print(f"The goal is a loss of {goal:.4f}, the median best of 20 unpruned random trials.\n")
    print(
        "| Seed | Side | Trials | Epochs | Best loss | Seconds to the goal |\n" + "|---" * 6 + "|"
    )
    context = multiprocessing.get_context("spawn")
    results: dict[str, list[tuple[float, float]]] = {side: [] for side in SIDES}
    with (
        ProcessPoolExecutor(WORKERS, context, warm_up, (context.Barrier(WORKERS),)) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        for seed in range(args.seeds):
            for side in SIDES[:: -1 if seed % 2 else 1]:  # Neither side always goes first.
                url = f"sqlite:///{folder}/{seed}-{SIDES.index(side)}.db"
                study = open_study(side, url, seed, 0)  # Stock workers crash if they race for this.
                jobs = [
                    pool.submit(work, side, url, seed, worker, args.seconds, args.clock)
                    for worker in range(WORKERS)
                ]
                completed = [end for job in jobs for end in job.result()]
                best = min((value for _, value in completed), default=math.inf)
                reached = min((at for at, value in completed if value <= goal), default=math.inf)
                results[side].append((best, reached))
                trials = study.get_trials(deepcopy=False)
                epochs = sum(len(trial.intermediate_values) for trial in trials)
                cells = f"{len(trials)} | {epochs} | {best:.4f} | {reached:.1f}"
                print(f"| {seed} | {side} | {cells} |", flush=True)
    for side, rows in results.items():
        best, reached = np.median(rows, axis=0)
        print(f"| Median | {side} | | | {best:.4f} | {reached:.1f} |")


if __name__ == "__main__":
    main()
