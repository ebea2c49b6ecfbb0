"""What a loop carries beside the objects in ``checkpoint=``: its variables, and all they reach.

A snapshot is taken as the loop starts, before any checkpoint is loaded. A checkpoint holds what has
changed since. The set-up of a resumed trial makes the same objects again, and the changes are put
into them. Only variables that the code can still read count, so the last batch is not saved. Under
the runner, what the loop does to the script's globals is saved too, as to a ``global step``.

The changes are pickled, and so they are signed with the study's key.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from ...storage.files import SIGNATURE_BYTES, signed, verified
from ..context import current_context
from ..introspection import is_a, is_users
from ..properties import environment_in, library_globals, torch_settings
from ..snapshot import Unsavable
from . import frames, own_files
from .clocks import ClockReadings
from .loop_snapshot import LoopSnapshot
from .store import CheckpointMismatch

Place = tuple[FrameType, int]
"""A frame, and the offset in its code at which it waits."""

_FRACTIONS = (float, np.floating)
_PARTS_OF_TRAINING = (
    ("torch.utils.data", "DataLoader", "Dataset", "Sampler"),
    ("torch.nn", "Module"),
)


class Variables:
    """One set of variables, from the start of a run to its end."""

    def __init__(self, beside: Variables | None = None, *, is_main: bool = False) -> None:
        """What is watched ``beside`` it is left out.

        Only the main set has the globals, the files, the clocks and the process's settings.
        """
        self._beside, self._is_main = beside, is_main
        self._context = context = current_context()
        self._secret = context.info.secret if context and context.info else b""
        self.snapshot: LoopSnapshot | None = None
        self._files: own_files.OwnFiles | None = None
        self._clocks: ClockReadings | None = None
        self._loop: list[Place] = []
        self.observers: Mapping[str, Any] = {}
        """Further roots: the user's observers that have no ``state_dict``."""
        # The frames' variables as attributes: those that last between epochs, and the others.
        self._carried, self._within_epoch = SimpleNamespace(), SimpleNamespace()
        self._start: Any = None
        self._numbers: dict[str, Any] = {}
        self._saved: Mapping[str, Any] | None = None
        self.earlier_state: dict[str, Any] | None = None
        """Saved in place of the present one, by a run that leaves some work half done."""

    def watch(
        self,
        roots: Mapping[str, Any],
        restored: Iterable[Any] = (),
        loop: FrameType | None = None,
    ) -> None:
        """Take the snapshot. ``restored`` has the objects whose ``state_dict`` is saved elsewhere.

        The variables of ``loop``, the frame that iterates over the epochs, are roots too.
        """
        found = list(frames.loop_frames(loop))
        # A progress bar's generator has nothing that matters. The loop itself may be a library's.
        found = [frame for frame in found if frame is found[-1] or is_users(frame.f_globals)]
        self._loop = [(frame, frame.f_lasti) for frame in found]
        named = {
            name: frame.f_globals[name]
            for frame in found
            for name in frames.names_in(frame.f_code)
            if name in frame.f_globals
        }
        # The models and data that the loop works on are its own, even if they are globals.
        parts = {n: v for n, v in named.items() if any(is_a(v, *k) for k in _PARTS_OF_TRAINING)}
        context, other = self._context, self._beside and self._beside.snapshot
        unsaved = [*(context.caches if context else ()), *(other.objects() if other else ())]
        objective = context.objective if context and self._is_main else None
        if self._is_main:
            parts |= {f"torch {n}": each for n, each in torch_settings().variables().items()}
            parts |= library_globals()
            for frame in found:
                parts |= environment_in(frame.f_code)
        with self._in_frames([]):
            own = {"": self._carried, " ": self._within_epoch, **parts, **roots, **self.observers}
            self.snapshot = LoopSnapshot(own, restored, named, unsaved, objective)
        if self._is_main:
            self._watch_files(found)
            self._clocks = ClockReadings(self.snapshot)
        self.expect(self._saved)

    def _watch_files(self, found: Sequence[FrameType]) -> None:
        assert self.snapshot
        values = [value for frame in found for value in frames.read(frame).values()]
        values += [each for each in self.snapshot.objects() if type(each) is np.memmap]
        record = self._context.files if self._context else None
        texts = self.snapshot.texts(frame.f_code for frame in found)
        self._files = own_files.OwnFiles(record, values, texts)

    def new_numbers(self) -> list[float]:
        """Those that the loop has put into its variables since the last call."""
        variables = (item for frame, _ in self._loop for item in frames.read(frame).items())
        before = self._numbers
        self._numbers = {name: v for name, v in variables if issubclass(type(v), _FRACTIONS)}
        # An epoch may score as the one before did, or only work out the same best so far again.
        return [
            float(number)
            for name, number in self._numbers.items()
            if before.get(name) is not number
            and (before.get(name) != number or not re.search("(?i)best|max|min|top", name))
        ]

    def mark_start(self) -> None:
        """Note the state from which a checkpoint within this epoch or pass will be replayed."""
        try:
            self._start = self.capture()
        except Unsavable as error:
            self._start = str(error)

    def forget_start(self) -> None:
        self._start = None

    def state_dict(self) -> dict[str, Any]:
        """Raises ``Unsavable``."""
        if isinstance(self._start, str):
            raise Unsavable(self._start)
        return self.earlier_state or {
            "now": self.capture(),
            "start": self._start,
            "call": self._context and len(self._context.runs),
            "set_up": self.snapshot and self.snapshot.set_up(),
            "files": self._files and self._files.state_dict(),
            "clocks": self._clocks and self._clocks.state_dict(),
        }

    def capture(self) -> Any:
        """The signed changes, as an array of bytes."""
        if self.snapshot is None:
            return None
        with self._in_frames(self._places_now(must_be_whole=True)):
            data = self.snapshot.capture()
        return np.frombuffer(signed(data, self._secret), np.uint8)

    def put_back(self, captured: Any) -> Callable[[], None]:
        """Returns a function that undoes it."""
        if captured is None or self.snapshot is None:
            return lambda: None
        with self._in_frames(self._places_now()):
            undo_objects = self.snapshot.put_back(captured[SIGNATURE_BYTES:].tobytes())

        def undo() -> None:
            with self._in_frames([]):
                undo_objects()

        return undo

    def expect(self, state: Mapping[str, Any] | None) -> None:
        """Take a checkpoint's state. It changes nothing, and may raise ``CheckpointMismatch``."""
        self._saved = None
        for captured in (state["now"], state["start"]) if state else ():
            try:
                if captured is not None and len(captured):
                    verified(captured.tobytes(), self._secret)
            except ValueError:
                raise CheckpointMismatch("its variables were not saved by this study") from None
        is_follower = self._context and self._context.ranks.rank
        if state and state["set_up"] and self.snapshot and not is_follower:
            self.snapshot.check_set_up(state["set_up"])
        if self._context and self._context.files:
            self._context.files.call = (state or {}).get("call") or len(self._context.runs)
        self._saved = state

    def load_start(self) -> Callable[[], None]:
        """Go to where the replay starts, or else to the checkpoint. Returns how to undo that."""
        if self._saved is None:
            return self.put_back(None)
        self._start = self._saved["start"]
        return self.put_back(self._saved["now"] if self._start is None else self._start)

    def load_now(self) -> None:
        """Go to the checkpoint itself, once the replay has come to it."""
        if self._saved and self._saved["now"] is not None and self.snapshot:
            with self._in_frames(inner := self._places_now()):
                put = self.snapshot.put_back_within_call if inner else self.snapshot.put_back
                put(self._saved["now"][SIGNATURE_BYTES:].tobytes())
        self.load_files_and_clocks()

    def load_files_and_clocks(self) -> None:
        """This can't be undone, so it waits until the checkpoint is known to fit."""
        if self._saved and self._files and self._clocks:
            self._files.load_state_dict(self._saved["files"] or {})
            self._clocks.load_state_dict(self._saved.get("clocks") or {})

    def close(self) -> None:
        """Give the user their own iterators back, and let go of all objects."""
        if self.snapshot:
            with self._in_frames([]):
                self.snapshot.close()
        self.snapshot = self._files = self._clocks = None
        self._loop, self.observers = [], {}

    def _places_now(self, *, must_be_whole: bool = False) -> list[Place]:
        """Where the loop's frames stand now, and those of the user's functions that they call.

        With ``must_be_whole``, it raises ``Unsavable`` if one holds more than its variables.
        """
        found: list[Place] = []
        inner = sys._getframe(1)  # noqa: SLF001
        while self._loop and (frame := inner.f_back):
            is_loop = frame is self._loop[-1][0]
            if is_loop or is_users(frame.f_globals):
                found.append((frame, frame.f_lasti))
                is_checked = must_be_whole and frames.is_iterator(inner)
                if is_checked and (reason := frames.hidden_state(frame.f_code, frame.f_lasti)):
                    raise Unsavable(reason)
            if is_loop:
                return found
            inner = frame
        return []  # The function with the loop has returned.

    @contextmanager
    def _in_frames(self, inner: Sequence[Place]) -> Iterator[None]:
        """In the block, two namespaces stand for the frames. Its changes are written back."""
        slots: dict[str, tuple[FrameType, str, dict[str, Any]]] = {}
        for places, space in ((self._loop, self._carried), (inner, self._within_epoch)):
            for frame, offset in places:
                where = "" if frame is self._loop[-1][0] else f" in {frame.f_code.co_name}"
                values = frames.read(frame)
                for name in sorted(frames.live_names(frame.f_code, offset)):
                    if name + where not in slots:
                        slots[name + where] = frame, name, vars(space)
                        if name in values:
                            vars(space)[name + where] = values[name]
        before = vars(self._carried) | vars(self._within_epoch)
        try:
            yield
            for key, (frame, name, now) in slots.items():
                if key in now and (key not in before or now[key] is not before[key]):
                    frames.write(frame, {name: now[key]})
        finally:
            vars(self._carried).clear()
            vars(self._within_epoch).clear()
