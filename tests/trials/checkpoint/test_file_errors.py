"""Whatever goes wrong with the files, nothing good is lost."""

import errno
import io
import os
import random
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from training import Recorder, StopAt, attempt, epoch_of, play

CURVE = [4, 3, 5, 1, 6]
QUIET = {"direction": "minimize", "progress": False, "tensorboard": False, "csv": False}
FAULTS = {
    "kill": KeyboardInterrupt,
    "passing error": lambda: OSError(errno.ESTALE, "Stale file handle"),
    "lasting error": lambda: OSError(errno.EIO, "Input/output error"),
    "short memory": MemoryError,
}
_OPERATIONS = ("replace", "link", "unlink", "mkdir", "rmdir", "fsync", "listdir", "scandir", "stat")


@contextmanager
def faulty(monkeypatch, moment, kind):
    """From that file operation on; or, for a passing fault, in that one alone."""
    calls, happened = count(), []

    def guarded(operation):
        def call(*args, **kwargs):
            number = next(calls)
            if number == moment or (number > moment and kind in ("kill", "lasting error")):
                happened.append(number)
                raise FAULTS[kind]()
            return operation(*args, **kwargs)

        return call

    class File(io.FileIO):
        readinto, readall = guarded(io.FileIO.readinto), guarded(io.FileIO.readall)
        write = guarded(io.FileIO.write)

    def open_(path, mode="r", *args, stock=io.open, **kwargs):
        if mode not in ("rb", "wb") or "attempt-" not in str(path):
            return stock(path, mode, *args, **kwargs)
        return (io.BufferedReader if mode == "rb" else io.BufferedWriter)(File(path, mode))

    with monkeypatch.context() as patch:
        patch.setattr("trialyard.storage.files.PAUSES_SECONDS", (0, 0))
        patch.setattr(io, "open", guarded(open_))
        for name in _OPERATIONS:
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield happened


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(FAULTS)))
def test_a_fault_at_each_file_operation_of_a_resume_and_of_a_save(seed, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        play(None, CURVE, dir="start", observers=[StopAt(4)], **QUIET)
    kinds = random.Random(0)
    for moment in count():
        # Over the seeds, each operation meets each kind of fault.
        kind = kinds.sample(sorted(FAULTS), len(FAULTS))[seed]
        folder = Path(str(moment), "attempt-1")
        folder.mkdir(parents=True)
        for file in Path("start/attempt-1").iterdir():
            os.link(file, folder / file.name)
        before, after = Recorder(), Recorder()
        with faulty(monkeypatch, moment, kind) as happened:  # noqa: SIM117
            with suppress(KeyboardInterrupt, OSError, MemoryError):
                play(None, CURVE, dir=str(moment), observers=[StopAt(5), before], **QUIET)
        if not happened:
            break
        run = play(None, CURVE, dir=str(moment), observers=[after], **QUIET)
        first = after.of("epoch")[0].epoch
        assert first in ((4, 5) if before.of("epoch") else (4,)), f"{kind} at {moment}"
        assert (run.best, epoch_of(run.checkpoint)) == (1, 4), f"{kind} at {moment}"
        assert not list(folder.parent.glob("set-aside-*")), f"{kind} at {moment}"
    assert moment > 60


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_young_run_leaves_without_waiting_for_the_disk_and_a_result_waits(monkeypatch, is_cut):
    synced, heard, root = set(), Recorder(), Path.cwd()
    monkeypatch.setattr("trialyard.trials.checkpoint.manager.HOLD_SECONDS", 1000)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    with attempt(root) as first, pytest.raises(KeyboardInterrupt):
        play(None, CURVE, observers=[StopAt(5)], **QUIET)
    assert not synced
    for path in first.attempt_folder.iterdir() if is_cut else ():
        path.write_bytes(b"")  # As a power cut may leave it.
    with attempt(root):
        run = play(None, CURVE, observers=[heard], **QUIET)
    assert [progress.epoch for progress in heard.of("epoch")] == [1, 2, 3, 4, 5][
        0 if is_cut else 4 :
    ]
    assert (run.best, epoch_of(run.checkpoint)) == (1, 4)
    assert run.checkpoint.stat().st_ino in synced


def test_a_passing_error_while_reading_is_tried_again(monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        play(None, CURVE, dir="run", observers=[StopAt(4)], **QUIET)
    errors, stock, heard = [errno.ESTALE, errno.EIO], torch.load, Recorder()

    def load(*args, **kwargs):
        if errors:
            raise OSError(errors.pop(), "Not just now")
        return stock(*args, **kwargs)

    monkeypatch.setattr(torch, "load", load)
    play(None, CURVE, dir="run", observers=[heard], **QUIET)
    assert [progress.epoch for progress in heard.of("epoch")] == [4, 5]


def test_when_every_checkpoint_is_damaged_all_the_files_are_set_aside():
    with pytest.raises(KeyboardInterrupt):
        play(None, CURVE, dir="run", observers=[StopAt(4)], **QUIET)
    for manifest in Path("run").glob("*/resume-*.pt"):
        manifest.write_bytes(b"garbage")
    before = {path.name: path.read_bytes() for path in Path("run/attempt-1").iterdir()}
    assert play(None, [9], dir="run", **QUIET).best == 9
    assert {path.name: path.read_bytes() for path in Path("run").glob("set-aside-*/*")} == before
