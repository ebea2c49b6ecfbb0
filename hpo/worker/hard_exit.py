"""RunResult the process from within the user's script.

An exception would run the script's ``finally`` and ``except`` blocks, which belong to the code
after ``optimize``. So this does by hand what the interpreter does at its exit.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import threading
import time
from contextlib import suppress
from typing import NoReturn

from .output import flush

PATIENCE_SECONDS = 4.0


def exit_process(code: int) -> NoReturn:
    flush_files()
    # An exit handler may wait for a child or a thread that will never end.
    deadline = threading.Timer(PATIENCE_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    # These tell executors' and joblib's workers to leave; multiprocessing's handler joins them.
    for hook in reversed(getattr(threading, "_threading_atexits", [])):
        with suppress(Exception):
            hook()
    atexit._run_exitfuncs()  # noqa: SLF001
    flush()
    os._exit(code)


def await_kill() -> NoReturn:
    """The supervisor has heard of a rank's end. It kills all ranks, and sees to their trial."""
    time.sleep(2 * PATIENCE_SECONDS)
    os._exit(1)


def flush_files() -> None:
    """The script may have opened one before ``optimize``, and only close it after."""
    for kind in (io.TextIOWrapper, (io.BufferedWriter, io.BufferedRandom)):
        # By type, since `isinstance` would wake every lazy proxy in the process.
        for file in [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]:
            with suppress(Exception):
                file.flush()
    flush()
