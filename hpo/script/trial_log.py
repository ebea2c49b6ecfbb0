"""Optuna's line for each trial: for the script's own log handlers, and not for the screen.

The supervisor tells of each trial's end itself, and of each traceback once.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ...storage.optuna_private import default_log_handler

_NAMES = ("optuna.study._optimize", "optuna.study.study")


@contextmanager
def only_to_own_handlers() -> Iterator[None]:
    default = default_log_handler()
    # Optuna asks the database for the best trial in order to write the line.
    unheard = [
        logger
        for logger in map(logging.getLogger, _NAMES)
        if not logger.disabled and all(handler is default for handler in _handlers(logger))
    ]
    for logger in unheard:
        logger.disabled = True
    if default:
        default.addFilter(_is_another_line)
    try:
        yield
    finally:
        for logger in unheard:
            logger.disabled = False
        if default:
            default.removeFilter(_is_another_line)


def _is_another_line(record: logging.LogRecord) -> bool:
    return record.name not in _NAMES


def _handlers(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None
