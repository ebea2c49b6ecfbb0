"""A live race on Fashion-MNIST with a cosine schedule: real training, 2 workers, equal wall time.

    python benchmarks/epochs/race.py --seeds 10 --seconds 30 --release PATH

The sides are `trialyard run --pause`, the same without `--pause`, another checkout of trialyard
(the folder that holds its `.links`), and plain Optuna with its defaults. All use SQLite, and all
tune race_objective.py. Each side's clock starts with its first trial, once the data is loaded,
and only trials that complete within the time count. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import optuna

HERE = Path(__file__).resolve().parent
OBJECTIVE = HERE / "race_objective.py"
WORKERS = 2
PAUSING, PLAIN = "trialyard --pause", "plain Optuna"


@dataclass(frozen=True)
class Result:
    trials: int
    epochs: int
    completed: list[tuple[float, float]]  # Seconds and value.

    def best(self, seconds: float) -> float:
        return min((value for at, value in self.completed if at <= seconds), default=math.inf)

    def seconds_to(self, goal: float) -> float:
        return min((at for at, value in self.completed if value <= goal), default=math.inf)


def run_side(side: str, checkout: Path, seed: int, seconds: float, folder: Path) -> Result:
    url = f"sqlite:///{folder}/race.db"
    if side == PLAIN:
        optuna.create_study(storage=url, study_name="race")  # Stock workers would race for this.
        seeds = range(seed * WORKERS, (seed + 1) * WORKERS)
        commands = [[OBJECTIVE, url, own, seconds] for own in seeds]
    else:
        options = {"study": "race", "storage": url, "dir": folder / "runs", "seed": seed}
        options |= {"workers": WORKERS, "timeout": f"{seconds:g}s", "direction": "minimize"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += ["--pause"] * (side == PAUSING)
        commands = [["-m", "trialyard", "run", f"{OBJECTIVE}:objective", *flags]]
    paths = os.pathsep.join(map(str, (checkout / ".links", HERE)))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "RACE_FOLDER": str(folder)}
    with (folder / "output").open("w") as output:
        workers = [
            subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=folder,
                env=env,
                stdout=output,
                stderr=output,
            )
            for words in commands
        ]
        failures = [worker.wait() != 0 for worker in workers]
    if any(failures):
        sys.exit(f"{side} failed with seed {seed}:\n{(folder / 'output').read_text()[-4000:]}")

    # A paused trial's start may be moved when it is resumed, so the objective notes the first.
    began = min(float(path.read_text()) for path in folder.glob("began-*"))
    trials = optuna.load_study(storage=url, study_name="race").get_trials(deepcopy=False)
    ends = [
        (trial.datetime_complete.timestamp() - began, trial.value)
        for trial in trials
        if trial.state == optuna.trial.TrialState.COMPLETE
    ]
    epochs = sum(len(trial.intermediate_values) for trial in trials)
    return Result(len(trials), epochs, [end for end in ends if end[0] <= seconds])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def summarize(results: dict[str, list[Result]], seconds: float) -> None:
    bests = {side: np.array([r.best(seconds) for r in runs]) for side, runs in results.items()}
    goal = float(np.median(bests[PLAIN]))
    print(f"\nThe goal is a loss of {goal:.4f}, plain Optuna's median best.\n")
    titles = ["Side", "Median best loss", "At half time", "Seeds lost to --pause"]
    row(*titles, "Median seconds to the goal", "Trials a seed", "Epochs a seed")
    print("|---" * 7 + "|")
    for side, runs in results.items():
        lost = f"{np.sum(bests[side] > bests[PAUSING])} of {len(runs)}" if side != PAUSING else ""
        row(
            side,
            f"{np.median(bests[side]):.4f}",
            f"{np.median([run.best(seconds / 2) for run in runs]):.4f}",
            lost,
            f"{np.median([run.seconds_to(goal) for run in runs]):.1f}",
            f"{np.median([run.trials for run in runs]):.0f}",
            f"{np.median([run.epochs for run in runs]):.0f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--images", type=int, default=12_000, help="to train on, up to 58,000")
    parser.add_argument("--release", type=Path, help="another checkout of trialyard")
    parser.add_argument("--skip-unpaused", action="store_true", help="leave out that side")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    if args.release and not (args.release / ".links" / "trialyard").is_dir():
        parser.error(f"{args.release} is not a checkout of trialyard: it has no .links/trialyard")

    os.environ["RACE_IMAGES"] = str(args.images)
    ours = HERE.parents[1]
    sides = {PAUSING: ours} | ({} if args.skip_unpaused else {"trialyard": ours})
    sides |= ({"the other checkout": args.release.resolve()} if args.release else {}) | {
        PLAIN: ours
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    row("Seed", "Side", "Trials", "Epochs", "Best loss")
    print("|---" * 5 + "|")
    results: dict[str, list[Result]] = {side: [] for side in sides}
    for seed in range(args.seeds):
        for side in np.roll(list(sides), seed).tolist():  # No side always goes first.
            with tempfile.TemporaryDirectory() as folder:
                result = run_side(side, sides[side], seed, args.seconds, Path(folder))
            results[side].append(result)
            row(seed, side, result.trials, result.epochs, f"{result.best(args.seconds):.4f}")
    summarize(results, args.seconds)


if __name__ == "__main__":
    main()
