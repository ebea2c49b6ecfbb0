"""Keeping the script's variables for a resumed run, and its lists in the order of the trials."""

from __future__ import annotations

import os
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, ClassVar

from ...storage.files import atomic_write, read_own_pickle
from ...storage.trial_folders import DEPENDENT
from ...trials.introspection import is_array, is_plain
from ...trials.object_state import (
    SAMPLE_ITEMS,
    Variable,
    Watched,
    generator_state,
    members_of,
    put_members,
    set_generator_state,
)
from ...trials.snapshot import Snapshot, Unsavable
from ..errors import UsageError
from .kept_files import removed_files
from .undo import Journal
from .variables import added_items, settings_in, take_snapshot

VERSION = 1
MAX_SAVED_BYTES = 1 << 30
_GENERATORS = "generators.pickle"
# A shorter text is part of many paths by chance.
_SHORTEST_PATH = 5


class SavedVariables:
    """What finished trials and callbacks have changed, kept in a file for a resumed run.

    It is saved before a trial's result is stored, with the trial's number. If that result never
    reached the database, the state before it counts.
    """

    changed: ClassVar[dict[str, Path | None]] = {}
    """The variables that trials have changed in this process. They are not a study's data.

    With each is the file of the call that has last changed it.
    """

    _left: ClassVar[dict[Path | None, Mapping[str, object]]] = {}
    """For each call that this process has made: how it left each object."""

    def __init__(self, file: Path | None, roots: Mapping[str, object]) -> None:
        """Without a ``file``, nothing is kept."""
        self._file, self._roots = file, roots
        self.unsavable: str | None = None
        """The variable that the last ``save`` could not hold."""
        self.first = self._last = take_snapshot(roots)
        self._is_too_large = False
        self._found: dict[str, object] = {}
        """Signs of the restored objects, as the study's first run found them."""
        self._of_earlier_calls = {n for n, by in self.changed.items() if by not in (None, file)}
        self._added_by: dict[str, dict[int, int]] = {}
        """For each list and dict that has only grown: the trial that added the item at an index."""
        self._journal = Journal(file.parent) if file else None
        self._output_paths: dict[tuple[str, object], object] = {}

    def save(self, number: int | None = None) -> None:
        changes = self._last.changes()
        for change in changes:
            path, value = change.watched.path, change.watched.value
            is_first = path in self.first.watched and self.first.watched[path].value is value
            has_grown = isinstance(value, list | deque | dict) and added_items(change)
            if number is not None and is_first and has_grown:
                new = dict.fromkeys(range(change.watched.size, len(value)), number)
                self._added_by.setdefault(path, {}).update(new)
            else:
                self._added_by.pop(path, None)
        if changes:
            self._save(number)

    def growing(self, *, but: list[object]) -> list[object]:
        """The lists and dicts that have only been added to."""
        values = (self.first.watched[path].value for path in self._added_by)
        return [value for value in values if id(value) not in map(id, but)]

    def sort(self, is_only_filled: Callable[[object], bool]) -> None:
        """Leave the containers that trials only add to as if the trials had ended in order.

        A callback's own stay as they are, since one may hold a running value, such as the best.
        """
        unsorted = [
            (value, added_by)
            for path, added_by in self._added_by.items()
            if list(added_by.values()) != sorted(added_by.values())
            and is_only_filled(value := self.first.watched[path].value)
        ]
        if not unsorted:
            return
        for value, added_by in unsorted:
            items = list(value.items() if isinstance(value, dict) else value)
            moved = [(added_by[at], items[at]) for at in sorted(added_by, key=added_by.__getitem__)]
            for at, (number, item) in zip(list(added_by), moved, strict=True):
                added_by[at], items[at] = number, item
            value.clear()
            (value.update if isinstance(value, dict) else value.extend)(items)
        self._save(None)

    def note_output_paths(self) -> None:
        """Keep the variables that say where trials have written, such as a folder with a time."""
        if not (self._file and self._journal):
            return
        if written := "\0".join(map(str, self._journal.paths())):
            found = {place: v for place, v in self._texts.items() if _as_path(v) in written}
            if found.keys() - self._output_paths.keys():
                self._output_paths |= found
                _write(self._file.with_suffix(".paths"), self._output_paths)

    def restore_output_paths(self) -> Iterator[tuple[object, object]]:
        """Yields those that the set-up has named differently this time, with their old values."""
        if not self._file:
            return
        stored = read_own_pickle(self._file.with_suffix(".paths")) or {}
        before = {place: old for place, old in stored.items() if self._texts.get(place, old) != old}
        paths = {at: (Path(str(old)), Path(str(self._texts[at]))) for at, old in before.items()}
        removed_files.put_back(self._file.parent, paths.values())
        written = "\0".join(map(str, filter(os.path.exists, Journal(self._file.parent).paths())))
        for (path, key), old in before.items():
            if _as_path(old) in written and len(set(map(Path.resolve, paths[path, key]))) > 1:
                holder, self._texts[path, key] = self.first.watched[path], old
                put_members(holder.value, {key: old})
                holder.size, holder.members = members_of(holder.value)
                yield key, old

    @cached_property
    def _texts(self) -> dict[tuple[str, object], object]:
        """The settings that could be part of a path, as the set-up has left them."""
        return {
            (holder.path, key): value
            for holder, key, value in settings_in(self.first)
            if isinstance(value, str | PurePath | int) and len(_as_path(value)) >= _SHORTEST_PATH
        }

    def end_call(self) -> None:
        """A notebook may make the same call again, after other work on its variables."""
        now = take_snapshot(self._roots)
        self._left[self._file] = _signs_of(now, now.watched if self.changed else ())

    def restore(self, study: str, finished: set[int], *, accepts_changes: bool = False) -> None:
        files = (self._file, self._file.with_suffix(".before")) if self._file else ()
        for state in filter(None, map(read_own_pickle, files)):
            if state["trial"] is not None and state["trial"] not in finished:
                continue
            name = state.get("unsavable")
            try:
                if name is None:
                    start = state.get("start", {})
                    edited, found = self._edited(state, accepts_changes), state.get("found", {})
                    paths = self._restore_on(start, state["data"], edited)
                    lasting = found.keys() - edited if accepts_changes else found
                    self._found = {path: found[path] for path in lasting}
                    self.changed.update((path.partition(":")[2], self._file) for path in paths)
                    self._last = take_snapshot(self._roots)
                    order = state.get("order", {})
                    kept = (
                        path for path in order.keys() - edited if not self._has_moved(path, start)
                    )
                    self._added_by = {path: order[path] for path in kept}
                    return
            except (KeyError, AttributeError, ImportError, ValueError) as error:
                name = str(error).strip("'\"").split(":")[-1]
            raise UsageError(
                f"Study {study!r} cannot go on: its trials have changed `{name}`, and that can't "
                "be put back. Make it inside the objective, and start again with --study NEW."
            )

    def _edited(self, state: Mapping[str, Any], accepts_changes: bool) -> set[str]:
        """The objects that are neither as the study found them, nor as it left them. They stay."""
        found, left = state.get("found", {}), self._left.get(self._file)
        return {
            path
            for path, now in _signs_of(self.first, found).items()
            if (accepts_changes and now[0] != found[path][0])
            or (left and now not in (found[path], left.get(path)))
        }

    def _restore_on(self, start: Mapping[str, object], data: bytes, edited: set[str]) -> list[str]:
        """An earlier call may have run further trials since, and left other values for this one.

        A list then keeps the items of both. For a number that trials read, it raises ``KeyError``.
        """
        moved = [path for path in start.keys() - edited if self._has_moved(path, start)]
        lists = {p: list(w.value) for p in moved if (w := self.first.watched[p]).kind is list}
        is_dependent = self._file and self._file.with_name(DEPENDENT).exists()
        if is_dependent and (others := [path for path in moved if path not in lists]):
            raise KeyError(others[0])
        paths = self.first.restore(data, but=edited)
        for path, items in lists.items():
            self.first.watched[path].value[: start[path]] = items
        return paths

    def _has_moved(self, path: str, start: Mapping[str, object]) -> bool:
        watched = self.first.watched.get(path)
        is_earlier_calls = watched and path in start and watched.label in self._of_earlier_calls
        return bool(watched and is_earlier_calls and _start_of(watched) != start[path])

    def _save(self, number: int | None) -> None:
        self._last = take_snapshot(self._roots)
        if self._file is None or self._is_too_large:
            return
        state: dict[str, Any] = {"version": VERSION, "trial": number, "order": self._added_by}
        try:
            changes = self.first.changes()
            self.changed.update((change.label, self._file) for change in changes)
            state["start"] = {change.watched.path: _start_of(change.watched) for change in changes}
            state["found"] = _signs_of(self.first, state["start"]) | self._found
            state["data"], self.unsavable = self.first.save(changes), None
            if len(state["data"]) > MAX_SAVED_BYTES:
                self._is_too_large, state["data"] = True, b""
                raise Unsavable("`, `".join(change.label for change in changes[:3]))
        except Unsavable as error:
            state["unsavable"] = self.unsavable = str(error)
        with suppress(OSError):
            self._file.replace(self._file.with_suffix(".before"))
        _write(self._file, state)


