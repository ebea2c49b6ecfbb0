"""Tries the one device that this process is given. Only ``doctor`` runs this."""

from __future__ import annotations

import json
import sys

from .checks import Level

_LITTLE_FREE = 0.1


def probe(name: str) -> tuple[Level, str]:
    import torch

    if name == "cpu":
        where = "Apple's GPU" if torch.backends.mps.is_available() else "the CPU"
        return Level.OK, f"No NVIDIA or AMD GPU is visible, so trials train on {where}."

    from ..gpus import gpu_problem

    if problem := gpu_problem(torch, starts_cuda=True):
        return Level.FAILURE, f"{name}: {problem}"
    try:
        matrix = torch.ones(8, 8, device="cuda")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        sys.exit(str(error).splitlines()[0])
    free, total = torch.cuda.mem_get_info()
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    facts = f"{name}: {torch.cuda.get_device_name()}, {memory}."
    if free < _LITTLE_FREE * total:
        return Level.WARNING, f"{facts} End what is using it, or leave it out with --gpus."
    return Level.OK, facts


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1])))
