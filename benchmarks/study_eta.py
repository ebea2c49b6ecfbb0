"""How far the study's ETA is from the truth, on real training with pruning and two workers.

    python benchmarks/study_eta.py [--seeds 0 1 2] [--trials 50 | --total-epochs 500] [--pause]
                                   [--keep DIR]

Each seed is one `trialyard run examples/digits.py`, read twice a second as `status` reads it. An
error is |estimate - time that was left| / time that was left, and an unknown estimate is infinitely
wrong. The figures are medians over the readings after the first quarter of a study's time. Beside
the ETA stands the usual estimate, from the share done over the time since the first trial began.
The last column is the share of those readings whose range held the time that was left.

It needs the machine to itself: other work changes the pace, which neither can foresee.
"""

import argparse
import math
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from trialyard.hpo.analysis.eta import study_eta, study_percent
from trialyard.storage.overview import OverviewReader
from trialyard.storage.rows.study_rows import find_study
from trialyard.storage.snapshots import Overview
from trialyard.storage.sql.schema import open_database
from trialyard.storage.sql.url import sqlite_url

OBJECTIVE = Path(__file__).parents[1] / "examples" / "digits.py"
POLL_SECONDS = 0.5

Readings = list[tuple[float, Overview]]


def watch(seed: int, flags: list[str]) -> Readings:
    """The study from its first trial's start to its last trial's end."""
    readings: Readings = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        database = open_database(sqlite_url(Path(folder, "studies.db")))
        command = [sys.executable, "-m", "trialyard", "run", str(OBJECTIVE), f"--dir={folder}"]
        command += ["--direction=maximize", "--workers=2", *flags, f"--seed={seed}"]
        with subprocess.Popen(command, stdout=log, stderr=log) as run:
            reader = None
            while not readings or not has_ended(readings[-1][1]):
                time.sleep(POLL_SECONDS)
                if run.poll():
                    log.seek(0)
                    sys.exit(f"The run failed:\n{log.read()}")
                if reader is None:
                    key = database.read(lambda session: find_study(session, OBJECTIVE.stem))
                    reader = key and OverviewReader(key)
                elif (overview := database.read(reader.read)).counts.running or readings:
                    readings.append((time.monotonic(), overview))
        database.close()
    return [(moment - readings[0][0], overview) for moment, overview in readings]


def has_ended(overview: Overview) -> bool:
    return study_percent(overview) == 100 and not overview.counts.running


def finished_over_elapsed(elapsed: float, overview: Overview) -> float | None:
    percent = study_percent(overview)
    return elapsed / percent * (100 - percent) if percent else None


def judged_readings(readings: Readings) -> Readings:
    end = readings[-1][0]
    return [(elapsed, overview) for elapsed, overview in readings if end / 4 <= elapsed < end]


def hits(readings: Readings) -> list[bool]:
    """Whether each range held the truth. An unknown one did not."""
    end = readings[-1][0]
    ranges = [(end - elapsed, study_eta(each)) for elapsed, each in judged_readings(readings)]
    return [eta is not None and eta.low <= left <= eta.high for left, eta in ranges]


def errors(readings: Readings) -> tuple[list[float], list[float]]:
    """Those of our ETA, and those of the usual estimate."""
    end = readings[-1][0]

    def error(estimate: float | None, elapsed: float) -> float:
        return math.inf if estimate is None else abs(estimate / (end - elapsed) - 1)

    judged = judged_readings(readings)
    etas = [(study_eta(overview), elapsed) for elapsed, overview in judged]
    return (
        [error(eta.seconds if eta else None, elapsed) for eta, elapsed in etas],
        [error(finished_over_elapsed(elapsed, overview), elapsed) for elapsed, overview in judged],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--total-epochs", type=int, help="the budget, in place of --trials")
    parser.add_argument("--pause", action="store_true")
    parser.add_argument("--keep", type=Path, help="save the readings here, and reuse those found")
    options = parser.parse_args()
    epochs = options.total_epochs
    budget = f"--total-epochs={epochs}" if epochs else f"--trials={options.trials}"
    flags = [budget, "--pause" if options.pause else "--no-pause"]
    all_ours, all_usual, all_hits = [], [], []
    print("seed  seconds  pruned  study ETA  finished/elapsed  in range")
    for seed in options.seeds:
        kept = options.keep and options.keep / f"seed-{seed}{''.join(flags)}.pickle"
        if kept and kept.exists():
            readings = pickle.loads(kept.read_bytes())
        else:
            readings = watch(seed, flags)
            if kept:
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(pickle.dumps(readings))
        (ours, usual), held = errors(readings), hits(readings)
        seconds, last = readings[-1]
        figures = f"{median(ours):9.1%}  {median(usual):16.1%}  {fmean(held):8.0%}"
        print(f"{seed:4}  {seconds:7.0f}  {last.counts.pruned:6}  {figures}", flush=True)
        all_ours += ours
        all_usual += usual
        all_hits += held
    figures = f"{median(all_ours):9.1%}  {median(all_usual):16.1%}  {fmean(all_hits):8.0%}"
    print(f"{'all readings':21}  {figures}")


if __name__ == "__main__":
    main()
