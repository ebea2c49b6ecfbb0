"""Every way in which Slurm can take a job away, on a real Slurm."""

import time
from collections import Counter

from cluster import wait_gently

# Every trial stays in epoch N for as long as the file hold-N exists.
CHECKPOINTED = """
    import os, time, torch, trialyard

    def batches(epoch):
        while os.path.exists(f"hold-{epoch}"):
            time.sleep(0.1)
            yield torch.zeros(1)

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        model = torch.nn.Module()
        model.register_buffer("total", torch.zeros(()))
        with trialyard.observe(trial, epochs=5, checkpoint={"model": model}) as run:
            for epoch in run.epochs():
                with open("trained", "a") as file:
                    file.write(f"{trial.number}:{epoch}\\n")
                model.total += epoch
                for _ in run.steps(batches(epoch)):
                    pass
                run.report(x - model.total.item())
        return run.best
"""


def test_two_jobs_finish_exactly_through_a_requeue_a_cancel_and_the_time_limit(login, slurm):
    record = login.write("trained", "")
    login.write("train.py", CHECKPOINTED)

    def reach(trial, epoch, times=1):
        slurm.wait(lambda: record.read_text().split().count(f"{trial}:{epoch}") == times)

    login.hold(2, 3, 4)
    array = login.submit(
        *("--jobs=2", "--trials=3", "--pruner=none", "--no-tensorboard"),
        *("--time=10m", "--signal=none"),
    )
    reach(0, 2)
    reach(1, 2)

    def jobs_of_trials():
        jobs = {worker["trial"]: worker["job"] for worker in login.json("status")["workers"]}
        return jobs.keys() == {0, 1} and jobs

    jobs = wait_gently(jobs_of_trials)
    assert set(jobs.values()) == {f"{array}_0", f"{array}_1"}
    survivor, cancelled = jobs[0], jobs[1]

    slurm("scontrol", "requeue", survivor)
    reach(0, 2, times=2)

    login.hold(3, 4)
    reach(1, 3)
    slurm("scancel", cancelled)
    slurm.until(cancelled, "State", "CANCELLED")
    assert login.states() == ["RUNNING", "WAITING"]

    login.hold(4)
    reach(0, 4)
    slurm("scontrol", "update", f"JobId={survivor}", "TimeLimit=1")
    slurm.until(survivor, "RestartCnt", "2")
    assert "DUE TO TIME LIMIT" in login.log(survivor)
    slurm("scontrol", "update", f"JobId={survivor}", "TimeLimit=10")

    login.hold()
    slurm.drained()
    assert login.states() == ["COMPLETE"] * 3
    for trial in login.trials():
        totals = {epoch: trial.params["x"] - sum(range(epoch + 1)) for epoch in range(1, 6)}
        assert (trial.intermediate_values, trial.value) == (totals, totals[5])
    once = [f"{trial}:{epoch}" for trial in range(3) for epoch in range(1, 6)]
    assert Counter(record.read_text().split()) == Counter([*once, "0:2", "1:3", "0:4"])
    assert slurm.field(survivor, "State") == "COMPLETED"
    assert slurm.field(cancelled, "RestartCnt") == "0"


def test_a_job_comes_back_from_slurms_warning_and_from_both_kinds_of_preemption(login, slurm):
    login.hold(0)
    job = login.submit("--trials=1", "--time=1h", "--signal=USR2@30m", "-pcheap", "--cpus=8") + "_0"
    login.began(0)
    slurm("scancel", "--batch", "--signal=USR2", job)  # Slurm itself looks only every 30 s.
    slurm.until(job, "State", "PENDING")
    assert login.states() == ["WAITING"]
    assert "The time limit is near" in login.log(job)

    login.began(0, restarts=1)
    urgent = ("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    slurm(*urgent)  # In this partition Slurm only cancels the job; in the next it requeues it too.
    slurm.until(job, "State", "PENDING")
    slurm("scontrol", "update", f"JobId={job}", "Partition=local")

    login.began(0, restarts=2)
    slurm(*urgent)
    slurm.until(job, "State", "PENDING")
    assert login.log(job).count("DUE TO PREEMPTION") == 2
    assert "Error" not in login.log(job)
    assert login.states() == ["WAITING"]
    assert "Cancelled 1 pending job" in login("stop").out


def test_a_job_that_is_cancelled_after_its_warning_stays_cancelled(login, slurm):
    # It ignores the request to leave, so its runner takes seconds to end.
    stubborn = "import time\ndef objective(trial): open('began-0-0', 'w'); time.sleep(600)"
    login.write("train.py", stubborn)
    job = login.submit("--trials=1", "--grace=3") + "_0"
    login.began(0)
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_gently(lambda: "Stopping" in login.log(job))
    slurm("scancel", job)
    slurm.drained()
    assert (slurm.field(job, "State"), slurm.field(job, "RestartCnt")) == ("CANCELLED", "0")


def test_an_idle_job_waits_in_the_queue_and_takes_over_from_a_cancelled_one(login, slurm):
    login.hold(0)
    array = login.submit("--jobs=2", "--trials=1", "--idle-timeout=1", "--gpus-per-job=1")
    login.began(0)

    def waiting():
        rows = slurm("squeue", "-h", "--array", "--states=PENDING", "-o", "%i %E").split()
        return len(rows) == 2 and rows[1].startswith("afterany") and rows

    idle, dependency = wait_gently(waiting)
    (busy,) = {f"{array}_0", f"{array}_1"} - {idle}
    assert dependency.startswith(f"afterany:{busy}")
    slurm("scancel", busy)
    login.began(0, restarts=1)
    login.hold()
    slurm.drained()
    assert login.states() == ["COMPLETE"]


def test_the_timeout_runs_on_in_the_queue_and_the_begun_trial_is_still_finished(login, slurm):
    login.hold(0, 1)
    job = login.submit("--timeout=2") + "_0"
    login.began(0)
    wait_gently(lambda: login.query("SELECT deadline FROM yard_submissions") != [(None,)])
    slurm("scontrol", "requeue", job)
    login.began(0, restarts=1)
    assert login.query("SELECT deadline FROM yard_submissions")[0][0] < time.time()
    login.hold(1)
    slurm.drained()
    assert login.states() == ["COMPLETE"]


def test_a_job_that_gets_nowhere_is_not_requeued_for_ever(login, slurm):
    login.write(
        "train.py",
        """
        import os, psutil

        if os.environ.get("SLURM_RESTART_COUNT") == "1":
            os.kill(os.getpid(), 9)

        def objective(trial):
            # The runner's forks have its command line.
            *_, runner = (p for p in psutil.Process().parents() if "trialyard" in p.cmdline())
            runner.kill()
        """,
    )
    job = login.submit("--trials=1") + "_0"
    slurm.until(job, "State", "FAILED")
    assert slurm.field(job, "RestartCnt") == "2"
    assert "The script's process was killed. Requeuing" in login.log(job)
    assert "3 jobs in a row have ended without one new epoch" in login.log(job)
