"""Whether torch can use each GPU. Each is tried in a process of its own, as a worker would be."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..supervisor.devices import device_name, worker_environment
from ..supervisor.worker_exits import describe_exit
from .finding import Finding, Level

WAIT_SECONDS = 60.0
_AVOID = "Check its driver, or leave it out with --gpus."


def check_gpus(gpus: list[str]) -> list[Finding]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(partial(_check, gpus), range(len(gpus) or 1)))


def _check(gpus: list[str], slot: int) -> Finding:
    name = device_name(slot, gpus)
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.gpu_probe", name],
            env=os.environ | worker_environment(slot, len(gpus) or 1, gpus),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding("gpu", Level.FAILURE, f"{name}: torch hung for {WAIT_SECONDS:g} s. {_AVOID}")
    if done.returncode:
        said = (done.stderr.strip().splitlines() or [f"it died {describe_exit(done.returncode)}"])[
            -1
        ]
        remedy = "Install torch again." if name == "cpu" else _AVOID
        return Finding("gpu", Level.FAILURE, f"{name}: torch failed: {said:.300}. {remedy}")
    status, message = json.loads(done.stdout.splitlines()[-1])
    return Finding("gpu", Level(status), message)
