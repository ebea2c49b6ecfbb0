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

from . import events

OBJECTIVE_TAG = "hparams/objective"
CURVE_TAG = "reported/value"

# TensorBoard believes the first start that it reads. So the start has a file of its own, which
# sorts first and is replaced when more parameters are known.
_START_FILE = f"{events.PREFIX}0000000000.hparams"
_END_KIND = "result"


def record_trial(
    folder: Path,
    *,
    params: Mapping[str, Any],
    value: float | Sequence[float] | None,
    failed: bool,
    curve: Mapping[int, float] | None = None,
) -> None:
    """Write the whole row of a trial that has ended, in place of any earlier one."""
    start_row(folder, params)
    records = [events.header()]
    records += [events.scalars({CURVE_TAG: v}, step) for step, v in sorted((curve or {}).items())]
    if value is not None:
        values = list(value) if isinstance(value, Sequence) else [value]
        suffixes = [""] if len(values) == 1 else [f"_{i}" for i in range(len(values))]
        tagged = {OBJECTIVE_TAG + s: float(v) for s, v in zip(suffixes, values, strict=True)}
        records.append(events.scalars(tagged, 0))
    records.append(end_of_row(failed))
    for earlier in list(folder.glob(f"{events.PREFIX}*.{_END_KIND}")):
        earlier.unlink(missing_ok=True)
    events.new_file(folder, _END_KIND).write_bytes(events.encode(records))


def start_row(folder: Path, params: Mapping[str, Any]) -> None:
    start = {
        "start_time_secs": time.time(),
        "hparams": {name: _cell(value) for name, value in params.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    # The draft's name must not hold "tfevents", or TensorBoard would read it.
    draft = folder / f"hparams.{os.getpid()}.draft"
    draft.write_bytes(events.encode([events.header(), _plugin_event("session_start_info", start)]))
    draft.replace(folder / _START_FILE)


def end_of_row(failed: bool) -> Any:
    status = "STATUS_FAILURE" if failed else "STATUS_SUCCESS"
    return _plugin_event("session_end_info", {"status": status, "end_time_secs": time.time()})


def _cell(value: object) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"bool_value": value}
    if isinstance(value, Real) and math.isfinite(value):
        return {"number_value": float(value)}
    return {"string_value": str(value).encode(errors="backslashreplace").decode()}


def _plugin_event(kind: str, info: Mapping[str, Any]) -> Any:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData(version=0)
    part = getattr(data, kind)
    for name, cell in info.get("hparams", {}).items():
        ((field, value),) = cell.items()
        setattr(part.hparams[name], field, value)
    part.MergeFrom(type(part)(**{key: value for key, value in info.items() if key != "hparams"}))
    entry = {
        "tag": f"_hparams_/{kind}",
        "metadata": {
            "plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}
        },
        "tensor": {"dtype": "DT_FLOAT", "float_val": [0.0]},
    }
    return events.event(summary={"value": [entry]})
