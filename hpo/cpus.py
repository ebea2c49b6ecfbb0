"""How many CPUs this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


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
