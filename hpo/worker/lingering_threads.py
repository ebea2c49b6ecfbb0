"""Letting the script end although its set-up or a trial has left a thread that never does."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Collection

from ...observers.formatting import escape_controls
from . import output
from .hard_exit import PATIENCE_SECONDS, flush_files

WAIT_SECONDS = 10.0


def waited_for() -> set[threading.Thread]:
    """The threads that Python would wait for at its exit."""
    return {t for t in threading.enumerate() if not t.daemon} - {threading.main_thread()}


def exit_despite(older: Collection[threading.Thread], code: int) -> None:
    """Call it as the script ends. Threads that began after ``optimize`` get all their time."""
    given_up = threading.Event()

    def watch() -> None:
        while later := waited_for().difference(older):
            later.pop().join()
        deadline = time.monotonic() + WAIT_SECONDS
        for thread in older:
            thread.join(max(deadline - time.monotonic(), 0))
        if left := [thread.name for thread in older if thread.is_alive()]:
            output.note(
                f"Warning: the script has ended, and its thread {escape_controls(left[0])} has "
                "not, so it is cut off. Join it before the end, or make it with daemon=True."
            )
            given_up.set()
            flush_files()
            atexit._run_exitfuncs()  # noqa: SLF001
            output.flush()
            os._exit(code)

    def end_anyway() -> None:  # An exit handler may wait for that same thread.
        given_up.wait()
        time.sleep(PATIENCE_SECONDS)
        os._exit(code)

    for target in (watch, end_anyway) if older else ():
        threading.Thread(target=target, daemon=True).start()
