import re
import signal

import psutil
from cluster import wait_gently

SUBMIT = ("submit", "train.py", "--direction=minimize", "--trials=1")


def test_a_submission_that_times_out_is_made_exactly_once(login, slurm):
    with slurm.frozen():
        submit = login.start(*SUBMIT, "--sbatch=--hold", env=slurm.impatient())
        wait_gently(lambda: "did not answer sbatch" in submit.err)
    array = re.search(r"array (\d+)", submit.finish().out)[1]
    assert slurm("squeue", "-h", "-t", "PENDING", "-o", "%F").split() == [array]


def test_a_job_requeues_itself_though_the_controller_times_out(login, slurm):
    login.hold(0)
    array = login.submit(
        "--trials=1", f"--setup=export SLURM_CONF={slurm.impatient()['SLURM_CONF']}"
    )
    login.began(0)
    (job,) = (p for p in psutil.process_iter(["cmdline"]) if is_job_in(p, login.dir))
    with slurm.frozen():
        job.send_signal(signal.SIGUSR1)
        wait_gently(lambda: "did not answer squeue" in login.log(f"{array}_0"))
    login.hold()
    slurm.until(array, "State", "COMPLETED")
    assert [t.user_attrs["SLURM_RESTART_COUNT"] for t in login.trials()] == ["1"]


def is_job_in(process, folder):
    line = " ".join(process.info["cmdline"] or ())
    return "slurm.job" in line and str(folder) in line
