"""GPUs: finding them, giving them to workers, checking that torch can use them, and retiring them.

Finding them and giving them out never starts CUDA, so the runner can still fork afterwards.
"""

import gc
import math
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import psutil

from ..trials.batches import default_device
from ..trials.result import Refusal
from .errors import UsageError
from .study.config import RunnerConfig
from .worker.messages import DeviceInUse, expected_limit

T = TypeVar("T")

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
CUDA, HIP, ROCR = VARIABLES
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_RENDER_DEVICES = Path("/dev/dri")
_TOKEN = re.compile(r"[0-9]+|(GPU|MIG)-[0-9A-Za-z/-]+")
# Unlike having no token, this one also hides a GPU that we have not found.
_HIDE_ALL = ""
_OTHER_BUILD = "Install another build of torch"
_FEWEST_FAILURES = 3
_BY_CHANCE = 0.001


def visibility_variable() -> str:
    """The one through which GPUs are dealt out here.

    On AMD, ROCR's filters first. HIP's then counts within what is left, and so does CUDA's,
    unless HIP's is set. We narrow the last filter that the user or Slurm has set.
    """
    is_set = [name for name in (HIP, CUDA, ROCR) if name in os.environ]
    amd = is_set[0] if is_set else ROCR if _amd_gpus() else CUDA
    return CUDA if amd == CUDA or _nvidia_gpus() else amd


def _ask_nvml(question: Callable[[Any], T]) -> T | None:
    """``question`` gets ``pynvml``. Without NVIDIA's driver there is no answer."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    return None


def _nvidia_gpus() -> dict[str, str]:
    """The token of each GPU that the driver lists, with its UUID."""
    found: dict[str, str] = {}

    def find(nvml: Any) -> None:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                # CUDA numbers only the whole GPUs that it can open, and NVML numbers all.
                token = str(index) if list(found) == list(map(str, range(index))) else uuid
                found.update({each: each for each in _instances(nvml, handle)} or {token: uuid})

    _ask_nvml(find)
    return found


def _instances(nvml: Any, handle: Any) -> Iterator[str]:
    """A partitioned GPU can be used only through its MIG instances."""
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                yield nvml.nvmlDeviceGetUUID(instance)


def _amd_gpus() -> dict[str, str]:
    """Likewise. They count only under a ROCm torch, since many CPUs have one built in."""
    uuids = []
    with suppress(OSError, ValueError, KeyError):
        for node in sorted(_AMD_NODES.iterdir(), key=lambda path: int(path.name)):  # As ROCR does.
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


def choose_gpus(flag: str | None) -> list[str]:
    """A value of ``CUDA_VISIBLE_DEVICES``, or AMD's kin, for each GPU to use, given ``--gpus``.

    With no GPU in sight the list is empty. Where GPUs must be hidden, as for ``none``, it holds the
    empty token alone. So the default number of workers is ``len(gpus) or 1``.
    """
    if flag and flag.strip().lower() == "none":
        return [_HIDE_ALL]
    if (inherited := os.environ.get(visibility_variable())) is None:
        visible = _nvidia_gpus() or _amd_gpus()
    else:
        visible = {token: token for token in _parse(inherited)}
    if flag is None:
        return _allocated(list(visible)) if inherited is None else list(visible)
    asked = [entry.strip() for entry in flag.split(",")]
    if not all(map(_TOKEN.fullmatch, asked)):
        raise UsageError(
            f"--gpus {flag!r} is not a list of GPUs. "
            "Give their numbers, as in --gpus 0,2, or their UUIDs, or --gpus none."
        )
    chosen = [_find(entry, visible, inherited) for entry in asked]
    if len(set(chosen)) < len(chosen):
        raise UsageError(
            f"--gpus {flag} names a GPU twice. Name each once; to share them, raise --workers."
        )
    return chosen


def gpu_sets(gpus: list[str], options: RunnerConfig) -> list[str]:
    """A value of that variable for each trial that fits. No two share a GPU."""
    ranks, asked = options.nproc_per_trial, options.gpus_per_trial
    size, count = ranks if asked is None else asked, len(list(filter(None, gpus)))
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
    sets = [",".join(gpus[at : at + size]) for at in range(0, count - size + 1, size)]
    if size > 1 and any("MIG-" in each for each in sets):
        raise UsageError(
            f"A trial is to use {size} GPUs, but a process can see only one MIG instance. Give "
            "each trial one, or choose whole GPUs with --gpus."
        )
    return sets or gpus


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
    tokens = list(takewhile(_TOKEN.fullmatch, map(str.strip, visible.split(","))))
    return tokens if len(set(tokens)) == len(tokens) else []


def _allocated(installed: list[str]) -> list[str]:
    """Where Slurm hides no devices, NVML also lists those that belong to other jobs."""
    if not installed or "SLURM_JOB_ID" not in os.environ:
        return installed
    # These count over the whole node. Where Slurm does hide devices, they may not be our numbers.
    named = (os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")).split(",")
    count = _count_from_env("SLURM_GPUS_ON_NODE") or len(list(filter(None, named)))
    if count < len(installed) and set(named) <= set(installed):
        return named
    return installed[:count] or [_HIDE_ALL]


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


def usable_cpus() -> int:
    """The fewest that the affinity mask, the cgroup's quota and Slurm's allocation allow."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    slurm = _count_from_env("SLURM_CPUS_PER_TASK") or _count_from_env("SLURM_CPUS_ON_NODE")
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


