"""The rest of the script, in the one worker that goes on with it."""

from __future__ import annotations

import functools
import inspect
import signal
import sys
from pathlib import Path
from typing import Any

import optuna

from ...observers.formatting import escape_controls
from ...storage.optuna_private import rebind, set_stopped, storage_of
from .user_code import users_stack


def warn_of_later_optimize() -> None:
    stock = optuna.Study.optimize

    @functools.wraps(stock)
    def optimize(*args: Any, **kwargs: Any) -> None:
        optuna.Study.optimize = stock  # type: ignore[method-assign]
        where = "".join(f" ({Path(file).name}, line {line})" for file, line in users_stack()[:1])
        warning = (
            f"Warning: this later call of optimize{where} runs in one process, as stock Optuna, "
            "and in full at every rerun: only the first call gets the workers. Make one call with "
            "all the trials, or run each study with a command and a --study of its own."
        )
        print(escape_controls(warning), file=sys.stderr, flush=True)
        stock(*args, **kwargs)

    optuna.Study.optimize = optimize  # type: ignore[method-assign]


def pass_on_ctrl_c(study: optuna.Study) -> None:
    """As under python: the script's own handler is called, or ``KeyboardInterrupt`` is raised."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or handler is signal.default_int_handler:
        raise KeyboardInterrupt
    set_stopped(study, False)  # The handler may call `study.stop()`.
    try:
        handler(signal.SIGINT, inspect.currentframe())
    finally:
        rebind(study, study.study_name, storage_of(study))
