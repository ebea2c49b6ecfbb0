"""Saying why a command's trial has failed."""

import re
import signal

from ...observers.formatting import escape_controls
from ...storage.secrets import mask
from ..result import MAX_REASON_LENGTH, BadResult, Refusal, is_out_of_memory
from .program import visible

_LINES_SHOWN = 8
_LINES_JUDGED = 20
_EXCEPTION = re.compile(r"(\[\w+\]: )?[\w.]*(Error|Exception)(:|$)")
# These only say that a child has failed.
_WRAPPERS = ("ChildFailedError", "CalledProcessError")
_NOT_FOUND = re.compile(r"no such file|not ?found|not exist|cannot open", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|cannot allocate (memory|vector)|RESOURCE_?EXHAUSTED|oom.kill",
    re.IGNORECASE,
)


class CommandFailed(BadResult):
    """The program failed, or gave no value. The message says it all, so no traceback is shown."""


class CommandOutOfMemory(CommandFailed, MemoryError):
    """The program failed, and said that it had run out of memory."""


class EveryTrialWouldFail(CommandFailed, Refusal):
    """So the runner starts no other."""


class WrongMonitor(CommandFailed):
    """The program ended well, and never gave the metric, or gave two of that name."""


def one_command_for_all_ranks(ranks: int) -> str:
    return (
        "Each rank would run the whole command. Have the command start its own ranks, as torchrun "
        f"does, and pass --gpus-per-trial {ranks} in place of --nproc-per-trial."
    )


def ambiguous(
    problem: str, line: str, remedy: str, kind: type[CommandFailed] = CommandFailed
) -> CommandFailed:
    shown = escape_controls(mask(" ".join(line[:2000].split())))
    return kind(f"{problem} {remedy} The line is: {shown:.200}")


def exited(status: int, tail: str, ran_in_dir: bool) -> CommandFailed:
    lines = _lines(tail)
    raised = [
        index
        for index, line in enumerate(lines)
        if _EXCEPTION.match(line) and not any(name in line for name in _WRAPPERS)
    ]
    # From the last exception on: the program may have recovered from an earlier one.
    cause = lines[raised[-1] :] if raised else lines[-_LINES_JUDGED:]
    said = "\n".join(cause)
    is_oom = _OUT_OF_MEMORY.search(said) or is_out_of_memory(RuntimeError(said))
    message = f"The command {_describe(status)}."
    if ran_in_dir and _NOT_FOUND.search(said):
        message += " It ran in {dir}: add what it reads to inputs."
    if raised and any(name in said for name in _WRAPPERS):
        lines = lines[: raised[-1] + 1]
    return (CommandOutOfMemory if is_oom else CommandFailed)(_with_end(message, lines))


def nothing_reported(why: str, tail: str) -> CommandFailed:
    return WrongMonitor(_with_end(why, _lines(tail)))


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which the kernel also sends when memory runs short"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _lines(tail: str) -> list[str]:
    lines = (visible(line).strip()[:2000] for line in tail.split("\n"))
    return [mask(line) for line in lines if line]


def _with_end(message: str, lines: list[str]) -> str:
    """With as many of the last lines as a trial's reason has room for."""
    if not lines:
        return f"{message} It printed nothing."
    message += " Its output ends:"
    room = MAX_REASON_LENGTH - len(message)
    shown: list[str] = []
    for line in reversed(lines[-_LINES_SHOWN:]):
        line = escape_controls(line.expandtabs(1))
        room -= len(line) + 1
        if shown and room < 0:
            break
        shown.insert(0, line)
    return "\n  ".join([message, *shown])
