"""``stop``, and the end of a study, leave no job behind."""

import shutil
from contextlib import closing
from functools import partial

from cluster import PLAIN
from leased_study import Study

from trialyard.storage.queue import leases, runners, slurm_arrays
from trialyard.storage.rows.trial_rows import Changes


def test_stop_cancels_jobs_whose_study_does_not_exist_yet(login, slurm):
    script = "import optuna\noptuna.create_study(study_name='named').optimize(abs, n_trials=1)"
    login.write("other.py", script)
    mine = login.submit("--jobs=3", "--trials=1", "--sbatch=--hold")
    other = login.submit("--trials=1", "--sbatch=--hold", file="other.py")
    assert "'named', 'train'" in login("stop", code=2).err
    filters = {"SQUEUE_STATES": "RUNNING", "SCANCEL_PARTITION": "urgent"}
    stopped = login("stop", "--study=train", "--dir=elsewhere", env=filters)
    assert "Cancelled 3 pending jobs" in stopped.out
    assert slurm("squeue", "-h", "-o", "%F") == other != mine
    assert "Cancelled 1 pending job" in login("stop").out
    assert not slurm("squeue", "-h")
    assert login.query("SELECT * FROM studies") == []


def test_a_stopped_job_is_not_requeued_and_one_out_of_reach_ends_at_once(login, slurm):
    # Only the running job can tell this study's name.
    main = "import optuna\n    optuna.create_study(study_name='a' + 'b').optimize(objective)\n"
    login.write("train.py", f"{PLAIN}\n    {main}")
    login.hold(0)
    array = login.submit("--jobs=2", "--at-once=1", "--trials=5")
    login.began(0)
    login.until_query("SELECT study_name FROM yard_submissions", [("ab",)])
    stopped = login("stop", env={"PATH": str(login.dir)})
    assert "Asked 1 runner" in stopped.out
    assert "will end as soon as they start" in stopped.err
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_0")
    slurm.drained()
    assert slurm.field(array, "RestartCnt") == "0 0"
    assert "Not requeued: the study was stopped" in login.log(f"{array}_0")
    assert "nothing is left to do" in login.log(f"{array}_1")
    assert login.states() == ["WAITING"]


def test_stop_reaches_a_job_that_is_still_loading_its_script(login, slurm):
    login.write("train.py", "import time\nopen('began-0-0', 'w')\ntime.sleep(600)\nobjective = abs")
    array = login.submit("--trials=1")
    login.began(0)
    login("stop")
    slurm.until(array, "State", "COMPLETED")
    assert login.query("SELECT * FROM studies") == []


def test_an_edited_script_runs_and_the_finished_study_cancels_its_pending_jobs(login, slurm):
    asked = ("train.py", "--direction=minimize", "--trials=2", "--jobs=3", "--at-once=1")
    script = login("submit", *asked, "--dry-run").out
    assert not slurm("squeue", "-h")
    assert not (login.dir / "runs").exists()
    login.write("job.sh", script.replace("--trials=2", "--trials=3"))
    array = login("--parsable", "job.sh", program=[shutil.which("sbatch")]).out.strip()
    slurm.drained()
    assert login.states() == ["COMPLETE"] * 3
    assert set(slurm.field(array, "State").split()) == {"COMPLETED", "CANCELLED"}


def test_a_late_job_ends_the_paused_trials_of_its_own_study_and_not_of_the_guessed_one(yard):
    guessed, joined = studies = [Study(yard.url, name=name) for name in ("guessed", "joined")]
    pause = Changes(user_attrs={"yard:outcome": '"paused"'})
    for study in studies:
        study.write(partial(leases.release, lease=study.claim(0), pause=pause))
        study.write(partial(runners.remove, runner_id=study.runner.id))
    array = slurm_arrays.Submission(token="t", job="7", job_name="", study_name="joined")
    joined.write(partial(slurm_arrays.add, new=array))
    joined.write(partial(slurm_arrays.start_clock, known=array, seconds=0))

    env = {"SLURM_JOB_ID": "7", "TRIALYARD_STORAGE": yard.url, "PATH": str(yard.dir)}
    yard.python("-m", "trialyard.hpo.slurm.job", "--token=t", "--name=guessed", "run", env=env)
    with closing(guessed.storage), closing(joined.storage):
        assert [study.optuna.trials[0].state.name for study in studies] == ["WAITING", "PRUNED"]
