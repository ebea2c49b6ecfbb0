"""Record a small study as this release stores it, for tests/release/test_stored_studies.py.

    python scripts/record-study.py observe tests/release/studies/format-2
    python scripts/record-study.py fit tests/release/studies/format-2-fit

It ends with two trials finished, one interrupted halfway and one queued. The command runs in a
scratch folder, and that path and the host name are taken out of the records.
"""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import optuna

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from objectives import FITTING, TRAINING
from yard import Yard, wait_until

RUN = ("run", "tune.py", "--direction=minimize", "--trials=4", "--seed=1", "--pruner=none")
QUEUE = [(8, 0.05), (12, 0.02), (6, 0.03), (10, 0.01)]
SCRIPTS = {"observe": TRAINING.replace("patience=2", "patience=None"), "fit": FITTING}


def prepare(yard, script):
    yard.write("tune.py", script)
    (yard.dir / "runs").mkdir()
    study = optuna.create_study(storage=yard.url, study_name="tune")
    for width, rate in QUEUE:
        study.enqueue_trial({"width": width, "lr": rate})


def main(script, target):
    with tempfile.TemporaryDirectory() as scratch:
        with closing(Yard(Path(scratch, "calm"))) as calm:
            prepare(calm, script)
            calm(*RUN)
            curves = [list(trial.intermediate_values.values()) for trial in calm.trials()]
        with closing(Yard(Path(scratch, "kept"))) as yard:
            prepare(yard, script)
            yard.hold("2-6")
            run = yard.start(*RUN)
            yard.held("2-6")
            run.terminate()
            wait_until(lambda: "Stopping" in run.err)
            yard.release("2-6")
            run.finish(143)
        with closing(sqlite3.connect(yard.dir / "runs/studies.db")) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            database.execute("VACUUM")  # Free pages still hold the runner's row.
        for log in yard.dir.rglob("output.log"):
            text = log.read_text().replace(f"{yard.dir}/", "")
            log.write_text(re.sub(r"(?m)^# host: \S+", "# host: node1", text))
        for listing in yard.dir.rglob("written-files.jsonl"):
            own = [line for line in listing.read_text().splitlines(True) if str(yard.dir) in line]
            listing.write_text("".join(own).replace(str(yard.dir), "/project"))
        leftovers = shutil.ignore_patterns("*-wal", "*-shm")
        shutil.copytree(yard.dir / "runs", target / "stored", symlinks=True, ignore=leftovers)
        shutil.copy(yard.dir / "tune.py", target / "tune.py.txt")
        (target / "curves.json").write_text(json.dumps(curves) + "\n")


if __name__ == "__main__":
    main(SCRIPTS[sys.argv[1]], Path(sys.argv[2]))
