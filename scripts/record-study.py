"""Record a small study as this release stores it, for the tests in tests/release.

    python scripts/record-study.py observe tests/release/studies/format-2
    python scripts/record-study.py KIND tests/release/studies/format-2-KIND

KIND is fit, paused, lightning, transformers, command or ranks.

The command runs in a scratch folder, and that path and the host name are taken out of the records.
"""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import optuna

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from objectives import FITTING, PAUSABLE, PROGRAM, TRAINING
from rank_objectives import FIT, LIGHTNING, TRANSFORMERS
from yard import Yard, wait_until

START = ("run", "tune.py", "--direction=minimize")
RUN = (*START, "--trials=4", "--seed=1", "--pruner=none")
QUEUE = [{"width": width, "lr": lr} for width, lr in [(8, 0.05), (12, 0.02), (6, 0.03), (10, 0.01)]]
# With dropout, so that each rank's stored random state matters. A bias before the batch norm has
# only rounding errors as its gradient, so with Adam the curves would differ between machines.
NOISY_FIT = FIT.replace('"NOISY" in os.environ', "True").replace("(6, 16)", "(6, 16, bias=False)")
# The frameworks' own checkpoints and logs would hold this machine's paths and name.
BARE_LIGHTNING = LIGHTNING.replace("Trainer(", "Trainer(enable_checkpointing=False, logger=False, ")
BARE_TRANSFORMERS = TRANSFORMERS.replace("use_cpu=True,", 'use_cpu=True, save_strategy="no",')


def prepare(yard, script, queue):
    yard.write("tune.py", script)
    (yard.dir / "runs").mkdir()
    study = optuna.create_study(storage=yard.url, study_name="tune")
    for params in queue:
        study.enqueue_trial(params)


def interrupt(yard, command, at):
    yard.hold(at)
    run = yard.start(*command)
    yard.held(at)
    run.terminate()
    wait_until(lambda: "Stopping" in run.err)
    yard.release(at)
    run.finish(143)


def curves_of(yard):
    return [list(trial.intermediate_values.values()) for trial in yard.trials("tune")]


def record_interrupted(script, yard, calm):
    """Two trials are finished, one is interrupted halfway and one is queued."""
    prepare(calm, script, QUEUE)
    calm(*RUN)
    prepare(yard, script, QUEUE)
    interrupt(yard, RUN, "2-6")
    return {"curves.json": curves_of(calm)}


def record_paused(yard, calm):
    """Several trials are paused, and the best two have been confirmed."""
    yard.write("tune.py", PAUSABLE)
    # With this seed, the policy goes on with two of the paused trials next.
    interrupt(yard, (*START, "--seed=3", "--pause", "--trials=12", "--no-tensorboard"), "10-5")
    confirmed = yard.json("confirm", "tune.py", "--top=2", "--seeds=2")
    trials = yard.trials("tune")
    prepare(calm, PAUSABLE, [trial.params for trial in trials])
    calm(*START, "--seed=3", f"--trials={len(trials)}", "--pruner=none")
    return {"curves.json": curves_of(calm), "confirmed.json": confirmed}


def record_driver(script, at, ranks, yard, calm):
    """One trial is finished, and the next is interrupted halfway."""
    flags = ["--gpus=none", f"--nproc-per-trial={ranks}"]
    command = (*START, "--seed=1", "--pruner=none", "--no-tensorboard", *flags)
    for each in (yard, calm):
        each.write("tune.py", script)
        each(*command, "--trials=1")
    calm(*command, "--trials=2")
    interrupt(yard, (*command, "--trials=2", "--grace=100"), at)
    left = calm.ledger("ledger-0")[len(yard.ledger("ledger-0")) :]
    rest = {"flags": flags, "updates": [line[0] for line in left]}
    return {"curves.json": curves_of(calm), "rest.json": rest}


def copy_without_local_names(yard, target):
    with closing(sqlite3.connect(yard.dir / "runs/studies.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.execute("VACUUM")  # Free pages still hold the runner's row.
    for log in yard.dir.rglob("output.log"):
        text = log.read_text().replace(f"{yard.dir}/", "").replace(sys.prefix, ".venv")
        text = re.sub(r"(?m)^.*https://.*\n", "", text)  # Lightning advertises its services.
        log.write_text(re.sub(r"(?m)^# host: \S+", "# host: node1", text))
    for listing in yard.dir.rglob("written-files.jsonl"):
        own = [line for line in listing.read_text().splitlines(True) if str(yard.dir) in line]
        listing.write_text("".join(own).replace(str(yard.dir), "/project"))
    for command in yard.dir.rglob("command.json"):
        command.write_text(command.read_text().replace(str(yard.dir), "/project"))
    leftovers = shutil.ignore_patterns("*-wal", "*-shm", ".runs", "undo")
    shutil.copytree(yard.dir / "runs", target / "stored", symlinks=True, ignore=leftovers)
    shutil.copy(yard.dir / "tune.py", target / "tune.py.txt")


def main(record, target):
    with tempfile.TemporaryDirectory() as scratch:
        yard, calm = Yard(Path(scratch, "kept")), Yard(Path(scratch, "calm"))
        with closing(yard), closing(calm):
            expected = record(yard, calm)
        copy_without_local_names(yard, target)
    for name, value in expected.items():
        (target / name).write_text(json.dumps(value) + "\n")


KINDS = {
    "observe": partial(record_interrupted, TRAINING.replace("patience=2", "patience=None")),
    "fit": partial(record_interrupted, FITTING),
    "paused": record_paused,
    "lightning": partial(record_driver, BARE_LIGHTNING, "0-9", 1),
    "transformers": partial(record_driver, BARE_TRANSFORMERS, "0-9", 1),
    "command": partial(record_driver, PROGRAM, "0-4", 1),
    "ranks": partial(record_driver, NOISY_FIT, "0-7", 2),
}

if __name__ == "__main__":
    main(KINDS[sys.argv[1]], Path(sys.argv[2]))