def _count_from_env(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def release_gpu_memory() -> None:
    """Between trials. torch would keep the largest one's, which workers on the same GPU need."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        gc.collect()
        with suppress(RuntimeError):  # After a device's error, the trial says so itself.
            cuda.empty_cache()


class GpuCheck:
    """Refuses to let a worker train on the CPU in place of its GPU.

    It waits for the script to import torch, and to train with it, which may never happen.
    """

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
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            def refuse(*_: object) -> None:
                raise Refusal(f"torch can't use the GPU. {problem} --gpus none trains on the CPU.")

            register_optimizer_step_pre_hook(refuse)


def gpu_problem(torch: Any, *, starts_cuda: bool) -> str | None:
    """The likely cause and its remedy.

    Without ``starts_cuda`` it only goes by versions and the driver's list. Starting CUDA settles
    the question, but a child that the script forks afterwards can no longer use it.
    """
    name, cuda, hip = f"torch {torch.__version__}", torch.version.cuda, torch.version.hip
    if not (cuda or hip):
        return f"{name} was built without CUDA or ROCm. {_OTHER_BUILD}."
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_seen = torch.cuda.is_available() if starts_cuda else torch.cuda.device_count() > 0
        if is_seen and starts_cuda:
            return _missing_kernels(torch, name) if cuda else None
    if cuda and visibility_variable() != CUDA:
        return f"{name} was built for CUDA, and the GPU is AMD's. {_OTHER_BUILD}, for ROCm."
    newest = cuda and _ask_nvml(lambda nvml: int(nvml.nvmlSystemGetCudaDriverVersion()))
    if newest and (major := newest // 1000) < int(cuda.partition(".")[0]):
        return (
            f"{name} needs CUDA {cuda}, and the driver runs up to {major}.{newest % 1000 // 10}. "
            f"Update the driver, or install a build for CUDA {major}."
        )
    if is_seen or any(os.environ.get(variable) in ("", "-1") for variable in VARIABLES):
        return None  # The script has hidden the GPU itself.
    said = "".join(f" It says: {' '.join(str(w.message).split()):.200}." for w in caught[:1])
    return (
        f"{name} finds no {'CUDA' if cuda else 'ROCm'} device.{said} "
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
            f"{name} has no CUDA kernels for a GPU of compute capability {major}.{minor}. "
            f"{_OTHER_BUILD}, for {'an older' if is_old else 'a newer'} CUDA."
        )
    return None


class GpuHealth:
    """Tells a GPU on which every trial fails from a script or search space that fails anywhere.

    Errors that the script expects, by naming them in ``catch``, are tallied apart.
    """

    def __init__(self, devices: Iterable[str], limit: int) -> None:
        self._successes, self._limit = dict.fromkeys(devices, 0), limit
        # By device, and by whether they were expected: all, and those since its last success.
        self._failures = Counter[tuple[str, bool]]()
        self._in_a_row = defaultdict[tuple[str, bool], list[int]](list)

    def succeeded(self, device: str) -> None:
        if device in self._successes:
            self._successes[device] += 1
            self._in_a_row[device, False], self._in_a_row[device, True] = [], []

    def failed(
        self, device: str, trial: int, *, expected: bool = False, would_stop: bool = False
    ) -> list[int]:
        """If that device is now to be taken out of use, returns the trials that it has failed.

        ``would_stop`` says that the study otherwise ends here, for ``--max-failures``.
        """
        self._failures[device, expected] += 1
        (trials := self._in_a_row[device, expected]).append(trial)
        others, count = self._successes.keys() - {device}, len(trials)
        if count < _FEWEST_FAILURES or all(self._in_a_row[other, expected] for other in others):
            return []
        failures = sum(self._failures[other, expected] for other in others)
        successes = sum(self._successes[other] for other in others)
        if expected:
            # Such an error may be very common, which a few trials elsewhere cannot rule out. So
            # each failure in a row makes the next one less of a surprise.
            rates = ((failures + n + 1) / (failures + successes + n + 2) for n in range(count))
            chance, limit = math.prod(rates), expected_limit(self._limit)
        else:
            chance, limit = ((failures + 1) / (failures + successes + 2)) ** count, self._limit
        if would_stop or count >= limit or (chance < _BY_CHANCE and not self._successes[device]):
            del self._successes[device]
            return trials
        return []
