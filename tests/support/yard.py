"""Drives the real ``trialyard`` command in a folder of its own."""

import functools
import json
import os
import shutil
import signal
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


class Command:
    """A running command, in a process group of its own. ``out`` and ``err`` can be read live."""

    @property
    def out(self):
        return self.files.with_suffix(".out").read_text(errors="replace")

    @property
    def err(self):
        return self.files.with_suffix(".err").read_text(errors="replace")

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


class LaunchedCommand(Command, subprocess.Popen):
    def __init__(self, arguments, files, **options):
        self.files = files
        with (
            files.with_suffix(".out").open("wb") as out,
            files.with_suffix(".err").open("wb") as err,
        ):
            options.setdefault("stdin", subprocess.DEVNULL)
            options.setdefault("process_group", 0)
            super().__init__(arguments, stdout=out, stderr=err, **options)


class ForkedCommand(Command):
    """From ``fork_server.py``, with as much of ``Popen``'s interface as the tests use."""

    def __init__(self, arguments, files, constants, *, cwd, env):
        self.files, self.returncode = files, None
        for suffix in (".out", ".err"):
            files.with_suffix(suffix).write_bytes(b"")
        for suffix in (".pid", ".status"):
            files.with_suffix(suffix).unlink(missing_ok=True)
        trains = arguments[:1] in (["run"], ["confirm"], ["replay"], ["python"])
        named = [Path(word.partition(":")[0]) for word in arguments if str(ROOT) in word]
        sources = [f for f in (*cwd.glob("*.py"), *named) if trains and f.is_file()]
        text = "".join(file.read_text(errors="replace") for file in sources)
        server = _fork_server(next((word for word in _PRELOADED if word in text), ""))
        request = {"arguments": arguments, "files": str(files), "cwd": str(cwd), "env": env}
        print(json.dumps(request | {"constants": constants}), file=server.stdin, flush=True)
        wait_until(lambda: files.with_suffix(".pid").exists() or server.poll() is not None)
        self.pid = int(files.with_suffix(".pid").read_text())

    def poll(self):
        with suppress(FileNotFoundError):
            self.returncode = int(self.files.with_suffix(".status").read_text())
        return self.returncode

    def wait(self, timeout=PATIENCE_SECONDS):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("trialyard", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


# By the first of these words that the scripts of a test hold.
_PRELOADED = {
    "transformers": ["torch._dynamo", "transformers.trainer"],
    "lightning": ["torch._dynamo", "lightning"],
    "torch": ["torch._dynamo"],
    "": [],
}
# A process reads these as it starts, so a command that changes one can't be a fork.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_", "TZ", "TMPDIR", "HOME")


def _environment():
    env = {k: v for k, v in os.environ.items() if not k.startswith("TRIALYARD_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile us again.
    return env | {"OMP_NUM_THREADS": "1"}


@functools.cache
def _fork_server(word):
    words = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *_PRELOADED[word]]
    env = _environment() | {"PYTHONHASHSEED": "0"}
    return subprocess.Popen(words, stdin=subprocess.PIPE, text=True, env=env, process_group=0)


def _can_fork(variables):
    changed = {name for name, _ in variables.items() ^ _environment().items()}
    return not (
        os.environ.get("TEST_NO_FORKS") or any(n.startswith(_READ_AT_START) for n in changed)
    )


class Yard:
    def __init__(self, folder, url=None):
        self.dir = folder / "work"
        self.dir.mkdir(parents=True)
        self.url = url or f"sqlite:///{self.dir}/runs/studies.db"
        self.env = _environment()
        if url:
            self.env["TRIALYARD_STORAGE"] = url
        self._commands = []
        self._storage = None

    def write(self, name, source):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *arguments, env=None, program=None, constants=None, **options):
        """``env`` adds variables; a value of None removes one.

        The command is a fork, which is quick. ``program=COMMAND`` launches it as users do.
        ``constants``, by their full names, shorten the waits of a fork.
        """
        variables = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        files = self.dir.parent / f"command-{len(self._commands)}"
        words, where = list(map(str, arguments)), {"cwd": self.dir, "env": variables}
        if program or options or not _can_fork(variables):
            command = LaunchedCommand([*(program or COMMAND), *words], files, **where, **options)
        else:
            command = ForkedCommand(words, files, constants or {}, **where)
        self._commands.append(command)
        return command

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).finish(code)

    def python(self, *arguments, code=0, **options):
        return self(*arguments, code=code, program=[sys.executable], **options)

    def script(self, *arguments, **options):
        """As ``python FILE``, in a fork. It has our modules loaded, and none of them in use."""
        if _can_fork(self.env | (options.get("env") or {})):
            return self("python", *arguments, **options)
        return self.python(*arguments, **options)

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
        file = self.dir / f"at-{name}"
        text = wait_until(lambda: file.exists() and file.read_text(), f"a trial to reach {name}")
        return psutil.Process(int(text.split()[-1]))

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