def save_generators(generators: list[Any], trial_folder: Path) -> None:
    """For ``replay``: where a script's generators stand, if they go on from trial to trial."""
    if generators and not (file := trial_folder / _GENERATORS).exists():
        _write(file, {"version": VERSION, "states": list(map(generator_state, generators))})


def load_generators(generators: list[Any], trial_folder: Path) -> bool:
    """Returns whether they were saved, and still fit."""
    with suppress(Exception):
        states = read_own_pickle(trial_folder / _GENERATORS)["states"]
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)
        return True
    return False


def _start_of(watched: Watched) -> object:
    """A list's length or a variable's plain value, as the call found it."""
    values = (watched.members or {}).values() if watched.kind is Variable else ()
    return watched.size if watched.kind is list else repr(list(filter(is_plain, values)))


def _signs_of(snapshot: Snapshot, paths: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Of these objects as it found them: a sign of their arrays, and one of their other members."""
    arrays = {id(w.value): w.checksum for w in snapshot.watched.values() if is_array(w.value)}
    signs = {}
    for each in filter(None, map(snapshot.watched.get, paths)):
        members = list(islice((each.members or {}).values(), SAMPLE_ITEMS))
        data = [arrays[id(part)] for part in (each.value, *members) if id(part) in arrays]
        others = [each.size, *(m if is_plain(m) else type(m).__name__ for m in members)]
        signs[each.path] = repr(data), zlib.crc32(repr(others).encode(errors="replace"))
    return signs


def _as_path(value: object) -> str:
    return os.path.normpath(str(value)).lstrip("./")


def _write(file: Path, content: object) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, "wb", private=True, sync=False) as opened:
            pickle.dump(content, opened)
    except OSError as error:
        print(f"Warning: the script's variables could not be saved: {error}", file=sys.stderr)
