"""How a run or a trial ends, and which errors mean that memory ran out or CUDA is unusable."""

from __future__ import annotations

import errno
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..observers.formatting import escape_controls
from ..storage.attrs import Outcome

MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class RunResult:
    outcome: Outcome
    reason: str | None = None
    values: list[float] | None = None
    """Only a trial that has them is complete."""

    @property
    def failed(self) -> bool:
        return self.outcome in (Outcome.ERROR, Outcome.OOM)


class BadResult(Exception):
    """It fails a trial with its message alone, as for a returned value that is no number."""


class Refusal(BadResult, ValueError):
    """Every trial would meet this mistake, so the run ends here, with status 2.

    The message gives the cause and the remedy, and no traceback is shown.
    """


def result_after(so_far: RunResult | None, error: BaseException | None) -> RunResult:
    """For a run or an objective that ends with ``error``, or without one."""
    if error is None:
        ended_early = so_far and so_far.outcome in (Outcome.PLATEAU, Outcome.DIVERGED)
        return so_far if so_far and ended_early else RunResult(Outcome.FINISHED)
    if is_pruning(error):
        reason = one_line(str(error)) or "The objective raised TrialPruned."
        if so_far and so_far.outcome is Outcome.DIVERGED:
            return RunResult(Outcome.DIVERGED, so_far.reason or reason)
        return RunResult(Outcome.PRUNED, reason)
    if isinstance(error, BadResult):
        reason = str(error)
    elif isinstance(error, SystemExit):
        reason = f"The objective called sys.exit({error.code!r})."
    else:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    return RunResult(Outcome.OOM if is_out_of_memory(error) else Outcome.ERROR, one_line(reason))


def result_with(values: list[float], so_far: RunResult | None) -> RunResult:
    """For an objective that returned these values.

    No report stands in for a NaN: it may be one fold's, which does not compare with a mean.
    """
    if not any(map(math.isnan, values)):
        return replace(result_after(so_far, None), reason=None, values=values)
    return RunResult(Outcome.DIVERGED, "The objective returned NaN.")


def checked_values(result: Any, objectives: int) -> list[float]:
    """NaN passes: it is divergence, not a fault."""
    if getattr(result, "ndim", 0) == 1:
        result = result.tolist()
    parts = result if isinstance(result, Sequence) and not isinstance(result, str) else [result]
    try:
        values = [float(part.detach() if hasattr(part, "detach") else part) for part in parts]
    except (TypeError, ValueError, RuntimeError):
        raise BadResult(
            f"The objective returned {result!r:.80}. Return a number, as in `return fit(...)`."
        ) from None
    if len(values) != objectives:
        raise BadResult(
            f"The objective returned {len(values)} value(s), and the study has {objectives} "
            "direction(s). Give one --direction for each value."
        )
    return values


def one_line(text: str) -> str:
    from ..storage.secrets import mask

    words = text[: 20 * MAX_REASON_LENGTH].split()
    return escape_controls(mask(" ".join(words)))[:MAX_REASON_LENGTH]


# By name and message, so that a worker whose objective needs no torch never imports it.
_OUT_OF_MEMORY = re.compile(
    r"(cuda|cuda error:|cuda driver error:|hip|hip error:|xpu|mps backend) out of memory"
    r"|Triton Error \[\w+\]:.{0,20}out of memory|(Cuda|HIP) failure (2 )?'out of memory'"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|std::bad_alloc"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_(\w+_)?ALLOC(ATION)?_FAILED|CUFFT_ALLOC_FAILED",
    re.IGNORECASE,
)
_STICKY = re.compile(
    r"(CUDA|HIP)( driver)? error|device-side assert|illegal memory access"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR|NOT_INITIALIZED)"
    r"|NCCL error|Triton Error \[(CUDA|HIP)\]"
)


def is_pruning(error: BaseException) -> bool:
    optuna = sys.modules.get("optuna")
    return optuna is not None and isinstance(error, optuna.TrialPruned)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device ran out of memory, in ``error`` or in what led to it."""
    return any(
        isinstance(each, MemoryError)
        or _is_a(each, "OutOfMemoryError")
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError) and _OUT_OF_MEMORY.search(_message(each)))
        for each in _chain(error)
    )


def corrupts_cuda_context(error: BaseException) -> bool:
    """Whether CUDA may refuse all further work in this process."""
    return any(
        _is_a(each, "AcceleratorError")
        or (isinstance(each, RuntimeError) and _STICKY.search(_message(each)))
        for each in _chain(error)
    )


def _is_a(error: BaseException, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _message(error: BaseException) -> str:
    return " ".join(part for part in error.args if isinstance(part, str))


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        pending.append(each.__cause__ if each.__suppress_context__ else each.__context__)
        if isinstance(each, BaseExceptionGroup):
            pending.extend(each.exceptions)
