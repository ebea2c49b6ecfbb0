"""Reading and writing the variables of the functions that hold a user's loop.

This is all that depends on how a version of CPython keeps its frames. It needs only the standard
library, so that its tests run on any interpreter.
"""

from __future__ import annotations

import ast
import ctypes
import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from ..syntax import nodes_of_file

RUN_TRIAL = "trialyard.hpo.worker.run_trial"
"""The module that calls the objective."""
_NEVER_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RERAISE")
_SET_UP_A_LOOP = ("GET_ITER", "SWAP", "EXTENDED_ARG")
_SEE_ALL_VARIABLES = {"locals", "vars", "eval", "exec"}


def loop_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the frame that iterates outwards, through any iterators that wrap the iteration."""
    while frame:
        if frame.f_code.co_name != "__next__":
            yield frame
        frame = frame.f_back if is_iterator(frame) else None


def frames_of_trial(is_users: Callable[[Mapping[str, Any]], bool]) -> Iterator[FrameType]:
    """The user's own, from the innermost to the objective's."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and frame.f_globals.get("__name__") != RUN_TRIAL:
        if is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


def calls_leading_here(is_users: Callable[[Mapping[str, Any]], bool]) -> list[tuple[str, int]]:
    """The function that each of a trial's frames calls, and how often it has named that by then.

    This tells one call in the code from another, and stays the same after most edits.
    """
    found, inner = [], sys._getframe()  # noqa: SLF001
    while (frame := inner.f_back) and frame.f_globals.get("__name__") != RUN_TRIAL:
        if is_users(frame.f_globals):
            name = inner.f_code.co_name
            found.append((name, _mentions(frame.f_code, name, frame.f_lasti)))
        inner = frame
    return found


@lru_cache(maxsize=256)
def _mentions(code: CodeType, name: str, end: int) -> int:
    return sum(step.argval == name and step.offset < end for step in dis.get_instructions(code))


def is_iterator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def read(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = dict(own)
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # Only the frame, `own` and this call hold it, unless the user has it from `locals()`.
    if is_copy and sys.getrefcount(own) <= 3 and own.keys() <= _own_names(frame.f_code):
        own.clear()  # It would keep the last batch alive, and a model that the user deletes.
    return variables


def write(frame: FrameType, variables: Mapping[str, Any]) -> None:
    own = frame.f_locals
    for name, value in variables.items():
        own[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        del own
        read(frame)


@lru_cache(maxsize=256)
def live_names(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that the code may read from this offset on, before it assigns them.

    The others, such as the last step's batch, cannot affect what follows.
    """
    names = _own_names(code)
    # Other functions can read a closure's variables, and those of a module, at any time.
    live = {*code.co_cellvars, *code.co_freevars}
    if not code.co_flags & inspect.CO_OPTIMIZED:
        names = set(code.co_names)
        live = {name for inner in code.co_consts for name in names_in(inner)}
    if _SEE_ALL_VARIABLES & set(code.co_names):
        return frozenset(names)
    steps = list(dis.get_instructions(code))
    following = _successors(code, steps)
    # For each instruction, the variables that can get there without being assigned.
    arriving: dict[int, set[str]] = {}
    pending = [(max(i for i, step in enumerate(steps) if step.offset <= offset), names)]
    while pending:
        index, unassigned = pending.pop()
        unassigned = unassigned - arriving.setdefault(index, set())
        arriving[index] |= unassigned
        for action, name in _accesses(steps[index]):
            if action == "STORE":
                unassigned.discard(name)
            elif name in unassigned:
                live.add(name)
        pending += [(each, unassigned) for each in following[index] if unassigned]
    return frozenset(live & names)


def _own_names(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def names_in(code: object) -> list[str]:
    """The globals and attributes that code names, with the functions inside it."""
    if not isinstance(code, CodeType):
        return []
    return [*code.co_names, *(name for inner in code.co_consts for name in names_in(inner))]


def ends_alike(code: CodeType, line: int) -> bool:
    """Whether the ``for`` loop on this line is followed by the same code however it is left."""
    loop = _loop_at(code, line)
    return bool(loop and not loop.orelse and ast.Return not in map(type, ast.walk(loop)))


@lru_cache(maxsize=256)
def hidden_state(code: CodeType, offset: int) -> str | None:
    """For code that waits here for a run's next epoch or step: what it holds beside its variables.

    That lies on the interpreter's stack or in a function of C, and so is out of reach. The answer
    tells the user so, with the edit that helps.
    """
    *earlier, step = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if step.opname == "FOR_ITER":
        if counter := _counter_around(code, step.positions and step.positions.lineno):
            return (
                f"The count of {counter}() around the loop can't be saved. Use the epoch's "
                f"number, or put {counter}() inside run.steps()."
            )
        head = (e for e in reversed(earlier) if e.opname not in _SET_UP_A_LOOP and e.argval != ".0")
        if next(head).opname not in ("BUILD_LIST", "BUILD_SET", "BUILD_MAP"):
            return None
    elif "CALL" not in step.opname or any(
        each.argval == "next" and _start_of(each) == _start_of(step) for each in earlier
    ):
        return None
    return (
        "What a comprehension, or a function such as sum(), collects from the loop can't be "
        "saved. Write the loop as a `for` statement."
    )


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _counter_around(code: CodeType, line: int | None) -> str | None:
    """``enumerate`` or ``zip``, if the ``for`` loop on this line takes its items through one."""
    if not ({"enumerate", "zip"} & set(code.co_names) and (loop := _loop_at(code, line or 0))):
        return None
    bound = [
        (target, node.value if isinstance(node, ast.Assign) else node.context_expr)
        for node in nodes_of_file(code.co_filename)
        if isinstance(node, ast.Assign | ast.withitem)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.optional_vars])
        if isinstance(target, ast.Name) and code.co_firstlineno <= target.lineno <= loop.lineno
    ]
    sources = [loop.iter]
    for node in sources:  # It grows on the way.
        if isinstance(node, ast.Name):
            values = (value for name, value in bound if name.id == node.id)
            earlier = (value for value in values if (value.end_lineno or 0) < node.lineno)
            sources += sorted(earlier, key=lambda value: value.lineno)[-1:]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) != "steps":
            if (called := getattr(node.func, "id", None)) in ("enumerate", "zip"):
                return str(called)
            sources += node.args
    return None


@lru_cache(maxsize=256)
def _loop_at(code: CodeType, line: int) -> ast.For | None:
    loops = (node for node in nodes_of_file(code.co_filename) if isinstance(node, ast.For))
    return next((n for n in loops if n.lineno <= line <= (n.iter.end_lineno or 0)), None)


def _accesses(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Since 3.13, one instruction can make two, as ``STORE_FAST_LOAD_FAST`` does."""
    words = step.opname.split("_")
    if "FAST" in words or words[-1] == "NAME":
        actions = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        yield from zip(actions, names, strict=False)


def _successors(code: CodeType, steps: list[dis.Instruction]) -> list[list[int]]:
    index_of = {step.offset: index for index, step in enumerate(steps)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    following = []
    for step, after in zip(steps, [*steps[1:], None], strict=True):
        offsets = [each.target for each in handlers if each.start <= step.offset < each.end]
        if step.opcode in dis.hasjrel:
            offsets.append(step.argval)
        if after and not step.opname.startswith((*_NEVER_FALL_THROUGH, "RAISE_VARARGS")):
            offsets.append(after.offset)
        following.append([index_of[offset] for offset in offsets])
    return following
