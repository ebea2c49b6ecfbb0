"""Runs ``trialyard`` commands in forks of a process that has done their imports already.

Imports are most of a short command's time. A fork is still a real process, with its own signals,
descriptors and exit status. Each line of stdin asks for one, and the answers are files.
"""

import gc
import importlib
import json
import os
import signal
import sys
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
    sys.argv = ["trialyard", *request["arguments"]]
    main(prog_name="trialyard")
