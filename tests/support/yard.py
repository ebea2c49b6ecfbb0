"""Drives the real ``trialyard`` command in a folder of its own."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import optuna
import psutil
import pytest

from trialyard.storage import Storage

ROOT = Path(__file__).parents[2]
_SCRIPT = Path(sys.executable).with_name("trialyard")
COMMAND = [str(_SCRIPT)] if _SCRIPT.exists() else [sys.executable, "-P", "-m", "trialyard"]
PATIENCE_SECONDS = 240


def require(present, what):
    """Skip for want of a program, except in CI, which must have them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def has_namespaces():
    words = ["unshare", "--uts", "--mount", "true"]
    return (
        bool(shutil.which("unshare")) and not subprocess.run(words, capture_output=True).returncode
    )


def wait_until(condition, what="", seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command(subprocess.Popen):
    """A running command, in a process group of its own. ``out`` and ``err`` can be read live."""

    def __init__(self, arguments, files, **options):
        self._files = files.with_suffix(".out"), files.with_suffix(".err")
        with self._files[0].open("wb") as out, self._files[1].open("wb") as err:
            options.setdefault("stdin", subprocess.DEVNULL)
            options.setdefault("process_group", 0)
            super().__init__(arguments, stdout=out, stderr=err, **options)

    @property
    def out(self):
        return self._files[0].read_text(errors="replace")

    @property
    def err(self):
        return self._files[1].read_text(errors="replace")

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def finish(self, code=0, seconds=PATIENCE_SECONDS):
        """Wait for it, and check its exit status unless ``code`` is None."""
        try:
            self.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {seconds} s:\n{self.err}")
        assert code in (None, self.returncode), f"exit {self.returncode}:\n{self.err}\n{self.out}"
        return self


class Yard:
    def __init__(self, folder, url=None):
        self.dir = folder / "work"
        self.dir.mkdir(parents=True)
        self.url = url or f"sqlite:///{self.dir}/runs/studies.db"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("TRIALYARD_")}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile us again.
        self.env["OMP_NUM_THREADS"] = "1"
        if url:
            self.env["TRIALYARD_STORAGE"] = url
        self._commands = []
        self._storage = None

    def write(self, name, source):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *arguments, env=None, program=COMMAND, **options):
        """``env`` adds variables; a value of None removes one."""
        variables = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        files = self.dir.parent / f"command-{len(self._commands)}"
        words = [*program, *map(str, arguments)]
        command = Command(words, files, cwd=self.dir, env=variables, **options)
        self._commands.append(command)
        return command

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).finish(code)

    def python(self, *arguments, code=0, **options):
        return self(*arguments, code=code, program=[sys.executable], **options)

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def study(self, name=None):
        self._storage = self._storage or Storage(self.url)
        name = name or optuna.get_all_study_names(self._storage)[0]
        return optuna.load_study(study_name=name, storage=self._storage)

    def trials(self, name=None):
        """Empty until the study exists."""
        if self.url.startswith("sqlite") and not Path(self.url.removeprefix("sqlite:///")).exists():
            return []
        with suppress(KeyError, IndexError):
            return self.study(name).trials
        return []

    def folder(self, trial):
        return self.dir / "runs" / trial.user_attrs["yard:dir"]

    def hold(self, name):
        """Make a script of objectives.py wait when it comes to this point."""
        (self.dir / f"at-{name}").unlink(missing_ok=True)
        (self.dir / f"hold-{name}").touch()

    def held(self, name):
        """Wait until it is there, and return its process."""
        wait_until((self.dir / f"at-{name}").exists, f"a trial to reach {name}")
        return psutil.Process(int((self.dir / f"at-{name}").read_text()))

    def release(self, name):
        (self.dir / f"hold-{name}").unlink()

    def ledger(self, name="ledger"):
        """A tuple of numbers for each line that the script has written to its ledger."""
        lines = (self.dir / name).read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def close(self):
        for command in self._commands:
            if command.poll() is None:
                for process in command.descendants():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                command.kill()
                command.wait()
        if self._storage:
            self._storage.close()
