"""A real Slurm, started by the project's script, and a study to run on it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from servers import SCRIPTS, free_port
from yard import wait_until

EXTRA = """\
GresTypes=gpu
NodeName=DEFAULT Gres=gpu:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=cheap Nodes=localhost PreemptMode=CANCEL
PartitionName=urgent Nodes=localhost PriorityTier=2 PreemptMode=OFF
"""

# Trial N goes on for as long as the file hold-N exists.
PLAIN = """
    import os, pathlib, sys, time

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("argv", sys.argv[1:])
        for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "SET_UP", "SLURM_RESTART_COUNT"):
            trial.set_user_attr(name, os.environ.get(name, ""))
        pathlib.Path(f"began-{trial.number}-{os.environ.get('SLURM_RESTART_COUNT', 0)}").touch()
        while os.path.exists(f"hold-{trial.number}"):
            trial.set_user_attr("held", True)  # A write is where a plain objective is interrupted.
            time.sleep(0.1)
        return x
"""


def installed():
    return bool(shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"))


def wait_gently(condition, what=""):
    """For conditions that cost a process or a query, and come true after many seconds."""
    return wait_until(lambda: condition() or time.sleep(0.15), what)


def two_free_ports():
    while True:
        port = free_port()
        with suppress(OSError, OverflowError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port + 1))
            return port


class Cluster:
    """Eight CPUs and two make-believe GPUs. Jobs in ``urgent`` preempt all others."""

    def __init__(self, other_node=False):
        self._variables = {"LOCAL_SLURM_OTHER_PORT": free_port()} if other_node else {}

    def __enter__(self):
        # Not pytest's folder: a socket's path must be short.
        self.dir = Path(tempfile.mkdtemp(prefix="yard-slurm-", dir="/tmp"))
        self.dir.chmod(0o755)
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (self.dir / f"gpu{index}").symlink_to(device)
        (self.dir / "gres.conf").write_text(f"Name=gpu File={self.dir}/gpu[0-1]\n")
        (self.dir / "extra.conf").write_text(EXTRA)
        self.env = {"SLURM_CONF": str(self.dir / "slurm.conf")}
        self(
            "bash",
            SCRIPTS / "local-slurm.sh",
            "start",
            self.dir,
            LOCAL_SLURM_PORT=two_free_ports(),
            **self._variables,
        )
        return self

    def __exit__(self, *error):
        self.clear()
        self("bash", SCRIPTS / "local-slurm.sh", "stop", self.dir)
        shutil.rmtree(self.dir, ignore_errors=True)

    def __call__(self, *words, **variables):
        env = os.environ | self.env | {name: str(value) for name, value in variables.items()}
        run = subprocess.run(list(map(str, words)), env=env, stdout=subprocess.PIPE, text=True)
        assert run.returncode == 0, words
        return run.stdout.strip()

    @contextmanager
    def frozen(self):
        """Meanwhile the controller takes connections, and answers none."""
        controller = psutil.Process(int((self.dir / "slurmctld.pid").read_text()))
        controller.suspend()
        try:
            yield
        finally:
            controller.resume()

    def impatient(self):
        """Variables under which Slurm's commands wait one second for an answer, and not ten."""
        copy = self.dir / "impatient.conf"
        copy.write_text((self.dir / "slurm.conf").read_text() + "MessageTimeout=1\n")
        return {"SLURM_CONF": str(copy)}

    def field(self, job, name):
        text = self("squeue", "-h", "--states=all", "--array", f"--jobs={job}", f"--Format={name}:")
        return " ".join(text.split("\n"))

    def wait(self, condition, what=""):
        """Meanwhile requeued jobs start again after a second or two, and not after ten."""
        seen = {}

        def hurry():
            rows = self("squeue", "-h", "--array", "-t", "PENDING", "-o", "%i %r").splitlines()
            for job, reason in (row.split(maxsplit=1) for row in rows):
                # A node refuses a job within the second in which it has ended it.
                if reason == "BeginTime" and seen.setdefault(job, time.time()) < time.time() - 1.1:
                    self("scontrol", "update", f"JobId={job}", "StartTime=now")
                    del seen[job]

        return wait_gently(lambda: condition() or hurry(), what)

    def until(self, job, name, value):
        self.wait(lambda: self.field(job, name) == value, f"{name}={value} of {job}")

    def drained(self):
        self.wait(lambda: not self("squeue", "-h"), "an empty queue")

    def clear(self):
        self("scancel", "--me")
        self.drained()
