"""Finding NVIDIA's and AMD's GPUs, and the variable that says which of them a process sees."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

CUDA, HIP, ROCR = VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
)
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_RENDER_DEVICES = Path("/dev/dri")


def visibility_variable() -> str:
    """The one through which GPUs are dealt out here.

    On AMD, ROCR's filters first. HIP's then counts within what is left, and so does CUDA's,
    unless HIP's is set. We narrow the last filter that the user or Slurm has set.
    """
    is_set = [name for name in (HIP, CUDA, ROCR) if name in os.environ]
    amd = is_set[0] if is_set else ROCR if _amd_gpus() else CUDA
    return CUDA if amd == CUDA or _nvidia_gpus() else amd


def installed_gpus() -> dict[str, str]:
    """The token of each GPU that a driver lists, with its UUID."""
    return _nvidia_gpus() or _amd_gpus()


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver runs."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            major, rest = divmod(int(pynvml.nvmlSystemGetCudaDriverVersion()), 1000)
            return major, rest // 10
        finally:
            pynvml.nvmlShutdown()
    return None


def _amd_gpus() -> dict[str, str]:
    """In ROCR's order. They count only under a ROCm torch, since many CPUs have one built in."""
    uuids = []
    with suppress(OSError, ValueError, KeyError):
        for node in sorted(_AMD_NODES.iterdir(), key=lambda path: int(path.name)):
            with suppress(OSError):  # It belongs to another job.
                facts = dict(map(str.split, (node / "properties").read_text().splitlines()))
                device = _RENDER_DEVICES / f"renderD{facts['drm_render_minor']}"
                if int(facts["simd_count"]) and os.access(device, os.R_OK | os.W_OK):
                    uuids.append(f"GPU-{int(facts.get('unique_id', 0)):016x}")
    return {str(i): uuid for i, uuid in enumerate(uuids)} if uuids and _torch_has_rocm() else {}


def _torch_has_rocm() -> bool:
    """Without importing torch."""
    spec = find_spec("torch")
    with suppress(OSError):
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        return any(line.startswith("hip") and "None" not in line for line in text.splitlines())
    return False


def _nvidia_gpus() -> dict[str, str]:
    import pynvml

    found: dict[str, str] = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    found |= _instances(handle) or {str(index): pynvml.nvmlDeviceGetUUID(handle)}
        finally:
            pynvml.nvmlShutdown()
    return found


def _instances(handle: Any) -> dict[str, str]:
    """A partitioned GPU can be used only through its MIG instances."""
    import pynvml

    uuids = []
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                uuids.append(pynvml.nvmlDeviceGetUUID(instance))
    return {uuid: uuid for uuid in uuids}
