"""Readings of one GPU: torch's allocator, and NVML's utilization."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_MIB = 2**20


class GpuMonitor:
    """Polls a CUDA device from a thread of its own; on any other device it does nothing.

    Readings are named as TensorBoard's ``gpu/`` tags, without the prefix. One that can't be had
    is left out. Only ``start`` waits for the device.

    ``allocated_mb``, ``reserved_mb`` and ``max_reserved_mb`` are this process's, from torch, and
    ``memory_utilization_pct`` is the first as a share of the second. ``sm_utilization_pct`` and
    ``memory_bandwidth_utilization_pct`` are the whole device's, from NVML.
    """

    def __init__(self, device: torch.device | str, *, poll_seconds: float = 0.5) -> None:
        self._kind, _, index = str(device).partition(":")
        self._index = int(index) if index else None
        self._poll_seconds = poll_seconds
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._allocator: dict[str, float] = {}
        self._utilization: dict[str, float] = {}
        self._sums: Counter[str] = Counter()
        self._polls = 0

    def start(self) -> None:
        """Begin polling, and measure the peak of memory from now."""
        if self._kind != "cuda" or self._thread is not None:
            return
        import torch

        try:
            # Asked here, because each thread has a current device of its own.
            self._index = torch.cuda.current_device() if self._index is None else self._index
            uuid = str(torch.cuda.get_device_properties(self._index).uuid)
            torch.cuda.empty_cache()  # The new peak starts at what is reserved.
            torch.cuda.reset_peak_memory_stats(self._index)
        except (RuntimeError, AssertionError):
            return  # A build of torch without CUDA asserts. Training gives the better message.
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._poll, args=(uuid, self._stopping), name="trialyard-gpu", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopping.set()
            # A sick driver can block a query for minutes, and the trial should not wait for it.
            self._thread.join(timeout=2)
            self._thread = None

    def latest(self) -> dict[str, float]:
        """The last poll's readings. It costs no query."""
        return self._allocator | self._utilization

    def epoch_readings(self) -> dict[str, float]:
        """The allocator as it is now, and utilization averaged since the last call."""
        if self._thread is None:
            return {}
        with self._lock:
            means = {name: total / self._polls for name, total in self._sums.items()}
            self._sums, self._polls = Counter(), 0
        # An epoch can be shorter than a poll; NVML's own window is about as long as one.
        return _allocator_readings(self._index) | (means or self._utilization)

    def _poll(self, uuid: str, stopping: threading.Event) -> None:
        import pynvml

        with suppress(pynvml.NVMLError), ExitStack() as cleanup:
            handle = None
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                cleanup.callback(pynvml.nvmlShutdown)
                # NVML's indices are not CUDA's. A MIG instance has no handle, or utilization.
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
            while not stopping.is_set():
                self._allocator = _allocator_readings(self._index)
                utilization = {} if handle is None else _utilization_readings(handle)
                with self._lock:
                    self._utilization = dict(utilization)
                    self._sums.update(utilization)
                    self._polls += bool(utilization)
                stopping.wait(self._poll_seconds)


def _allocator_readings(index: int | None) -> dict[str, float]:
    import torch

    try:
        stats = torch.cuda.memory_stats(index)
    except RuntimeError:
        return {}
    sources = {
        "allocated_mb": "allocated_bytes.all.current",
        "reserved_mb": "reserved_bytes.all.current",
        "max_reserved_mb": "reserved_bytes.all.peak",
    }
    readings = {name: stats[key] / _MIB for name, key in sources.items() if key in stats}
    if readings.get("reserved_mb") and "allocated_mb" in readings:
        used = readings["allocated_mb"] / readings["reserved_mb"]
        readings["memory_utilization_pct"] = 100 * used
    return readings


def _utilization_readings(handle: Any) -> dict[str, int]:
    import pynvml

    try:
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    except pynvml.NVMLError:
        return {}
    return {"sm_utilization_pct": rates.gpu, "memory_bandwidth_utilization_pct": rates.memory}
