"""The race: seconds of wall clock to a target loss, on real training with two workers.

    python benchmarks/race/run.py                    # in full: about 12 hours on an idle machine
    python benchmarks/race/run.py --jobs short --sides trialyard optuna --seeds 3 --seconds 10

trialyard runs as `trialyard run --timeout` with its defaults, on SQLite. benchmarks/README.md has
the method, and what the other sides need installed.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
SECONDS = {"short": 40, "cosine": 360, "costs": 200}  # About 60 full trials' worth.
SIDES = {
    "trialyard": "trialyard",
    "optuna": "Optuna's default",
    "hyperband": "TPE, Hyperband",
    "promotion": "ASHA with promotion",
    "syne-asha": "Syne Tune's ASHA",
    "syne-cqr": "Syne Tune's ASHA with CQR",
    "priorband": "NePS's PriorBand",
}


def run_side(job: str, side: str, seed: int, seconds: float) -> np.ndarray:
    """A row for each epoch within the time: its start, its end and its loss."""
    words = [HERE / "peers.py", side, seed, seconds]
    if side == "trialyard":
        words = ["-m", "trialyard", "run", f"{HERE / 'job.py'}:objective", "--direction=minimize"]
        words += ["--workers=2", f"--seed={seed}", f"--timeout={seconds:g}s"]
    paths = [HERE.parents[1] / ".links", HERE.parent / "epochs", os.environ.get("PYTHONPATH", "")]
    with tempfile.TemporaryDirectory() as folder:
        env = {"RACE_JOB": job, "RACE_FOLDER": folder, "OMP_NUM_THREADS": "1"}
        env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True)
        if done.returncode:
            sys.exit(f"{side} failed with seed {seed}:\n{done.stderr.decode()[-3000:]}")
        epochs = np.vstack([np.loadtxt(path, ndmin=2) for path in Path(folder).glob("epochs-*")])
    epochs[:, :2] -= epochs[:, 0].min()
    return epochs[epochs[:, 1] <= seconds]


def summarize(job: str, results: dict[str, list[np.ndarray]], seconds: float) -> None:
    halfway = [np.nanmin(run[run[:, 1] <= seconds / 2, 2]) for run in results["optuna"]]
    target = np.median(halfway)
    times = {
        side: np.array([run[run[:, 2] <= target, 1].min(initial=seconds) for run in runs])
        for side, runs in results.items()
    }
    draws = np.random.default_rng(0).integers(len(halfway), size=(2, 4000, len(halfway)))
    print(f"\n{job}: the target is a loss of {target:.4f}, within {seconds:g} s.\n")
    print(
        "| Side | Mean seconds | Missed | Over trialyard's (90% interval) | Best loss | Training |"
    )
    print("|---" * 6 + "|")
    for side, runs in results.items():
        own, ours = times[side], times["trialyard"]
        low, high = np.quantile(own[draws[0]].mean(1) / ours[draws[1]].mean(1), (0.05, 0.95))
        ratio = f"{own.mean() / ours.mean():.2f} ({low:.2f}–{high:.2f})"
        best = np.median([np.nanmin(run[:, 2]) for run in runs])
        share = np.mean([np.sum(run[:, 1] - run[:, 0]) / 2 / run[:, 1].max() for run in runs])
        print(
            f"| {SIDES[side]} | {own.mean():.1f} | {np.sum(own == seconds)} of {len(own)} "
            f"| {'' if side == 'trialyard' else ratio} | {best:.4f} | {share:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, help="for each run, in place of the job's own")
    args = parser.parse_args()
    if args.seeds < 1 or not {"trialyard", "optuna"} <= set(args.sides):
        parser.error("it takes one seed or more, and the sides trialyard and optuna")
    for job in args.jobs:
        seconds, results = args.seconds or SECONDS[job], {side: [] for side in args.sides}
        for seed in range(args.seeds):
            for side in np.roll(args.sides, seed).tolist():  # No side always goes first.
                results[side].append(run_side(job, side, seed, seconds))
        summarize(job, results, seconds)


if __name__ == "__main__":
    main()
