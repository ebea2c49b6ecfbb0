"""``doctor``: the checks of what a long study depends on. ``run`` and ``submit`` make some too.

They change nothing. The folder is tried in a temporary folder, privileges with statements that
match no row, and each GPU in a short process of its own, as a worker would use it.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from sqlalchemy.engine import URL

from ..observers.formatting import counted
from ..storage.errors import StorageError
from ..storage.secrets import mask
from ..storage.sql import health, sqlite_files
from ..storage.sql.advice import MORE_CONNECTIONS
from ..storage.sql.connection import Database
from ..storage.sql.schema import CLOSING_SECONDS, inspecting, is_complete
from ..storage.sql.url import shown, sqlite_file
from .errors import UsageError, describe_exit
from .gpus import choose_gpus, device_name, gpu_problem, worker_environment
from .slurm import commands
from .study.config import DEFAULT_GRACE_SECONDS
from .study.join import check_writable, nearest_existing
from .study.locator import StudyLocator

SLOW_SECONDS = 0.05
LITTLE_BYTES, TOO_LITTLE_BYTES = 250 * 10**6, 5 * 10**6
LITTLE_FREE_SHARE = 0.1  # Of a GPU's memory.
GPU_WAIT_SECONDS, SLURM_WAIT_SECONDS = 60.0, 5.0
OK, WARNING, FAILURE = "ok", "warning", "failure"
_ANOTHER = "Choose another folder with --dir."
_NAMED = ("trialyard", "torch", "optuna", "lightning", "transformers")


class Finding(NamedTuple):
    """These are the keys of ``doctor --json``."""

    check: str
    status: str
    message: str
    """For a warning or a failure, it ends with the remedy."""


def all_checks(locator: StudyLocator) -> Iterator[Finding]:
    gpus = choose_gpus(None)
    checks = (check_versions(), check_gpus(gpus), check_database(locator, len(gpus) or 1))
    for findings in (*checks, check_folder(locator.root), check_slurm(locator)):
        yield from (each._replace(message=mask(each.message)) for each in findings)


def starting_warnings(database: Database, root: Path, workers: int, others: int = 0) -> list[str]:
    """They refuse nothing, and wait only to count a shortage again. Workers check their GPUs."""
    findings = list(check_folder(root))
    with suppress(StorageError):
        findings += check_capacity(database, workers, others)
    return as_warnings(findings)


def as_warnings(findings: Iterable[Finding]) -> list[str]:
    return [f"Warning: {t[:1].lower()}{t[1:]}" for _, status, t in findings if status != OK]


def check_versions() -> Iterator[Finding]:
    found = (f"{name} {version}" for name in _NAMED if (version := _version(name)))
    yield Finding("versions", OK, f"Python {platform.python_version()}, {', '.join(found)}.")
    lines = _version("trialyard") and metadata.requires("trialyard")  # A mere checkout has none.
    seen = set()
    for wanted in map(Requirement, lines or ()):
        version, is_optional = _version(wanted.name), wanted.marker is not None
        if wanted.name in seen or (is_optional and (not version or '"dev"' in str(wanted.marker))):
            continue
        if not (version and wanted.specifier.contains(version, prereleases=True)):
            seen.add(wanted.name)
            status, verb = (WARNING, "works only with") if is_optional else (FAILURE, "needs")
            needs = f"{wanted.name}{wanted.specifier}"
            facts = f"{wanted.name} is {version or 'missing'}, and trialyard {verb} {needs}."
            yield Finding("versions", status, f"{facts} Run: pip install '{needs}'")


def _version(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def check_gpus(gpus: list[str]) -> Iterator[Finding]:
    with ThreadPoolExecutor(8) as pool:
        for status, message in pool.map(partial(_check_gpu, gpus), range(len(gpus) or 1)):
            yield Finding("gpu", status, message)


def _check_gpu(gpus: list[str], slot: int) -> tuple[str, str]:
    name, remedy = device_name(slot, gpus), "Check its driver, or leave it out with --gpus."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name],
            env=os.environ | worker_environment(slot, len(gpus) or 1, gpus),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=GPU_WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return FAILURE, f"{name}: torch hung for {GPU_WAIT_SECONDS:g} s. {remedy}"
    if done.returncode:
        *_, said = f"it died {describe_exit(done.returncode)}", *done.stderr.strip().splitlines()
        remedy = "Install torch again." if name == "cpu" else remedy
        return FAILURE, f"{name}: torch failed: {said:.300}. {remedy}"
    return tuple(json.loads(done.stdout.splitlines()[-1]))


def _probe(name: str) -> tuple[str, str]:
    """Tries the one device that this process is given."""
    import torch

    if name == "cpu":
        where = "Apple's GPU" if torch.backends.mps.is_available() else "the CPU"
        return OK, f"No NVIDIA or AMD GPU is visible, so trials train on {where}."
    if problem := gpu_problem(torch, starts_cuda=True):
        return FAILURE, f"{name}: {problem}"
    try:
        matrix = torch.ones(8, 8, device="cuda")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        sys.exit(str(error).splitlines()[0])
    free, total = torch.cuda.mem_get_info()
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    facts = f"{name}: {torch.cuda.get_device_name()}, {memory}."
    if free < LITTLE_FREE_SHARE * total:
        return WARNING, f"{facts} End what is using it, or leave it out with --gpus."
    return OK, facts


def check_database(locator: StudyLocator, workers: int) -> Iterator[Finding]:
    check = "database"
    try:
        if (file := sqlite_file(url := locator.url)) and not _is_usable(file):
            yield Finding(check, OK, f"{shown(url)} will be made by the first run.")
            yield from _check_file_system(file)
            return
        with closing(Database(url)) as database:
            is_ready = inspecting(database, partial(is_complete, database, locked=True), timeout=5)
            state = "is ready" if is_ready else "answers; the first run will add trialyard's tables"
            yield Finding(check, OK, f"{shown(url)} {state}.")
            yield from check_capacity(database, workers)
            if not file:
                check = "privileges"
                database.close()  # It may have taken the role's only connection.
                inspecting(database, partial(health.try_privileges, is_ready=is_ready), timeout=5)
                yield Finding(check, OK, "The user has all that a study needs.")
    except (StorageError, UsageError) as error:
        yield Finding(check, FAILURE, str(error))


def check_capacity(database: Database, workers: int, others: int = 0) -> Iterator[Finding]:
    """For so many workers and other processes, beside the one that asks."""
    if file := sqlite_file(database.url):
        yield from _check_file_system(file)
        return
    count = partial(database.read, partial(health.free_connections, database))
    free = count(timeout=CLOSING_SECONDS)
    if free is not None and free < workers + others:
        time.sleep(CLOSING_SECONDS)
        free = count()
    if free is None:
        yield Finding("connections", OK, "A pooler deals them out.")
    elif (free := max(free - others, 0)) < workers:
        facts = f"The database has connections for {free} of {counted(workers, 'worker')}."
        yield Finding("connections", WARNING if free else FAILURE, f"{facts} {MORE_CONNECTIONS}")
    else:
        yield Finding("connections", OK, f"There is room for {counted(free, 'worker')}.")
    seconds = database.read(health.round_trip_seconds)
    status, facts = OK, f"The database answers in {1000 * seconds:.1f} ms."
    if seconds > SLOW_SECONDS:
        status = WARNING
        facts += " Starting a trial takes many answers, so short trials want a nearer server."
    yield Finding("round trip", status, facts)


def _is_usable(file: Path) -> bool:
    """Whether it exists. Raises if a study could not be kept in it."""
    sqlite_files.check_location(file)
    if sqlite_files.is_read_only(file):
        raise StorageError(f"{file} is read-only. Copy it to a folder that you can write to.")
    try:
        check_writable(file.parent)
    except UsageError:
        raise StorageError(f"{file} cannot be made. Choose another --dir or --storage.") from None
    return file.exists()


def _check_file_system(file: Path) -> Iterator[Finding]:
    kind = sqlite_files.file_system(file)
    if sqlite_files.is_doubtful(kind) and not sqlite_files.is_single_host():
        facts = f"{file} is on {kind}, where SQLite is slower and is safe for one host only. Put "
        facts += "it on a local disk with --storage; or say --single-host if only this host uses it"
        yield Finding("database", WARNING, f"{facts}.")


def check_folder(root: Path) -> Iterator[Finding]:
    """It tries things in a temporary folder, which it removes. ``--dir`` itself is not made."""
    found = partial(Finding, "folder")
    try:
        check_writable(root)
        usage = shutil.disk_usage(nearest := nearest_existing(root))
        free = f"{usage.free / 1e9:,.1f} GB" if usage.free >= 1e9 else f"{usage.free / 1e6:.0f} MB"
        facts = f"{root} is on {sqlite_files.file_system(nearest) or 'an unknown file system'}"
        facts += f", with {free} free." if usage.total else "."  # Some mounts report no size.
        if usage.total and usage.free < LITTLE_BYTES:
            status = FAILURE if usage.free < TOO_LITTLE_BYTES else WARNING
            yield found(status, f"{facts} Checkpoints need more. Free some, or change --dir.")
        else:
            yield found(OK, facts)
        with tempfile.TemporaryDirectory(prefix=".trialyard-", dir=nearest) as scratch:
            yield from (found(status, f"{root} refuses {it}") for status, it in _refusals(scratch))
    except UsageError as error:
        yield found(FAILURE, str(error))
    except OSError as error:
        yield found(FAILURE, f"{root} takes no files: {error.strerror}. {_ANOTHER}")


def _refusals(scratch: str) -> Iterator[tuple[str, str]]:
    file, other, hard, soft = (Path(scratch, name) for name in ("a", "b", "hard", "soft"))
    for path in (file, other):
        path.write_bytes(b"trialyard")
    renaming = f"renaming a file over another, which every checkpoint needs. {_ANOTHER}"
    links = "hard links, so the best weights are copied, which doubles the time to save them."
    symlinks = "symbolic links, by which a sweep's trials get their inputs."
    for operation, status, what in (
        (partial(other.replace, file), FAILURE, renaming),
        (partial(os.link, file, hard), WARNING, f"{links} A local disk avoids that."),
        (partial(soft.symlink_to, file.name), WARNING, f"{symlinks} {_ANOTHER}"),
        (partial(file.chmod, 0o600), OK, "chmod, which trialyard does not need."),
    ):
        try:
            operation()
        except OSError:
            yield status, what


def check_slurm(locator: StudyLocator) -> Iterator[Finding]:
    """Nothing here is a failure, since only ``submit`` needs Slurm."""
    warning = partial(Finding, "slurm", WARNING)
    if not shutil.which("sbatch"):
        yield Finding("slurm", OK, "It is not on the PATH. Only `trialyard submit` needs it.")
        return
    try:
        for program in ("squeue", "scontrol", "scancel", "sinfo"):
            commands.require(program)
    except commands.SlurmError as error:
        yield warning(str(error))
        return
    try:
        listed = commands.call_once("sinfo", "--noheader", "-o", "%a %R", wait=SLURM_WAIT_SECONDS)
        config = commands.call_once("scontrol", "show", "config", wait=SLURM_WAIT_SECONDS)
    except commands.SlurmError as error:
        said = str(error).splitlines()[-1].rstrip(".")
        remedy = "For `trialyard submit`, use a login node of the cluster, or check SLURM_CONF."
        yield warning(f"The controller does not answer ({said}). {remedy}")
        return
    if partitions := sorted(set(re.findall(r"(?m)^up (.*)", listed.stdout))):
        yield Finding("slurm", OK, f"It answers. Partitions: {', '.join(partitions[:10])}.")
    else:
        yield warning("No partition is up. `sinfo -R` may say why.")
    wait = re.search(r"(?m)^KillWait\s*=\s*(\d+)", config.stdout)
    if wait and int(wait[1]) < DEFAULT_GRACE_SECONDS:
        yield warning(
            f"A preempted job is killed after {wait[1]} s (KillWait), which may be too short to "
            "save. Save as you go, as with checkpoint_every='10m'."
        )
    with suppress(StorageError):  # The database's own check says so.
        yield from check_reach_of_jobs(locator.url)


def check_reach_of_jobs(url: URL) -> Iterator[Finding]:
    host, remedy = url.host or "localhost", "Name a server that every node reaches."
    if url.get_backend_name() == "sqlite":
        why = "Jobs on several nodes cannot share SQLite, so `trialyard submit` refuses it."
        yield Finding("slurm", WARNING, f"{why} {remedy}")
    elif host in ("localhost", "::1") or host.startswith("127."):
        why = f"Only jobs on this host can reach a database at {host}."
        yield Finding("slurm", WARNING, f"{why} {remedy}")


if __name__ == "__main__":
    print(json.dumps(_probe(sys.argv[1])))
