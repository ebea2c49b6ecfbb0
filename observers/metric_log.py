"""A log of named numbers, and the observer that fills it."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, SupportsFloat

from .base import Observer, Progress

_FORMAT_VERSION = 1
_logger = logging.getLogger("trialyard.metrics")


class MetricLogger:
    """Logs metrics through ``logging``, or with a ``path`` appends them to a JSON Lines file.

    A line has the keys ``name``, ``value``, ``global_step``, ``timestamp`` (UTC), ``extras`` and
    ``version`` (1). NaN and infinity are ``null``. The file only grows, so a step that is trained
    again after an interruption appears twice. Without a path, each value is an INFO record of the
    logger ``trialyard.metrics``, or a line on stderr if logging has no handler.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self._path = None if path is None else Path(path).absolute()
        # Whoever makes one wants its records, which the root logger's default level would drop.
        if path is None and _logger.level == logging.NOTSET:
            _logger.setLevel(logging.INFO)

    def log_metric(
        self,
        name: str,
        value: SupportsFloat,
        global_step: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Log one value, with the step that it belongs to and any other facts about it."""
        record = {
            "name": name,
            "value": _number(name, value),
            "global_step": global_step,
            "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "extras": dict(extras or {}),
        }
        if self._path is not None:
            _append(self._path, json.dumps(_jsonable({**record, "version": _FORMAT_VERSION})))
        elif _logger.hasHandlers():
            _logger.info("Benchmark metric: %s", record)
        elif _logger.isEnabledFor(logging.INFO):
            print(f"Benchmark metric: {record}", file=sys.stderr)


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"The metric {name!r} must be one number, but is {value!r}.")


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return value if isinstance(value, str | int | None) else str(value)


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # One write in append mode, so that workers can share a file.
    with path.open("ab", buffering=0) as file:
        file.write(line.encode() + b"\n")


class LoggingMetrics(Observer):
    """Sends the chosen metrics to a ``MetricLogger``: ``None`` chooses all that there are.

    Reading a batch's metric waits for the GPU, so give ``per_batch`` an interval.
    """

    def __init__(
        self,
        metric_logger: MetricLogger | None = None,
        *,
        per_batch: Sequence[str] | None = (),
        per_epoch: Sequence[str] | None = None,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
    ) -> None:
        self._metric_logger = metric_logger or MetricLogger()
        self._per_batch = [per_batch] if isinstance(per_batch, str) else per_batch
        self._per_epoch = [per_epoch] if isinstance(per_epoch, str) else per_epoch
        self.every_n_steps = every_n_steps
        self.every_n_secs = every_n_secs

    def on_step(self, progress: Progress) -> None:
        self._send(progress, self._per_batch, per="batch")

    def on_epoch(self, progress: Progress) -> None:
        self._send(progress, self._per_epoch, per="epoch")

    def _send(self, progress: Progress, names: Iterable[str] | None, *, per: str) -> None:
        place = {"trial": progress.trial, "epoch": progress.epoch, "phase": progress.phase}
        extras = {"per": per} | {key: value for key, value in place.items() if value is not None}
        for name in progress.metrics if names is None else names:
            if name in progress.metrics:
                value = progress.metrics[name]
                self._metric_logger.log_metric(name, value, progress.global_step, extras)
