"""Finding NVIDIA's and AMD's GPUs, and the variable that says which of them a process sees."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from .errors import UsageError
from .study.config import RunnerConfig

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


# Which GPU and how many CPU threads each worker gets. Nothing here touches CUDA or torch.


_TOKEN = re.compile(r"[0-9]+|(GPU|MIG)-[0-9A-Za-z/-]+")
# Unlike having no token, this one also hides a GPU that we have not found.
_HIDE_ALL = ""


def choose_gpus(flag: str | None) -> list[str]:
    """A value of ``CUDA_VISIBLE_DEVICES``, or AMD's kin, for each GPU to use, given ``--gpus``.

    With no GPU in sight the list is empty. Where GPUs must be hidden, as for ``none``, it holds the
    empty token alone. So the default number of workers is ``len(gpus) or 1``.
    """
    word = None if flag is None else flag.strip().lower()
    if word == "none":
        return [_HIDE_ALL]
    inherited = os.environ.get(visibility_variable())
    if flag is None:
        return _allocated(list(installed_gpus())) if inherited is None else _parse(inherited)
    asked = [entry.strip() for entry in flag.split(",")]
    if not all(map(_TOKEN.fullmatch, asked)):
        raise UsageError(
            f"--gpus {flag!r} is not a list of GPUs. "
            "Give their numbers, as in --gpus 0,2, or their UUIDs, or --gpus none."
        )
    visible = (
        installed_gpus() if inherited is None else {token: token for token in _parse(inherited)}
    )
    chosen = [_find(entry, visible, inherited) for entry in asked]
    if len(set(chosen)) < len(chosen):
        raise UsageError(
            f"--gpus {flag} names a GPU twice. Name each once; to share them, raise --workers."
        )
    return chosen


def gpu_sets(gpus: list[str], options: RunnerConfig) -> list[str]:
    """A value of that variable for each trial that fits. No two share a GPU."""
    ranks, asked, count = (
        options.nproc_per_trial,
        options.gpus_per_trial,
        len(list(filter(None, gpus))),
    )
    size = ranks if asked is None else asked
    if asked == 0:
        return [_HIDE_ALL]
    if size < ranks:
        raise UsageError(
            f"Each of the {ranks} processes needs its own GPU, and --gpus-per-trial is {size}. "
            f"Make it {ranks} or more, or 0 to train on the CPU."
        )
    if size > count and (count or asked):
        flag = "--gpus-per-trial" if asked else "--nproc-per-trial"
        raise UsageError(
            f"{flag} {size} needs {size} GPU(s) for a trial, and this runner has {count}. "
            "Ask for fewer, or give it more with --gpus. --gpus none trains on the CPU."
        )
    return [",".join(gpus[at : at + size]) for at in range(0, count - size + 1, size)] or gpus


def worker_environment(slot: int, workers: int, gpus: list[str], ranks: int = 1) -> dict[str, str]:
    """The variables to add for the worker in this slot, which counts from 0."""
    added, variable = {}, visibility_variable() if gpus else CUDA
    if gpus:
        added[variable] = gpus[slot % len(gpus)]
    if variable == HIP:
        added[CUDA] = added[HIP]  # Some libraries insist that the two agree.
    if variable != CUDA and not any(gpus):
        added |= {CUDA: _HIDE_ALL, HIP: "-1"}  # HIP may take an empty value for none at all.
    if any(gpus) and variable == CUDA and CUDA not in os.environ:
        # These numbers are NVML's. Left alone, CUDA would put the fastest GPU first.
        added["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    # torch, MKL and OpenBLAS all follow this one, unless the user has set their own.
    if not os.environ.get("OMP_NUM_THREADS"):
        cpus = usable_cpus()
        cores = psutil.cpu_count(logical=False) or cpus
        added["OMP_NUM_THREADS"] = str(max(1, min(cpus, cores) // (workers * ranks)))
    return added


def device_name(slot: int, gpus: list[str], ranks: int = 1) -> str:
    token = gpus[slot % len(gpus)] if gpus else _HIDE_ALL
    if token == _HIDE_ALL:
        return "cpu" if ranks == 1 else f"{ranks}xcpu"
    if token.replace(",", "").isdecimal():
        return f"gpu{token}"
    return ",".join(each[: len("GPU-12345678")] for each in token.split(","))


def _parse(visible: str) -> list[str]:
    """Read the list as CUDA does: an invalid entry ends it, and a repeated one empties it."""
    tokens = []
    for entry in map(str.strip, visible.split(",")):
        if not _TOKEN.fullmatch(entry):
            break
        if entry in tokens:
            return []
        tokens.append(entry)
    return tokens


def _allocated(installed: list[str]) -> list[str]:
    """Where Slurm hides no devices, NVML also lists those that belong to other jobs."""
    if not installed or "SLURM_JOB_ID" not in os.environ:
        return installed
    return installed[: count_from_env("SLURM_GPUS_ON_NODE")] or [_HIDE_ALL]


def _find(entry: str, visible: dict[str, str], inherited: str | None) -> str:
    tokens, variable = list(visible), visibility_variable()
    if entry.isdecimal():
        matches = tokens[int(entry) : int(entry) + 1]
    else:
        matches = [token for token, uuid in visible.items() if uuid.startswith(entry)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"--gpus {entry} fits {len(matches)} GPUs. Give more of the UUID.")
    if tokens:
        within = "" if inherited is None else f" within {variable}={inherited!r}"
        numbers = ", ".join(map(str, range(len(tokens))))
        raise UsageError(f"There is no GPU {entry}{within}. Give --gpus some of: {numbers}.")
    if inherited is not None:
        raise UsageError(
            f"--gpus asks for GPU {entry}, but {variable}={inherited!r} hides every GPU. "
            "Unset it, or drop --gpus."
        )
    raise UsageError(
        f"--gpus asks for GPU {entry}, but NVIDIA's driver is missing or reports no GPU. "
        f"Check nvidia-smi, or drop --gpus and name the devices in {variable}, which is trusted."
    )


# How many CPUs this process may use.


def usable_cpus() -> int:
    """The fewest that the affinity mask, the cgroup's quota and Slurm's allocation allow."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    slurm = count_from_env("SLURM_CPUS_PER_TASK") or count_from_env("SLURM_CPUS_ON_NODE")
    limits = [affinity, slurm, *_cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    return min((limit for limit in limits if limit), default=1)


def _cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The quota of this process's cgroup and of each above it, in CPUs, for cgroups v1 and v2."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own, *own.parents):
            # No quota is "max" in v2 and -1 in v1.
            with suppress(OSError, ValueError):
                texts = [(root / controllers / group / name).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def count_from_env(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
