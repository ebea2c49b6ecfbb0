"""Which GPU and how many CPU threads each worker gets. Nothing here touches CUDA or torch."""

from __future__ import annotations

import os
import re

import psutil

from ..cpus import count_from_env, usable_cpus
from ..errors import UsageError
from ..study.run_options import RunOptions
from .gpu_discovery import CUDA, HIP, installed_gpus, visibility_variable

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


def gpu_sets(gpus: list[str], options: RunOptions) -> list[str]:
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
