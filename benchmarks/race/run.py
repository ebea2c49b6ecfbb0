"""The race: seconds of wall clock to a target loss, on real training with two workers.

    python benchmarks/race/run.py race.jsonl --sides trialyard optuna
    python benchmarks/race/run.py race.jsonl --minutes 30   # adds the other sides, as time allows
    python benchmarks/race/run.py race.jsonl --minutes 0    # only reports

Each run is appended to the file as it ends, and none that is there is run again. So a race that was
cut short still reports, and goes on where it stopped. benchmarks/README.md has the method, and what
the other sides need installed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import peers
import psutil
from jobs import JOBS

HERE = Path(__file__).resolve().parent
SIDES = {
    "trialyard": "trialyard",
    "optuna": "Optuna's default",
    "hyperband": "TPE, Hyperband",
    "promotion": "ASHA with promotion",
    "syne-asha": "Syne Tune's ASHA",
    "syne-cqr": "Syne Tune's ASHA with CQR",
    "priorband": "NePS's PriorBand",
}
START_UP = 10  # Seconds added to trialyard's --timeout, whose clock starts before the race's.

Result = dict[str, Any]


def play(job: str, side: str, seed: int, folder: str) -> None:
    """A side's own process. A peer's is a fork, so that its imports cost the race no time."""
    os.chdir(folder)
    os.setsid()  # Ctrl-C is for the race, which then ends the side.
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    if side != "trialyard":
        peers.tune(JOBS[job], side, seed)
    command = [sys.executable, "-m", "trialyard", "run", f"{HERE / 'objective.py'}:objective"]
    command += ["--direction=minimize", f"--workers={peers.WORKERS}", f"--seed={seed}"]
    command.append(f"--timeout={JOBS[job].seconds + START_UP:g}s")
    env = {"RACE_JOB": job, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parents[1] / ".links")}
    os.execve(sys.executable, command, os.environ | env)


def read_epochs(folder: str) -> np.ndarray:
    """A row for each epoch so far: its start, its end, its loss and its worker."""
    whole_lines = Path(folder, "epochs").read_text().rpartition("\n")[0]
    return np.array(whole_lines.split(), dtype=float).reshape(-1, 4)


def run_side(job: str, side: str, seed: int) -> Result:
    """Run until the first epoch that reaches the target, or until the job's limit."""
    target, limit = JOBS[job].target, JOBS[job].seconds
    with tempfile.TemporaryDirectory(prefix="race-", ignore_cleanup_errors=True) as folder:
        Path(folder, "epochs").touch()
        process = multiprocessing.get_context("fork").Process(
            target=play, args=(job, side, seed, folder)
        )
        process.start()
        try:
            while True:
                time.sleep(0.25)  # After an exec, `join` would ignore its timeout.
                epochs = read_epochs(folder)
                began = epochs[:, 0].min(initial=math.inf)
                if (epochs[:, 2] <= target).any() or time.time() > began + limit:
                    break
                if not process.is_alive():
                    log = Path(folder, "log").read_text()[-3000:]
                    sys.exit(f"{side} ended early on {job}, with seed {seed}:\n{log}")
        finally:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                for member in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.join()
    epochs[:, :2] -= began
    seconds = epochs[epochs[:, 2] <= target, 1].min(initial=limit)
    starts, ends, _, workers = epochs[epochs[:, 1] <= seconds].T
    spans = (ends[workers == one].max() - starts[workers == one].min() for one in set(workers))
    return {
        **{"job": job, "side": side, "seed": seed, "target": target, "limit": limit},
        "seconds": round(seconds, 3),
        "epochs": len(ends),
        "training": round((ends - starts).sum(), 3),
        "wall": round(sum(spans), 3),  # From each worker's first epoch to its last.
    }


def report(job: str, results: list[Result]) -> None:
    """Each ratio is over the seeds that both its sides have run."""
    runs = {s: {r["seed"]: r for r in results if (r["job"], r["side"]) == (job, s)} for s in SIDES}
    if not any(runs.values()):
        return
    print(f"\n{job}: a loss of {JOBS[job].target}, within {JOBS[job].seconds:g} s.\n")
    print("| Side | Mean seconds | Missed | Over trialyard's | Epochs | An epoch | Training |")
    print("|---" * 7 + "|")
    for side, own in runs.items():
        if not own:
            continue
        seconds, epochs, training, wall = np.array(
            [[r[key] for key in ("seconds", "epochs", "training", "wall")] for r in own.values()]
        ).T
        both = [] if side == "trialyard" else sorted(own.keys() & runs["trialyard"].keys())
        times = np.array([[runs[s][seed]["seconds"] for seed in both] for s in (side, "trialyard")])
        cells = (
            SIDES[side],
            f"{seconds.mean():.1f}",
            f"{np.sum(seconds == JOBS[job].seconds)} of {len(own)}",
            _ratio(*times),
            f"{epochs.mean():.0f}",
            f"{1000 * training.sum() / epochs.sum():.0f} ms",
            f"{training.sum() / wall.sum():.0%}",
        )
        print("|", " | ".join(cells), "|")


def _ratio(theirs: np.ndarray, ours: np.ndarray) -> str:
    """With its 90% interval, by a bootstrap. Fewer than three runs give none."""
    if len(ours) < 3:
        return f"{theirs.mean() / ours.mean():.2f}" if len(ours) else ""
    rng = np.random.default_rng(0)
    above, below = (rng.choice(times, (4000, len(ours))).mean(axis=1) for times in (theirs, ours))
    low, high = np.quantile(above / below, (0.05, 0.95))
    return f"{theirs.mean() / ours.mean():.2f} ({low:.2f}–{high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the runs so far, as JSON lines")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no run after these")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    args.file.touch()
    results = [
        result
        for result in map(json.loads, args.file.read_text().splitlines())
        if (job := JOBS[result["job"]]).target == result["target"]
        and job.seconds == result["limit"]
    ]
    done = {(result["job"], result["side"], result["seed"]) for result in results}
    warm = set()
    with suppress(KeyboardInterrupt):
        for seed, name in itertools.product(range(args.seeds), args.jobs):
            for side in np.roll(args.sides, seed).tolist():  # No side always goes first.
                if (name, side, seed) in done or time.monotonic() >= deadline:
                    continue
                if side != "trialyard" and (name, side) not in warm:
                    JOBS[name].warm_up()
                    peers.PEERS[side](JOBS[name], seed)  # Its imports.
                    warm.add((name, side))
                results.append(run_side(name, side, seed))
                with args.file.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
                print(f"{name}, {side}, seed {seed}: {results[-1]['seconds']} s", file=sys.stderr)
    for name in args.jobs:
        report(name, results)


if __name__ == "__main__":
    main()
