"""Slurm: its commands, its controller, and whether jobs could share the database."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy.engine import URL

from ...storage.errors import StorageError
from ..slurm import commands
from ..study.locator import StudyLocator
from ..study.run_options import DEFAULT_GRACE_SECONDS
from .finding import Finding, Level

WAIT_SECONDS = 5.0


def check_slurm(locator: StudyLocator) -> Iterator[Finding]:
    """Nothing here is a failure, since only ``submit`` needs Slurm."""
    if not shutil.which("sbatch"):
        yield Finding("slurm", Level.OK, "It is not on the PATH. Only `trialyard submit` needs it.")
        return
    try:
        for program in ("squeue", "scontrol", "scancel", "sinfo"):
            commands.require(program)
    except commands.SlurmError as error:
        yield Finding("slurm", Level.WARNING, str(error))
        return
    try:
        partitions = commands.partitions(WAIT_SECONDS)
        kill_wait = commands.kill_wait_seconds(WAIT_SECONDS)
    except commands.SlurmError as error:
        said = str(error).splitlines()[-1].rstrip(".")
        remedy = "For `trialyard submit`, use a login node of the cluster, or check SLURM_CONF."
        yield Finding("slurm", Level.WARNING, f"The controller does not answer ({said}). {remedy}")
        return
    if partitions:
        yield Finding("slurm", Level.OK, f"It answers. Partitions: {', '.join(partitions[:10])}.")
    else:
        yield Finding("slurm", Level.WARNING, "No partition is up. `sinfo -R` may say why.")
    if kill_wait is not None and kill_wait < DEFAULT_GRACE_SECONDS:
        yield Finding(
            "slurm",
            Level.WARNING,
            f"A preempted job is killed after {kill_wait} s (KillWait), which may be too short to "
            "save. Save as you go, as with checkpoint_every='10m'.",
        )
    with suppress(StorageError):  # The database's own check says so.
        yield from check_reach_of_jobs(locator.url)


def check_reach_of_jobs(url: URL) -> Iterator[Finding]:
    host, remedy = url.host or "localhost", "Name a server that every node reaches."
    if url.get_backend_name() == "sqlite":
        why = "Jobs on several nodes cannot share SQLite, so `trialyard submit` refuses it."
        yield Finding("slurm", Level.WARNING, f"{why} {remedy}")
    elif host in ("localhost", "::1") or host.startswith("127."):
        why = f"Only jobs on this host can reach a database at {host}."
        yield Finding("slurm", Level.WARNING, f"{why} {remedy}")
