"""What a script's workers cost: their start, their memory, a replacement, and the checks.

    python benchmarks/script_workers.py [--setup-seconds 10] [--megabytes 1000]

It runs whichever trialyard Python finds, so two checkouts can be compared.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = """
import os, sys, time, numpy, optuna
data = [numpy.ones(int(sys.argv[2]) * 125_000 // 4) for _ in range(4)]
rows = [(n, str(n)) for n in range(1_000_000)]
while time.process_time() < float(sys.argv[1]):
    pass

def objective(trial):
    x = trial.suggest_float("x", 0, 1) + data[0][0] + rows[0][0]
    open(f"at-{os.getpid()}", "a").close()
    while os.path.exists("hold"):
        time.sleep(0.05)
    return x

optuna.create_study().optimize(objective, n_trials=4)
"""


def holders(folder):
    return {int(path.name[3:]) for path in folder.glob("at-*")}


def measure(workers, seconds, megabytes):
    """CPU seconds and PSS until all workers are in a trial, and the seconds to replace one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tune.py").write_text(SCRIPT)
        (folder / "hold").touch()
        words = ["run", "tune.py", f"--workers={workers}", "--", str(seconds), str(megabytes)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen(
            [sys.executable, "-P", "-m", "trialyard", *words], cwd=folder, **quiet
        ) as run:
            while len(holders(folder)) < workers:
                time.sleep(0.05)
            processes = [run, *run.children(recursive=True)]
            cpu = sum(sum(process.cpu_times()[:4]) for process in processes)
            memory = sum(process.memory_full_info().pss for process in processes)
            replaced = None
            if workers > 1:
                began = time.monotonic()
                os.kill(min(holders(folder)), 9)
                while len(holders(folder)) == workers:
                    time.sleep(0.005)
                replaced = time.monotonic() - began
            (folder / "hold").unlink()
    return cpu, memory / 2**20, replaced


def check_seconds(megabytes):
    """The CPU that the checks take for each trial, or None for a release without these."""
    try:
        from trialyard.hpo.effects.files import FileWatcher
        from trialyard.hpo.effects.variables import TrialVariables
    except ImportError:
        return None
    namespace = {"__name__": "__main__"}
    sys.argv[1:] = ["0", str(megabytes)]
    exec(SCRIPT.rpartition("optuna.create")[0], namespace)
    variables = TrialVariables({"objective": namespace["objective"]})
    with tempfile.TemporaryDirectory() as name:
        files, began = FileWatcher(Path(name), 0, variables.strings(), []), time.process_time()
        for number in range(50):
            with files.watching(number, Path(name)):
                pass
            variables.changes(with_data=True), files.shared(by_workers=True)
            variables.forget_changes()
    return (time.process_time() - began) / 50


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setup-seconds", type=float, default=10)
    parser.add_argument("--megabytes", type=int, default=1000)
    given = parser.parse_args()
    one, four = (measure(count, given.setup_seconds, given.megabytes) for count in (1, 4))
    print(f"CPU before the first trials: {four[0]:.1f} s for four, {four[0] / one[0]:.2f}x one's")
    print(f"PSS of four workers: {four[1]:.0f} MiB, {four[1] / one[1]:.2f}x one's")
    print(f"A killed worker's replacement is in its trial after {four[2]:.2f} s")
    if seconds := check_seconds(given.megabytes):
        print(f"The checks add {seconds:.2%} to a trial of one second")
