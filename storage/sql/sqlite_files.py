"""SQLite's file: where it may lie, which journal is safe there, and reading it without writing."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from ..errors import StorageError

SINGLE_HOST_VARIABLE = "TRIALYARD_SINGLE_HOST"

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "9p", "lustre", "gpfs", "beegfs", "ceph"),
    *("panfs", "wekafs", "glusterfs", "sshfs", "ceph-fuse", "gcsfuse", "s3fs", "juicefs", "rclone"),
)
# Other hosts may or may not see these, and the shared memory that WAL needs may not work on them.
_DOUBTFUL_FILE_SYSTEMS = ("dvs", "virtiofs", "gfs2", "ocfs2", "fuse", "fuseblk")


def prepare_file(file: Path) -> str | None:
    """Make the file's folder. Returns the journal mode that is safe there, if it can be set."""
    check_location(file)
    if is_read_only(file):
        return None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot make the folder {file.parent} for the database: {error.strerror}. "
            "Choose a folder that you can write to."
        ) from None
    kind = file_system(file)
    return "delete" if _is_network(kind) or is_doubtful(kind) else "wal"


def check_location(file: Path) -> None:
    if _is_network(kind := file_system(file)) and not is_single_host():
        raise StorageError(
            f"{file} is on a network file system ({kind}), where SQLite's locks cannot be trusted "
            "between hosts. Use PostgreSQL or MariaDB (TRIALYARD_STORAGE), or a local disk. If "
            f"only this host uses the file, say so with --single-host or {SINGLE_HOST_VARIABLE}=1."
        )


def is_single_host() -> bool:
    return os.environ.get(SINGLE_HOST_VARIABLE, "").lower() not in ("", "0", "false", "no")


def is_doubtful(kind: str) -> bool:
    """Whether SQLite is allowed on this type of file system, but without WAL."""
    return kind.partition(".")[0] in _DOUBTFUL_FILE_SYSTEMS and kind != "fuse.fuse-overlayfs"


def is_read_only(file: Path) -> bool:
    """SQLite writes beside the file too."""
    return os.path.isfile(file) and not all(  # noqa: PTH113, since Path's raises if it is denied
        os.access(path, os.W_OK) for path in (file, file.resolve().parent)
    )


def connect_read_only(file: Path, **options: Any) -> sqlite3.Connection:
    """It makes no file. It may miss what is written later, so keep it for one read only."""
    file = file.resolve()
    with file.open("rb") as stream:
        uses_wal = stream.read(19)[18:] == b"\2"
    has_log, has_index = (Path(f"{file}-{suffix}").exists() for suffix in ("wal", "shm"))
    query, own_index = "mode=ro", uses_wal and has_log and not has_index
    if uses_wal and not has_log:
        query += "&immutable=1"  # Nobody has it open, and the file holds everything.
    elif own_index:
        query += "&vfs=unix-none"  # A copy that was made while it was open.
    connection: sqlite3.Connection = sqlite3.connect(
        f"{file.as_uri()}?{query}", uri=True, **options
    )
    if own_index:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # The index is then kept in memory.
    return connection


def has_our_tables(file: Path) -> bool:
    """Whether the file is an SQLite database of ours. It is only read."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'yard_studies'"
    with suppress(OSError, sqlite3.Error):
        if file.is_file():
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", 60, uri=True)) as database:
                return database.execute(query).fetchone() is not None
    return False


def file_system(path: Path) -> str:
    """The type of the file system that holds the path."""
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one folder, the last hides the others.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""


def _is_network(kind: str) -> bool:
    return kind.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS


def write_log_into(file: Path) -> None:
    """Under WAL, the latest transactions lie in a file beside the database until this is done."""
    uri = f"{file.absolute().as_uri()}?mode=rw"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
