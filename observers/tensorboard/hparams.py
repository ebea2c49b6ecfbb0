"""A trial's row in TensorBoard's HParams tab.

There is no experiment summary: TensorBoard works the columns out from the rows, which is what
keeps conditional parameters visible.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from . import event_file

# The capital sorts these first, and the tab shows only its first few metrics unasked.
BEST_TAG = "Result/best"
OBJECTIVE_TAG = "Result/objective"
CURVE_TAG = "reported/value"

# TensorBoard believes the first start and the first end that it reads. So they have a file of
# their own, which sorts first and is replaced when more is known.
_ROW_FILE = f"{event_file.PREFIX}0000000000.hparams"


def record_trial(
    folder: Path,
    *,
    params: Mapping[str, Any],
    value: float | Sequence[float] | None,
    failed: bool,
    curve: Mapping[int, float] | None = None,
) -> None:
    """Write the whole row of a trial that has ended, in place of any earlier one."""
    write_row(folder, params, failed=failed)
    records = [event_file.header()]
    records += [
        event_file.scalars({CURVE_TAG: v}, step) for step, v in sorted((curve or {}).items())
    ]
    if value is not None:
        values = list(value) if isinstance(value, Sequence) else [value]
        suffixes = [""] if len(values) == 1 else [f"_{i}" for i in range(len(values))]
        tagged = {OBJECTIVE_TAG + s: float(v) for s, v in zip(suffixes, values, strict=True)}
        records.append(event_file.scalars(tagged, 0))
    event_file.empty_files(folder, "result")
    event_file.new_file(folder, "result").write_bytes(event_file.encode(records))


def has_row(folder: Path) -> bool:
    return (folder / _ROW_FILE).exists()


def write_row(folder: Path, params: Mapping[str, Any], *, failed: bool | None = None) -> None:
    """``failed`` is ``None`` while the trial runs."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    start = HParamsPluginData(session_start_info={"start_time_secs": time.time()})
    for name, value in params.items():
        setattr(start.session_start_info.hparams[name], *_cell(value))
    records = [event_file.header(), _plugin_event("session_start_info", start)]
    if failed is not None:
        status = "STATUS_FAILURE" if failed else "STATUS_SUCCESS"
        end = HParamsPluginData(session_end_info={"status": status, "end_time_secs": time.time()})
        records.append(_plugin_event("session_end_info", end))
    folder.mkdir(parents=True, exist_ok=True)
    # The draft's name must not hold "tfevents", or TensorBoard would read it.
    draft = folder / f"hparams.{os.getpid()}.draft"
    draft.write_bytes(event_file.encode(records))
    draft.replace(folder / _ROW_FILE)


def _cell(value: object) -> tuple[str, bool | float | str]:
    if isinstance(value, bool):
        return "bool_value", value
    if isinstance(value, Real) and math.isfinite(value):
        return "number_value", float(value)
    return "string_value", str(value).encode(errors="backslashreplace").decode()


def _plugin_event(kind: str, data: Any) -> Any:
    plugin_data = {"plugin_name": "hparams", "content": data.SerializeToString()}
    entry = {
        "tag": f"_hparams_/{kind}",
        "metadata": {"plugin_data": plugin_data},
        "tensor": {"dtype": "DT_FLOAT", "float_val": [0.0]},
    }
    return event_file.event(summary={"value": [entry]})
