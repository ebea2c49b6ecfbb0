"""File operations that survive a crash, and work on network and bucket mounts.

Some of those have no ``chmod``, no hard links and no renaming of folders, and fail now and then.
"""

import errno
import hmac
import os
import pickle
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")

SIGNATURE_BYTES = 32

DRAFT_SUFFIX = ".draft"
PAUSES_SECONDS = (0.05, 0.25, 1.0, 3.0)

_TRANSIENT = (errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.EHOSTDOWN)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A free name beside ``path``. What the block puts there replaces it, if all goes well."""
    # TensorBoard would read a draft that had its target's name in its own.
    draft = path.with_name(f".{uuid.uuid4().hex[:12]}{DRAFT_SUFFIX}")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):  # Also after renaming, which leaves two links to one file alone.
            draft.unlink()


@contextmanager
def atomic_write(
    path: Path,
    mode: str = "w",
    *,
    private: bool = False,
    sync: bool = True,
    keep_open: bool = False,
) -> Iterator[IO[Any]]:
    """Write a new file beside ``path``, and swap it in if the block ends without an error.

    Readers see the old file or the new one, whole. A process that still has the old one open, such
    as a trial's earlier attempt, writes on to a file that nobody reads.

    Args:
        mode: ``"w"`` for UTF-8 text, or ``"wb"``.
        private: Only the owner can read the file, from its first byte on.
        sync: Wait for the disk, so that the file also survives a power cut.
        keep_open: The caller goes on writing after the block, and closes the file.
    """
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    flags, permissions = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
    with draft_of(path) as draft:
        file = os.fdopen(os.open(draft, flags, permissions), mode, **({} if "b" in mode else text))
        try:
            yield file
            file.flush()
            if sync:
                sync_to_disk(file.fileno())
        except BaseException:
            with suppress(OSError):
                file.close()
            raise
        if not keep_open:
            file.close()


def read_own_pickle(file: Path) -> Any:
    """``None`` if it is missing, cut short or another user's, since a pickle can run code."""
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        if file.stat().st_uid == os.getuid():
            return pickle.loads(file.read_bytes())
    return None


def signed(data: bytes, secret: bytes) -> bytes:
    """Loading a pickle can run code, so only those that the study has signed are loaded."""
    return hmac.digest(secret, data, "sha256") + data


def verified(stored: bytes, secret: bytes) -> bytes:
    """The data of what ``signed`` has given. Raises ``ValueError`` for anything else."""
    signature, data = stored[:SIGNATURE_BYTES], stored[SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(secret, data, "sha256")):
        raise ValueError("it is damaged, or is another study's")
    return data


def project_of(folder: Path) -> tuple[str, str]:
    """The nearest folder that holds both this one and the working folder, and the way from there.

    Store it with absolute paths, so that ``relocated`` can follow a rename or a copy.
    """
    with suppress(OSError):  # The working folder has been removed.
        project = os.path.commonpath([Path.cwd(), folder.absolute()])
        return project, os.path.relpath(folder, project)
    return "", ""


def relocated(path: str, then: Sequence[str] | None, now: Sequence[str]) -> str:
    """Where a path of a project lies now. The others are what ``project_of`` has given."""
    if not then or then[0] == now[0] or then[1] != now[1] or not Path(path).is_relative_to(then[0]):
        return path
    if os.path.realpath(Path(*then)) == os.path.realpath(Path(*now)):  # Both link to one folder.
        return path
    is_in_inner_copy = Path(now[0]).is_relative_to(then[0]) and Path(path).is_relative_to(now[0])
    return path if is_in_inner_copy else str(now[0] / Path(path).relative_to(then[0]))


def file_stamp(path: str | Path) -> tuple[int, int] | None:
    """Its size and the time of its last change, if it exists."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_size, status.st_mtime_ns
    return None


def sync_to_disk(descriptor: int) -> None:
    """``os.fsync``, where the file system has it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def retried(work: Callable[[], T]) -> T:
    """Try again after a passing error. ``work`` must be safe to repeat."""
    for pause in PAUSES_SECONDS:
        try:
            return work()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return work()


def link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Not `copy2`, which needs chmod.
        shutil.copyfile(source, target)
        with suppress(OSError), target.open("rb") as copy:  # The source may be removed next.
            os.fsync(copy.fileno())


def move(source: Path, target: Path) -> None:
    """Move a file, or a folder file by file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not source.is_dir():
        source.replace(target)
        return
    for path in list(source.iterdir()):
        move(path, target / path.name)
    source.rmdir()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
