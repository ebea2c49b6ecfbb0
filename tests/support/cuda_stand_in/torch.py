"""A stand-in for a CUDA build of torch, with just what doctor asks of it. CUDA_FAULT breaks it."""

import os
import signal
from types import SimpleNamespace

_fault = os.environ["CUDA_FAULT"]
__version__ = "2.13.0"
version = SimpleNamespace(cuda="13.0" if _fault == "old driver" else "12.4", hip=None)
cuda = SimpleNamespace(
    is_available=lambda: _fault not in ("old driver", "no device"),
    get_device_capability=lambda: {"old card": (7, 0), "new card": (12, 0)}.get(_fault, (9, 0)),
    get_arch_list=lambda: ["sm_75", "sm_90a"],
    get_device_name=lambda: "Stand-in",
    mem_get_info=lambda: ((1 if _fault == "full" else 70) << 30, 80 << 30),
)


def ones(*shape, device):
    import numpy

    if _fault == "broken":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nSearch for it.")
    if _fault == "hung":
        signal.pause()
    return numpy.ones(shape)
