"""A warning for a resumed loop whose data comes from an iterator that has started again."""

from __future__ import annotations

import dis
import inspect
import io
import logging
from collections.abc import Iterable, Iterator
from itertools import count, repeat
from types import FrameType, GeneratorType
from typing import Any

from .loop_variables import reaches, variables_of

_logger = logging.getLogger("trialyard")


class EarlierIterators:
    """The iterators that a resumed loop made before its epochs, and that start from the top."""

    def __init__(self, frame: FrameType, saved: Iterable[Any]) -> None:
        restored = set(map(id, saved))
        self._iterators = {
            id(each): each
            for each in variables_of(frame)
            if _is_data_iterator(each) and not reaches(each, restored, depth=3)
        }
        self._is_one_advanced = any(
            id(thing) in self._iterators for thing in _arguments_of_next(frame)
        )

    def warn_if_used(self, batches: Any) -> None:
        """``batches`` is what ``steps`` got. Given a range, the loop fetches its own."""
        is_direct = isinstance(batches, Iterator) and reaches(batches, set(self._iterators), 3)
        if is_direct or (self._iterators and (self._is_one_advanced or isinstance(batches, range))):
            self._iterators = {}
            _logger.warning(
                "Warning: this run was resumed, but its data comes from an iterator that was made "
                "before its steps and has started again, so it trains on its first batches twice. "
                "Pass a loader to run.steps(), or put one that has a state_dict, such as "
                "torchdata's StatefulDataLoader, in checkpoint=."
            )


def _arguments_of_next(frame: FrameType) -> Iterator[Any]:
    """The variables to which the code below the frame's present line applies ``next``."""
    later = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
    loads = [i.argval for i in later if i.opname.startswith("LOAD_")]
    variables = {**frame.f_globals, **frame.f_locals}
    for function, name, attribute in zip(loads, loads[1:], loads[2:], strict=False):
        if function == "next" and isinstance(name, str):
            thing = variables.get(name)
            yield getattr(thing, "__dict__", {}).get(attribute) if name == "self" else thing


def _is_data_iterator(thing: Any) -> bool:
    if isinstance(thing, GeneratorType):
        is_over = inspect.getgeneratorstate(thing) in (inspect.GEN_CLOSED, inspect.GEN_RUNNING)
        return not is_over and thing.__name__ not in ("parameters", "named_parameters", "split")
    return isinstance(thing, Iterator) and not isinstance(thing, io.IOBase | count | repeat)
