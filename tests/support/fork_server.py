"""Runs ``trialyard`` commands in forks of a process that has done their imports already.

Imports are most of a short command's time. A fork is still a real process, with its own signals,
descriptors and exit status. Each line of stdin asks for one, and the answers are files.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

# What most commands import, at once or on first use. Never torch: some tests are about its absence.
USUAL = [
    "trialyard.hpo.runner.main",
    "trialyard.hpo.script.command",
    "trialyard.hpo.script.replay",
    "trialyard.hpo.optimize",
    "alembic.script",
    "optuna.storages._rdb.models",
    "psycopg",
    "pymysql",
    "pynvml",
    "sqlalchemy.dialects.mysql",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "tensorboard.plugins.hparams.plugin_data_pb2",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
]


def publish(path, number):
    Path(f"{path}.draft").write_text(str(number))
    Path(f"{path}.draft").replace(path)


def serve():
    """Returns in each fork, with what it was asked to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in open(0, closefd=False):  # noqa: SIM115
        request = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            return request
        publish(f"{request['files']}.status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os._exit(0)


def run_script(words):
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).resolve().parent))
    sys.modules["numpy"].random.seed()
    runpy.run_path(str(Path(words[0]).resolve()), run_name="__main__")


def run_command(words):
    """It exits as Python does, but does not take the modules apart, which is slow with torch."""
    sys.argv = ["trialyard", *words]
    try:
        main(prog_name="trialyard")
    finally:  # `optimize` would take an `except` for one of the script's own.
        if isinstance(end := sys.exception(), SystemExit) and isinstance(end.code, int):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(end.code)


if __name__ == "__main__":
    from trialyard.hpo.cli import main

    for name in (*USUAL, *sys.argv[1:]):
        with suppress(ImportError):
            importlib.import_module(name)
    for name in main.list_commands(None):
        main.get_command(None, name)
    gc.freeze()
    request = serve()
    os.setpgid(0, 0)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    files = request["files"]
    for number, path in enumerate((os.devnull, f"{files}.out", f"{files}.err")):
        os.dup2(opened := os.open(path, os.O_WRONLY if number else os.O_RDONLY), number)
        os.close(opened)
    publish(f"{files}.pid", os.getpid())
    for name, value in request["constants"].items():
        module, _, constant = name.rpartition(".")
        assert hasattr(sys.modules[module], constant), name
        setattr(sys.modules[module], constant, value)
    if request["arguments"][:1] == ["python"]:
        run_script(request["arguments"][1:])
    else:
        run_command(request["arguments"])
