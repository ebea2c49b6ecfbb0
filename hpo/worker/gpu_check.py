"""Whether this process's torch can use the GPU that it was given, and if not, why."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ...trials.batches import default_device
from ..devices import CUDA, VARIABLES, driver_cuda_version, visibility_variable
from .messages import DeviceInUse, Notice

_OTHER_BUILD = "Install another build of torch"


class GpuCheck:
    """A worker's. It waits for the script to import torch, which may never happen."""

    def __init__(self, has_gpu: bool, send: Callable[[object], None]) -> None:
        self._has_gpu, self._send = has_gpu, send
        self._looked: set[bool] = set()

    def look(self, *, has_run: bool) -> None:
        """``has_run``: ``fit`` or its kin was called, and so CUDA has been asked for already."""
        torch: Any = sys.modules.get("torch")
        if has_run in self._looked or not hasattr(torch, "cuda"):
            return
        self._looked.add(has_run)
        if has_run and default_device().type == "mps":
            self._send(DeviceInUse("mps"))
        elif self._has_gpu and (problem := gpu_problem(torch, starts_cuda=has_run)):
            self._send(Notice(f"Warning: torch can't use the GPU. {problem}"))
            if not (has_run and torch.cuda.is_available()):
                self._send(DeviceInUse("cpu"))
        elif self._has_gpu and has_run:
            self._send(DeviceInUse(None))


def gpu_problem(torch: Any, *, starts_cuda: bool) -> str | None:
    """The likely cause and its remedy.

    Without ``starts_cuda`` it only goes by versions and the driver's list. Starting CUDA settles
    the question, but a child that the script forks afterwards can no longer use it.
    """
    name, cuda, hip = f"torch {torch.__version__}", torch.version.cuda, torch.version.hip
    if not (cuda or hip):
        return (
            f"{name} was built without CUDA or ROCm, so trials train on the CPU. {_OTHER_BUILD}, "
            "or say --gpus none."
        )
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_seen = torch.cuda.is_available() if starts_cuda else torch.cuda.device_count() > 0
        if is_seen and starts_cuda:
            return _missing_kernels(torch, name) if cuda else None
    if cuda and visibility_variable() != CUDA:
        return f"{name} was built for CUDA, and the GPU is AMD's. {_OTHER_BUILD}, for ROCm."
    if cuda and (driver := driver_cuda_version()) and driver[0] < int(cuda.partition(".")[0]):
        return (
            f"{name} needs CUDA {cuda}, and the driver runs up to {driver[0]}.{driver[1]}, so "
            f"trials train on the CPU. Update the driver, or install a build for CUDA {driver[0]}."
        )
    if is_seen or any(os.environ.get(variable) in ("", "-1") for variable in VARIABLES):
        return None  # The script has hidden the GPU itself.
    said = "".join(f" It says: {' '.join(str(w.message).split()):.200}." for w in caught[:1])
    return (
        f"{name} finds no {'CUDA' if cuda else 'ROCm'} device, so trials train on the CPU.{said} "
        f"Check {'nvidia-smi' if cuda else 'rocm-smi'}, and that {visibility_variable()} names a "
        "GPU of this host."
    )


def _missing_kernels(torch: Any, name: str) -> str | None:
    major, minor = torch.cuda.get_device_capability()
    archs = torch.cuda.get_arch_list()
    built = [int("".join(filter(str.isdigit, arch))) for arch in archs]
    is_old = bool(built) and 10 * major + minor < min(built)
    # The driver can compile a "compute" architecture for any later GPU.
    is_new = bool(built) and major > max(built) // 10 and "compute" not in str(archs)
    if is_old or is_new:
        return (
            f"{name} has no CUDA kernels for a GPU of compute capability {major}.{minor}, so "
            f"trials will fail. {_OTHER_BUILD}, for {'an older' if is_old else 'a newer'} CUDA."
        )
    return None
