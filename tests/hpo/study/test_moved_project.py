"""A project's folder is renamed, or copied to try a variant, with its studies in it."""

import json
import shutil
import signal
from functools import partial

import pytest
from objectives import HOLD
from yard import wait_until

from trialyard.hpo.study.config import RunnerConfig, Target
from trialyard.hpo.study.run_record import RunRecord
from trialyard.storage.files import relocated

SCRIPT = """
    import optuna, os, shutil, trialyard
    shutil.rmtree("models", ignore_errors=True)
    os.makedirs("models")
    def objective(trial):
        value = trial.number + float(open("data.txt").read())
        with open(f"models/{trial.number}.pt", "w") as file: file.write("weights")
        trialyard.trial_dir(trial)
        return value
    (study := optuna.create_study(study_name="s")).optimize(objective, n_trials=2)
    print(trialyard.trial_dir(study.best_trial).is_relative_to(os.getcwd()))
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def work_in_a_new_place(yard, move):
    old, yard.dir = yard.dir, yard.dir.with_name("variant")
    move(old, yard.dir)
    return old


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_it_keeps_its_trials_files_and_leaves_the_old_place_alone(yard, move):
    yard.write("tune.py", SCRIPT)
    yard.write("data.txt", "1")
    yard("run", "tune.py")
    if (old := work_in_a_new_place(yard, move)).exists():
        (old / "data.txt").write_text("100")
    before = contents(old)
    assert yard("run", "tune.py", "--trials", 3).out == "True\n"
    assert ": 1.0 (in the study: 1.0)" in yard("replay").out
    assert "fresh seeds 1001.5" in " ".join(yard("confirm", "--top", 1, "--seeds", 2).out.split())
    assert {"0.pt", "1.pt", "2.pt"} <= {path.name for path in (yard.dir / "models").iterdir()}
    assert contents(old) == before
    yard.write("data.txt", "2")
    assert "Changed since: data.txt" in yard("run", "tune.py", "--trials", 4, code=2).err


def test_an_interrupted_trial_goes_on_with_the_log_in_the_copy(yard):
    script = """
import trialyard
def objective(trial):
    with open("log.txt", "w") as log, trialyard.observe(trial, epochs=3, checkpoint={}) as run:
        for epoch in run.epochs():
            log.write(str(epoch))
            if epoch == 2: hold("second")
            run.report(epoch)
    return run.best
"""
    yard.write("tune.py", HOLD + script)
    yard.hold("second")
    run = yard.start(*(words := ("run", "tune.py", "--direction=minimize", "--trials=1")))
    yard.held("second")
    run.send_signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in run.err)
    yard.release("second")
    run.wait()
    before = contents(old := work_in_a_new_place(yard, shutil.copytree))
    yard(*words)
    assert ((yard.dir / "log.txt").read_text(), contents(old)) == ("123", before)


@pytest.mark.parametrize(
    ("path", "now", "expected"),
    [
        ("/a/p/x", ("/b/q", "runs/s"), "/b/q/x"),
        ("/a/data", ("/b/p", "runs/s"), "/a/data"),
        ("/a/p/x", ("/", "scratch/runs/s"), "/a/p/x"),
        ("/a/p/x", ("/a/p/copy", "runs/s"), "/a/p/copy/x"),
        ("/a/p/copy/x", ("/a/p/copy", "runs/s"), "/a/p/copy/x"),
    ],
)
def test_only_what_has_moved_with_the_study_is_followed(path, now, expected):
    assert relocated(path, ["/a/p", "runs/s"], now) == expected


def test_the_newest_run_may_have_the_name_of_a_deleted_one(yard):
    for value in (1, 2, 3):
        yard.write(
            "tune.py", f"import optuna; optuna.create_study().optimize(lambda t: {value}, 1)"
        )
        if value == 3:
            yard("delete", "--study", "tune", "--yes")
        yard("run", "tune.py")
    assert json.loads(yard("best", "--json").out)["value"] == 3


def test_a_runner_in_another_folder_is_refused_for_that_folders_data(yard):
    script = yard.write("tune.py", "def objective(trial): return float(open('data.txt').read())")
    words = ("run", script, "--dir", yard.dir / "runs", "--direction=minimize", "--trials")
    yard.write("data.txt", "1")
    yard(*words, 1)
    yard.dir = yard.dir.with_name("other")
    yard.write("data.txt", "2")
    assert "Changed since: data.txt" in yard(*words, 2, code=2).err


def test_another_checkout_that_links_to_the_same_runs_is_no_copy(yard):
    yard.write("tune.py", SCRIPT)
    yard.write("data.txt", "1")
    yard("run", "tune.py")
    old = work_in_a_new_place(yard, partial(shutil.copytree, ignore=lambda *_: ["runs"]))
    (yard.dir / "runs").symlink_to(old / "runs")
    yard.write("data.txt", "100")
    assert ": 1.0 (in the study: 1.0)" in yard("replay").out


def test_a_run_is_found_after_its_runs_or_its_whole_project_have_moved(tmp_path):
    def options(project, root):
        return RunnerConfig(target=Target(file=tmp_path / project / "s.py"), root=tmp_path / root)

    RunRecord(seed=7).save(options("a", "a/runs"))
    shutil.copytree(tmp_path / "a/runs", tmp_path / "disk/big/runs")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for moved in (options("a", "disk/big/runs"), options("b", "b/runs")):
        assert RunRecord.load(moved).seed == 7
