"""Checkpoints under the real command: signals, failures, tight memory and limited mounts."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
from objectives import HOLD, SAVING, story
from step_jobs import JOBS
from yard import ROOT, Yard, is_gone, wait_until

RUN = ("run", "tune.py", "--direction", "minimize", "--seed", 1, "--pruner", "none")
SUPPORT = ROOT / "tests" / "support"

STEPS = (
    HOLD
    + f"""
import sys, torch
sys.path.insert(0, {str(SUPPORT)!r})
import step_jobs

def on_update(update):
    with open("ledger", "a") as ledger:
        print(update, file=ledger)
    hold(f"{{update}}")

def objective(trial):
    job = step_jobs.JOBS[os.environ["JOB"]]
    best, weights = job(trial, on_update, checkpoint_every=os.environ.get("EVERY", 1))
    trial.set_user_attr("weights", weights)
    return best
"""
)


def interrupt(yard, point, number=signal.SIGTERM, *flags):
    yard.hold(point)
    run = yard.start(*RUN, "--trials", 1, "--grace", 100, *flags)
    worker = yard.held(point)
    run.send_signal(number)
    wait_until(lambda: "Stopping" in run.err or is_gone(worker))
    if number == signal.SIGTERM:
        loaders = worker.children()
        for process in (*loaders, worker):
            process.terminate()  # As Slurm does. The worker has now surely heard.
        wait_until(lambda: all(map(is_gone, loaders)))
    yard.release(point)
    run.finish(143 if number == signal.SIGTERM else -number)


@pytest.mark.parametrize("job", JOBS)
def test_three_sigterms_within_epochs_change_nothing_and_repeat_no_update(yard, job):
    yard.write("tune.py", STEPS)
    yard.env["JOB"] = job
    yard(*RUN, "--trials", 1, "--study", "calm")
    updates = yard.ledger()
    (yard.dir / "ledger").unlink()
    for update in (1, 4, 6):
        interrupt(yard, update)
        assert yard.ledger() == updates[: update + 1]
    yard(*RUN)
    calm, disturbed = yard.trials("calm"), yard.trials("tune")
    assert (story(disturbed), yard.ledger()) == (story(calm), updates)
    assert disturbed[0].user_attrs["weights"] == calm[0].user_attrs["weights"]


def test_a_sigkill_loses_no_more_than_the_time_between_checkpoints(yard):
    yard.write("tune.py", STEPS)
    yard.env |= {"JOB": "fit", "EVERY": "0.000001s"}
    interrupt(yard, 6, signal.SIGKILL)
    yard(*RUN)
    assert [update for (update,) in yard.ledger()] == [*range(7), *range(6, 12)]


SLOW_SAVE = (
    HOLD
    + """
import trialyard

class State:
    epoch = 0
    def state_dict(self):
        hold(f"save-{self.epoch}")
        return {}
    def load_state_dict(self, state): pass

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    os.environ.get("TYPO") and pritn(x)
    saved = {"state": (state := State())}
    with trialyard.observe(trial, epochs=4, checkpoint=saved, checkpoint_every=1) as run:
        for state.epoch in run.epochs():
            with open("ledger", "a") as ledger:
                print(trial.number, state.epoch, file=ledger)
            assert state.epoch != int(os.environ.get("FAIL_AT", 0))
            run.report(x + 1 / state.epoch)
    return run.best
"""
)


def test_a_save_that_outlasts_the_grace_and_then_a_typo_cost_one_epoch(yard):
    yard.write("tune.py", SLOW_SAVE)
    yard.hold("save-3")
    run = yard.start(*RUN, "--trials", 1, "--grace", 1)
    yard.held("save-3")
    run.terminate()
    run.finish(143)
    yard.release("save-3")
    assert "`trialyard retry 0 --resume`" in yard(*RUN, env={"TYPO": "1"}, code=1).err
    assert "retry 0 --resume" in yard("logs", 0).out
    new = int(yard("retry", 0, "--resume").out.split()[-1].rstrip("."))
    yard(*RUN)
    assert yard.ledger() == [(0, 1), (0, 2), (0, 3), (new, 3), (new, 4)]
    first, second = yard.trials()[0], yard.trials()[new]
    assert (second.params, list(second.intermediate_values)) == (first.params, [1, 2, 3, 4])
    assert second.user_attrs["yard:seed"] == first.user_attrs["yard:seed"]
    assert not list(yard.folder(first).glob("attempt-*"))


def test_the_latest_failed_trials_keep_their_checkpoints_and_so_does_one_that_is_needed(yard):
    def kept():
        return [
            t.number
            for t in yard.trials()
            if t.user_attrs.get("yard:dir") and any(yard.folder(t).rglob("resume-*"))
        ]

    yard.write("tune.py", SLOW_SAVE)
    yard(*RUN, "--trials", 1, "--max-failures", 12, env={"FAIL_AT": "2"}, code=1)
    assert kept() == list(range(2, 12))
    assert "--resume" in yard("retry", 3).err
    assert "No checkpoint" in yard("retry", 0, "--resume").err
    yard("retry", 2, "--resume")
    yard(*RUN, "--max-failures", 2, env={"FAIL_AT": "2"}, code=1)
    assert kept() == [2, *range(4, 14)]


TIGHT = (
    HOLD
    + """
