"""What a command's trial costs beyond the command itself, in wall-clock time.

    python benchmarks/command_overhead.py [--rounds 3] [--trials 30] [--epochs 10]

The program prints its reports at once and saves a file, so nothing hides the overhead. A trial's
time runs from one start of the program to the next, so it holds all that the runner does with its
defaults: sampling, the database, the log, the CSV file and TensorBoard. The target is 0.2 s.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

PROGRAM = """\
import sys, time
print(time.monotonic(), file=open("starts", "a"))
for epoch in range(1, {epochs} + 1):
    print(f"epoch {{epoch}} val_loss={{float(sys.argv[1]) + 1 / epoch}}")
open(sys.argv[2] + "/best.pt", "w").write("weights")
"""
SWEEP = """\
command: {python} train.py {{x}} {{dir}}
monitor: val_loss
direction: minimize
parameters:
  x: {{low: 0.0, high: 1}}
weights: best.pt
"""


def intervals(folder, commands):
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    starts = list(map(float, (folder / "starts").read_text().split()))
    (folder / "starts").unlink()
    return [later - earlier for earlier, later in pairwise(starts)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--rounds", 3), ("--trials", 30), ("--epochs", 10)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    bare = [sys.executable, "train.py", "0.5", "."]
    run = [sys.executable, "-m", "trialyard", "run", "sweep.yaml", "--pruner=none"]
    alone, tuned = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "train.py").write_text(PROGRAM.format(epochs=args.epochs))
            (folder / "sweep.yaml").write_text(SWEEP.format(python=sys.executable))
            alone += intervals(folder, [bare] * args.trials)
            began = time.monotonic()
            tuned += intervals(folder, [[*run, f"--trials={args.trials}"]])
            print(f"The whole study took {time.monotonic() - began:.1f} s.")
    for name, average in (("median", statistics.median), ("mean", statistics.fmean)):
        command, trial = average(alone), average(tuned)
        print(f"{name}: command {command:.3f} s, trial {trial:.3f} s, more {trial - command:.3f} s")


if __name__ == "__main__":
    main()
