"""``stop``, and the end of a study, leave no job behind."""

import shutil

from cluster import PLAIN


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
