"""Telling apart the errors that need more than a traceback."""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Iterator

# By name and message, so that a worker whose objective needs no torch never imports it.
_OUT_OF_MEMORY = re.compile(
    r"(cuda|cuda error:|cuda driver error:|hip|hip error:|xpu|mps backend) out of memory"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|std::bad_alloc"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_(\w+_)?ALLOC(ATION)?_FAILED|CUFFT_ALLOC_FAILED",
    re.IGNORECASE,
)
_STICKY = re.compile(
    r"(CUDA|HIP)( driver)? error|device-side assert|illegal memory access"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)"
    r"|NCCL error"
)


def is_pruning(error: BaseException) -> bool:
    optuna = sys.modules.get("optuna")
    return optuna is not None and isinstance(error, optuna.TrialPruned)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device ran out of memory, in ``error`` or in what led to it."""
    return any(
        isinstance(reporter, MemoryError)
        or _is_a(reporter, "OutOfMemoryError")
        or (isinstance(reporter, OSError) and reporter.errno == errno.ENOMEM)
        or (isinstance(reporter, RuntimeError) and _OUT_OF_MEMORY.search(_message(reporter)))
        for reporter in _chain(error)
    )


def corrupts_cuda_context(error: BaseException) -> bool:
    """Whether CUDA may refuse all further work in this process."""
    return any(
        _is_a(reporter, "AcceleratorError")
        or (isinstance(reporter, RuntimeError) and _STICKY.search(_message(reporter)))
        for reporter in _chain(error)
    )


def _is_a(error: BaseException, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _message(error: BaseException) -> str:
    return " ".join(part for part in error.args if isinstance(part, str))


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        reporter = pending.pop()
        if reporter is None or id(reporter) in seen:
            continue
        seen.add(id(reporter))
        yield reporter
        pending.append(
            reporter.__cause__ if reporter.__suppress_context__ else reporter.__context__
        )
        if isinstance(reporter, BaseExceptionGroup):
            pending.extend(reporter.exceptions)
