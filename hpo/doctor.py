"""``doctor``: the checks of what a long study depends on. ``run`` and ``submit`` make some too.

They change nothing. The folder is tried in a temporary folder, privileges with statements that
match no row, and each GPU in a short process of its own, as a worker would use it.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from sqlalchemy.engine import URL

from ..observers.formatting import counted
from ..storage.errors import StorageError
from ..storage.sql import health, sqlite_files
from ..storage.sql.advice import MORE_CONNECTIONS
from ..storage.sql.connection import Database
from ..storage.sql.schema import CLOSING_SECONDS, inspecting
from ..storage.sql.sqlite_files import file_system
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
_ANOTHER = "Choose another folder with --dir."
_AVOID = "Check its driver, or leave it out with --gpus."
_NAMED = ("trialyard", "torch", "optuna", "lightning", "transformers")


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILURE = "failure"


@dataclass(frozen=True)
class Finding:
    """These are the keys of ``doctor --json``."""

    check: str
    status: Level
    message: str
    """For a warning or a failure, it ends with the remedy."""


def all_checks(locator: StudyLocator) -> Iterator[Finding]:
    gpus = choose_gpus(None)
    yield from check_versions()
    yield from check_gpus(gpus)
    yield from check_database(locator, workers=len(gpus) or 1)
    yield from check_folder(locator.root)
    yield from check_slurm(locator)


def starting_warnings(database: Database, root: Path, workers: int, others: int = 0) -> list[str]:
    """They refuse nothing, and wait only to count a shortage again. Workers check their GPUs."""
    findings = list(check_folder(root))
    with suppress(StorageError):
        findings += check_capacity(database, workers, others)
    return as_warnings(findings)


def as_warnings(findings: Iterable[Finding]) -> list[str]:
    messages = (each.message for each in findings if each.status is not Level.OK)
    return [f"Warning: {message[:1].lower()}{message[1:]}" for message in messages]


def check_database(locator: StudyLocator, workers: int) -> Iterator[Finding]:
    check = "database"
    try:
        url = locator.url
        if (file := sqlite_file(url)) and not _is_usable(file):
            yield Finding(check, Level.OK, f"{shown(url)} will be made by the first run.")
            yield from _check_file_system(file)
            return
        with closing(Database(url)) as database:
            is_ready = inspecting(database, partial(health.is_ready, database), timeout=5)
            tables = (
                "is ready" if is_ready else "answers; the first run will add trialyard's tables"
            )
            yield Finding(check, Level.OK, f"{shown(url)} {tables}.")
            yield from check_capacity(database, workers)
            if not file:
                check = "privileges"
                database.close()  # It may have taken the role's only connection.
                inspecting(database, partial(health.try_privileges, is_ready=is_ready), timeout=5)
                yield Finding(check, Level.OK, "The user has all that a study needs.")
    except (StorageError, UsageError) as error:
        yield Finding(check, Level.FAILURE, str(error))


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
    free = free and max(free - others, 0)
    if free is None:
        yield Finding("connections", Level.OK, "A pooler deals them out.")
    elif free < workers:
        level = Level.WARNING if free else Level.FAILURE
        facts = f"The database has connections for {free} of {counted(workers, 'worker')}."
        yield Finding("connections", level, f"{facts} {MORE_CONNECTIONS}")
    else:
        yield Finding("connections", Level.OK, f"There is room for {counted(free, 'worker')}.")
    seconds = database.read(health.round_trip_seconds)
    facts = f"The database answers in {1000 * seconds:.1f} ms."
    if seconds > SLOW_SECONDS:
        remedy = "Each report waits for several answers, so short epochs want a nearer server."
        yield Finding("round trip", Level.WARNING, f"{facts} {remedy}")
    else:
        yield Finding("round trip", Level.OK, facts)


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
        yield Finding(
            "database",
            Level.WARNING,
            f"{file} is on {kind}, where SQLite is slower and is safe for one host only. Put it on "
            "a local disk with --storage; or say --single-host if only this host uses it.",
        )


def check_folder(root: Path) -> Iterator[Finding]:
    """It tries things in a temporary folder, which it removes. ``--dir`` itself is not made."""
    try:
        check_writable(root)
    except UsageError as error:
        yield Finding("folder", Level.FAILURE, str(error))
        return
    nearest = nearest_existing(root)
    usage = shutil.disk_usage(nearest)
    kind = file_system(nearest) or "an unknown file system"
    # Some mounts report no size at all.
    facts = f"{root} is on {kind}" + (f", with {_size(usage.free)} free." if usage.total else ".")
    if usage.total and usage.free < LITTLE_BYTES:
        level = Level.FAILURE if usage.free < TOO_LITTLE_BYTES else Level.WARNING
        yield Finding(
            "folder", level, f"{facts} Checkpoints need more. Free some, or change --dir."
        )
    else:
        yield Finding("folder", Level.OK, facts)
    try:
        with tempfile.TemporaryDirectory(prefix=".trialyard-", dir=nearest) as scratch:
            yield from _refusals(Path(scratch), root)
    except OSError as error:
        yield Finding(
            "folder", Level.FAILURE, f"{root} takes no files: {error.strerror}. {_ANOTHER}"
        )


def _refusals(scratch: Path, root: Path) -> Iterator[Finding]:
    file, other = scratch / "a", scratch / "b"
    for path in (file, other):
        path.write_bytes(b"trialyard")
    if _is_refused(lambda: other.replace(file)):
        why = "renaming a file over another, which every checkpoint needs"
        yield Finding("folder", Level.FAILURE, f"{root} refuses {why}. {_ANOTHER}")
    if _is_refused(lambda: os.link(file, scratch / "hard")):
        why = "hard links, so the best weights are copied, which doubles the time to save them"
        yield Finding("folder", Level.WARNING, f"{root} refuses {why}. A local disk avoids that.")
    if _is_refused(lambda: (scratch / "soft").symlink_to(file.name)):
        why = "symbolic links, so optuna-dashboard can't show the trials' logs"
        yield Finding("folder", Level.WARNING, f"{root} refuses {why}. Use `trialyard logs`.")
    if _is_refused(lambda: file.chmod(0o600)):
        yield Finding("folder", Level.OK, f"{root} refuses chmod, which trialyard does not need.")


def _is_refused(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except OSError:
        return True
    return False


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def check_gpus(gpus: list[str]) -> list[Finding]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(partial(_check_gpu, gpus), range(len(gpus) or 1)))


def _check_gpu(gpus: list[str], slot: int) -> Finding:
    name = device_name(slot, gpus)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name],
            env=os.environ | worker_environment(slot, len(gpus) or 1, gpus),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=GPU_WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(
            "gpu", Level.FAILURE, f"{name}: torch hung for {GPU_WAIT_SECONDS:g} s. {_AVOID}"
        )
    if done.returncode:
        *_, said = f"it died {describe_exit(done.returncode)}", *done.stderr.strip().splitlines()
        remedy = "Install torch again." if name == "cpu" else _AVOID
        return Finding("gpu", Level.FAILURE, f"{name}: torch failed: {said:.300}. {remedy}")
    status, message = json.loads(done.stdout.splitlines()[-1])
    return Finding("gpu", Level(status), message)


def _probe(name: str) -> tuple[Level, str]:
    """Tries the one device that this process is given."""
    import torch

    if name == "cpu":
        where = "Apple's GPU" if torch.backends.mps.is_available() else "the CPU"
        return Level.OK, f"No NVIDIA or AMD GPU is visible, so trials train on {where}."

    if problem := gpu_problem(torch, starts_cuda=True):
        return Level.FAILURE, f"{name}: {problem}"
    try:
        matrix = torch.ones(8, 8, device="cuda")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        sys.exit(str(error).splitlines()[0])
    free, total = torch.cuda.mem_get_info()
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    facts = f"{name}: {torch.cuda.get_device_name()}, {memory}."
    if free < LITTLE_FREE_SHARE * total:
        return Level.WARNING, f"{facts} End what is using it, or leave it out with --gpus."
    return Level.OK, facts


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
        partitions = commands.partitions(SLURM_WAIT_SECONDS)
        kill_wait = commands.kill_wait_seconds(SLURM_WAIT_SECONDS)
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


def check_versions() -> Iterator[Finding]:
    found = (f"{name} {version}" for name in _NAMED if (version := _version(name)))
    yield Finding("versions", Level.OK, f"Python {platform.python_version()}, {', '.join(found)}.")
    seen = set()
    for wanted in _requirements():
        version, is_optional = _version(wanted.name), wanted.marker is not None
        if wanted.name in seen or (is_optional and (not version or '"dev"' in str(wanted.marker))):
            continue
        if not (version and wanted.specifier.contains(version, prereleases=True)):
            seen.add(wanted.name)
            needs = f"{wanted.name}{wanted.specifier}"
            yield Finding(
                "versions",
                Level.WARNING if is_optional else Level.FAILURE,
                f"{wanted.name} is {version or 'missing'}, and trialyard "
                f"{'works only with' if is_optional else 'needs'} {needs}. "
                f"Run: pip install '{needs}'",
            )


def _requirements() -> list[Requirement]:
    """None in a checkout that is not installed."""
    with suppress(metadata.PackageNotFoundError):
        return [Requirement(line) for line in metadata.requires("trialyard") or ()]
    return []


def _version(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


if __name__ == "__main__":
    print(json.dumps(_probe(sys.argv[1])))
