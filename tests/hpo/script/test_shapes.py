"""Each script in shapes/ prints and writes the same under `python` and under `trialyard run`."""

import json
import re
import shutil
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from yard import Yard, require, wait_until

SHAPES = Path(__file__).with_name("shapes")
NAMES = sorted({path.stem for path in SHAPES.glob("*.py")} - {"lightning_mlp", "meeting"})
ARGUMENTS = {"partial_and_arguments": ["--trials", "7", "--target", "4"]}
# What the line names, by which `run` says that it uses one worker. The others keep both.
DEPENDENT = {
    "best_so_far": "`best_loss`",
    "early_stopping_file": "checkpoint.pt",
    "header_if_new": "log.csv",
    "iterator_and_counter": "`chunks`",
    "lazy_import": "`counter",
    "open_connection": "`database`",
    "program_writes_file": "score.txt",
}


def written(yard):
    """The lines of each file. Those that two workers have appended may come in either order."""
    files = (path for path in yard.dir.rglob("*") if path.suffix in (".txt", ".csv", ".json"))
    own = (path for path in files if "runs" not in path.parts)
    return {path.name: sorted(path.read_text().splitlines()) for path in own}


def check_same_as_python(yard, name, ours):
    with closing(Yard(yard.dir.parent / "stock")) as stock:
        theirs = stock.script(SHAPES / f"{name}.py", *ARGUMENTS.get(name, [])).out
        assert written(yard) == written(stock)
    # Optuna's own lines go to a trial's log.
    optunas = r"(?m)^(\[I .*\] )?(Trial \d+ finished|A new study).*\n"
    assert ours.out == re.sub(optunas, "", theirs) != "", ours.err
    assert "Traceback" not in ours.err and not re.search("(?m)^Warning", ours.err)


@pytest.mark.parametrize("name", NAMES)
def test_it_ends_as_under_python(yard, name):
    text = Path(shutil.copy(SHAPES / f"{name}.py", yard.dir)).read_text()
    shutil.copy(SHAPES / "meeting.py", yard.dir)
    words = ("run", f"{name}.py", "--workers", 2, "--", *ARGUMENTS.get(name, []))
    ours = yard(*words, env={"MEET": "1"})
    check_same_as_python(yard, name, ours)

    said = re.findall("one at a time, since (.*)", ours.err)
    assert [DEPENDENT.get(name, "nothing") in line for line in said] == [True] * (name in DEPENDENT)
    if "meet()" in text and name not in DEPENDENT:
        assert len({trial.user_attrs["yard:worker"] for trial in yard.trials()}) == 2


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
    check_same_as_python(yard, "lightning_mlp", ours.finish())
    assert "The slow one was PRUNED" in ours.out


def test_a_pickled_study_goes_on_as_under_python(yard):
    yard.script(SHAPES / "callbacks.py")
    assert yard("run", SHAPES / "callbacks.py").out.startswith("16 trials")
