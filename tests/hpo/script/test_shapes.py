"""Each script in shapes/ ends the same way under `python` and under `trialyard run`."""

import json
import re
import shutil
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from yard import Yard, require, wait_until

SHAPES = Path(__file__).with_name("shapes")
EXPECTED = {
    "callbacks": "8 trials, MINIMIZE",
    "fresh_start": "10 trials, MINIMIZE",
    "globals_in_main": "8 trials, MAXIMIZE",
    "grid": "6 trials, MAXIMIZE",
    "instance": "9 trials, MINIMIZE",
    "lambda_in_main": "10 trials, MINIMIZE",
    "lightning_mlp": "5 trials, MINIMIZE",
    "load_or_create": "8 trials, MAXIMIZE",
    "own_storage": "10 trials, MINIMIZE",
    "partial_and_arguments": "7 trials, MAXIMIZE",
    "process_pool": "3 trials, MINIMIZE",
    "pruning": "14 trials, MAXIMIZE",
    "quadratic": "12 trials, MINIMIZE",
    "sklearn_sgd": "10 trials, MAXIMIZE",
    "tuner_class": "10 trials, MAXIMIZE",
    "two_objectives": "16 trials, MINIMIZE MAXIMIZE",
    "two_stages": "9 trials, MINIMIZE",
    "warm_start": "8 trials, MAXIMIZE",
}
ARGUMENTS = {"partial_and_arguments": ["--trials", "7", "--target", "4"]}


def without_numbers(text):
    return re.sub(r"-?\d+(\.\d+)?(e-?\d+)?", "#", text)


def check_same_ending(yard, name, ours):
    with closing(Yard(yard.dir.parent / "stock")) as stock:
        theirs = stock.python(SHAPES / f"{name}.py", *ARGUMENTS.get(name, [])).out
    first = f"{EXPECTED[name]}\n"
    assert ours.out.startswith(first), ours.err
    assert without_numbers(ours.out) == without_numbers(theirs[theirs.index(first) :])
    assert "Traceback" not in ours.err
    warnings = [line for line in ours.err.splitlines() if line.startswith("Warning")]
    assert ["later call of optimize" in line for line in warnings] == [True] * (
        name == "two_stages"
    )


@pytest.mark.parametrize("name", sorted({p.stem for p in SHAPES.glob("*.py")} - {"lightning_mlp"}))
def test_it_ends_as_under_python(yard, name):
    shutil.copy(SHAPES / f"{name}.py", yard.dir)
    ours = yard("run", f"{name}.py", "--workers", 2, "--", *ARGUMENTS.get(name, []))
    check_same_ending(yard, name, ours)

    if (yard.dir / "tuning.db").exists():
        yard.url = f"sqlite:///{yard.dir}/tuning.db"
    study = yard.study()
    directions = " ".join(direction.name for direction in study.directions)
    assert f"{len(study.trials)} trials, {directions}" == EXPECTED[name]
    assert any("yard:worker" in trial.user_attrs for trial in study.trials)


def test_lightning_is_pruned_and_shows_epochs_and_an_eta(yard):
    require(find_spec("lightning") and find_spec("optuna_integration"), "lightning")
    holds = {epoch: yard.write(f"hold-{epoch}", "") for epoch in (2, 3)}
    ours = yard.start("run", SHAPES / "lightning_mlp.py", "--workers", 2)
    wait_until(lambda: ours.poll() is not None or yard.trials())
    watch = yard.start("status", "--watch", "--json")

    def seen_in(epoch):
        assert ours.poll() is None, ours.err
        states = map(json.loads, watch.out.split("\n")[:-1])
        return [w for s in states for w in s["workers"] if (w["trial"], w["epoch"]) == (3, epoch)]

    wait_until(lambda: len(seen_in(2)) > 3)  # An epoch of seconds, so that the ETA lasts a while.
    holds[2].unlink()
    worker = wait_until(lambda: seen_in(3))[0]
    assert worker["epochs"] == 5
    assert worker["eta_seconds"] > 0
    wait_until(lambda: re.search(r"Trial \d Epoch \[ *\d/ *5\].* ETA \d", ours.err), seconds=60)
    holds[3].unlink()
    check_same_ending(yard, "lightning_mlp", ours.finish())
    assert "The slow one was PRUNED" in ours.out


def test_a_pickled_study_resumes(yard):
    yard.python(SHAPES / "callbacks.py")
    for _ in range(2):
        assert yard("run", SHAPES / "callbacks.py").out.startswith("16 trials")