import resource, psutil, torch, trialyard

def objective(trial):
    model = torch.nn.Module()
    model.register_buffer("weights", torch.ones(100 << 20))
    with trialyard.observe(trial, epochs=2, checkpoint={"model": model}) as run:
        room = psutil.Process().memory_info().vms + model.weights.nbytes // 2
        resource.setrlimit(resource.RLIMIT_AS, (room, -1))
        for epoch in run.epochs():
            hold(f"{epoch}")
            run.report(-model.weights.add_(1)[-1])
    return run.best
"""
)


def test_a_trial_resumes_with_no_room_for_a_second_copy_of_its_model(yard):
    yard.write("tune.py", TIGHT)
    yard.env["MALLOC_ARENA_MAX"] = "1"
    interrupt(yard, 2, signal.SIGKILL)
    yard(*RUN, "--max-failures", 1)
    assert yard.trials()[0].intermediate_values == {1: -2, 2: -3}
    shutil.rmtree(yard.folder(yard.trials()[0]))


def test_resuming_and_fencing_work_on_a_mount_without_chmod_links_or_folder_renames(
    tmp_path, limited_mount
):
    with pytest.raises(PermissionError):
        limited_mount.chmod(0o700)
    with closing(Yard(tmp_path, f"sqlite:///{tmp_path}/studies.db")) as yard:
        (yard.dir / "runs").symlink_to(limited_mount)
        script = SAVING
        yard.write("tune.py", script.replace("hold(f", "os.environ.get('FROZEN') and hold(f"))
        yard(*RUN, "--trials", 1, "--study", "calm")
        yard.hold("0-4")
        frozen = yard.start(*RUN, "--trials", 1, "--lease-timeout", 2, env={"FROZEN": "1"})
        worker = yard.held("0-4")
        worker.suspend()
        yard.study()._storage._write(
            lambda _: (
                frozen.send_signal(signal.SIGSTOP)
                or wait_until(lambda: psutil.Process(frozen.pid).status() == "stopped")
            )
        )
        (yard.dir / "ledger").unlink()
        assert "Traceback" not in yard(*RUN).err
        assert yard.ledger() == [(0, epoch) for epoch in range(4, 11)]
        best = Path(yard.json("best", "--study", "tune")["checkpoint"])
        weights = best.read_bytes()
        yard.release("0-4")
        worker.resume()
        frozen.send_signal(signal.SIGCONT)
        assert "Traceback" not in frozen.finish().err
        assert story(yard.trials("tune")) == story(yard.trials("calm"))
        assert (best.read_bytes(), "model" in torch.load(best)) == (weights, True)
        assert [path.name for path in best.parents[1].glob("attempt-*")] == ["attempt-2"]


def test_a_plain_objective_that_resumes_by_itself_keeps_its_whole_curve(yard):
    body = """
def objective(trial):
    done = int(open("done").read()) if os.path.exists("done") else 0
    for step in range(done + 20, 101, 20):
        hold(f"{step}")
        trial.report(abs(step - 40), step)
        pathlib.Path("done").write_text(str(step))
    return 0
"""
    yard.write("tune.py", HOLD + body)
    interrupt(yard, 80, signal.SIGKILL)
    yard(*RUN)
    (exported,) = json.loads(yard("export", "--format", "json").out)
    assert (exported["epochs"], exported["best_epoch"]) == (5, 2)
    assert list(yard.trials()[0].intermediate_values) == [20, 40, 60, 80, 100]
