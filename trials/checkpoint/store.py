"""The checkpoint store: the files of one run, in format 3.

::

    resume-7.pt         the manifest of the checkpoint after epoch 7, with the run's own state
    resume-7.weights    the state dicts then, under their `checkpoint=` names
    resume-7.files/     whatever a framework or the other ranks have written
    resume-7+120.pt     a checkpoint 120 steps into epoch 8, with files named likewise
    resume-texts/       long texts of the run's state, shared between the manifests
    resume-restarts.json  why the run can't resume, and how often it has started again for that
    best.pt             a hard link to the best epoch's weights, or to those that earned the value

The manifest is written last, and the files that it needs stay as long as it does. So wherever a
kill falls, the newest checkpoint is whole, and so is the one before it. An epoch's weights are
written once, also when it is the best. No folder is ever renamed, since some mounts refuse that.

A manifest has its ``version``, ``best_epoch`` and perhaps ``returned_epoch``; the run's ``state``,
with the other ranks' under ``ranks``; the recipes for types that ``weights_only`` lacks; the
checksums of the ``files``; and where its long ``texts`` belong. The state's ``variables`` are a
signed pickle, so the names of our functions and classes in it are part of the format too.
"""

from __future__ import annotations

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...observers.text_log import BLOCK_LENGTH
from ...storage.files import atomic_write, draft_of, link_or_copy, move, remove, retried
from ...storage.trial_folders import (
    BEST_WEIGHTS,
    MANIFEST,
    PREFIX,
    SET_ASIDE,
    WEIGHTS,
    Position,
    checkpoint_files,
)
from ..weights_only import Recipe, cpu_copy, from_plain, size_of, to_plain
from . import files

FORMAT_VERSION = 3
MAX_HELD_BYTES = 32 << 20
_RESTARTS = f"{PREFIX}restarts.json"

Places = list[tuple[tuple[Any, ...], int, str]]
"""For each text: the keys that lead to its list, its index there, and its file's name."""

_logger = logging.getLogger("trialyard")


class CheckpointMismatch(Exception):
    """A checkpoint is whole, but is not this run's."""


class NotTheSameTrial(CheckpointMismatch):
    """The trial has state that no checkpoint holds, so another resume would fail likewise."""


class NewerCheckpoint(RuntimeError):
    """Written by a later release. Starting over would destroy what that release can resume."""


@dataclass(kw_only=True)
class Checkpoint:
    """One that is being written, or one that was read."""

    position: Position
    base: Path
    """The attempt's folder."""
    best_epoch: int | None
    returned_epoch: int | None = None
    """The best by the score that the objective is going to return, if the loop keeps one."""
    state: dict[str, Any] | None
    """The run's own. Without it, the epoch can be the best but can't be resumed from."""
    weights_recipe: Recipe | None = None
    """``None`` if it has no weights file."""
    is_held: bool = False
    """Whether it waits in memory, to be written later or never."""
    held_weights: Any = None

    @property
    def is_best(self) -> bool:
        return self.position == (self.best_epoch, 0)

    @property
    def bests(self) -> set[Position]:
        """Those whose weights it needs, beside its own."""
        return {Position(epoch) for epoch in (self.best_epoch, self.returned_epoch) if epoch}

    @property
    def weights_file(self) -> Path:
        return self.base / self.position.name(WEIGHTS)

    @property
    def folder(self) -> Path:
        """For files that others write. Whoever needs it makes it."""
        return self.base / self.position.name(".files")

    def write_weights(self, weights: Mapping[str, Any]) -> None:
        plain, self.weights_recipe = to_plain(dict(weights))
        self.is_held = self.is_held and size_of(plain) <= MAX_HELD_BYTES
        if self.is_held:
            self.held_weights = cpu_copy(plain)
        else:
            retried(lambda: files.write(self.weights_file, plain))

    def with_types(self, weights: Any) -> Any:
        """What was read from ``weights_file``, with its NumPy values and the like as they were."""
        return from_plain(weights, self.weights_recipe or [])


class CheckpointStore:
    def __init__(self, folder: Path, set_aside_in: Path) -> None:
        self.folder = folder
        self.aside = set_aside_in / f"{SET_ASIDE}{time.time_ns()}"
        """Where files go that can't be used. It is made when the first one does."""
        self._texts = LongTexts(folder)
        self._kept_texts: list[set[str]] = [set()]
        self.best = folder / BEST_WEIGHTS
        self._is_best_synced = False
        self._kept: list[tuple[Position, set[Position]]] = []  # With its `bests`; oldest first.

    def commit(self, checkpoint: Checkpoint, *, sync: bool = True) -> None:
        """Its other files are written. Add the manifest, and remove what is no longer needed."""
        write = partial(files.write, sync=sync)
        if sync and not checkpoint.is_best:
            self.sync_best()
        if checkpoint.held_weights is not None:
            retried(lambda: write(checkpoint.weights_file, checkpoint.held_weights))
        if checkpoint.state is not None:
            state, state_recipe = to_plain(checkpoint.state)
            texts = self._texts.take_out(state)
            manifest = {
                "version": FORMAT_VERSION,
                "best_epoch": checkpoint.best_epoch,
                "returned_epoch": checkpoint.returned_epoch,
                "state": state,
                "state_recipe": state_recipe,
                "weights_recipe": checkpoint.weights_recipe,
                "texts": texts,
                "files": retried(lambda: files.sync_folder(checkpoint.folder)),
            }
            retried(lambda: write(self.folder / checkpoint.position.name(MANIFEST), manifest))
            self._kept_texts = [self._kept_texts[-1], {name for _, _, name in texts}]
            self._kept = [*self._kept[-1:], (checkpoint.position, checkpoint.bests)]
        if checkpoint.is_best:
            retried(lambda: self._link_best(checkpoint.position))
            self._is_best_synced = sync
        kept = {position for position, _ in self._kept}
        bests = checkpoint.bests.union(*(each for _, each in self._kept))
        with suppress(OSError):  # The next save tries again.
            if len(self._kept_texts) > 1:
                self._texts.keep_only(set().union(*self._kept_texts))
            for position, path in checkpoint_files(self.folder):
                is_needed = position in kept or (position in bests and path.suffix == WEIGHTS)
                if position <= checkpoint.position and not is_needed:
                    remove(path)

    def sync_best(self) -> None:
        """Wait for the disk, if the best weights were written without that, by any attempt."""
        if not self._is_best_synced:
            with suppress(FileNotFoundError):
                retried(lambda: files.sync(self.best))
            self._is_best_synced = True

    def take_as_best(self, position: Position) -> bool:
        """Returns whether the weights of that position are there."""
        if is_there := (self.folder / position.name(WEIGHTS)).exists():
            retried(lambda: self._link_best(position))
            retried(lambda: files.sync(self.best))
        return is_there

    def keep_evaluated(self, weights: Mapping[str, Any], at: Position) -> Callable[[], bool]:
        """Those of an evaluation after the run's end. Returns what takes them as the best."""
        Checkpoint(position=at, base=self.folder, best_epoch=None, state=None).write_weights(
            weights
        )
        return partial(self.take_as_best, at)

    def restarts(self) -> tuple[int, str | None]:
        """How often the run has started again, and why it will have to the next time."""
        path = self.folder / _RESTARTS
        count, reason = json.loads(retried(path.read_text)) if retried(path.exists) else (0, None)
        return count, reason

    def note_restarts(self, count: int, reason: str | None) -> None:
        with atomic_write(self.folder / _RESTARTS) as file:
            json.dump([count, reason], file)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Only proven damage makes it pass over one."""
        for position, path in reversed(retried(lambda: checkpoint_files(self.folder))):
            try:
                if path.suffix == MANIFEST:
                    return retried(partial(self._read, position, path))
            except files.Damaged as damage:
                _logger.warning(
                    "Skipping the damaged checkpoint of %s: %s. Its files are set aside in %s.",
                    *(position, damage, self.aside),
                )
        return None

    def go_back_to(self, checkpoint: Checkpoint | None) -> None:
        """Clear away what was written after it, and make ``best.pt`` its best epoch's."""
        found = checkpoint_files(self.folder)
        later = [path for at, path in found if checkpoint is None or at > checkpoint.position]
        # Without a later manifest, these are only the remains of a save that was cut short.
        manifests = [path for path in later if path.suffix == MANIFEST]
        if (checkpoint is None or checkpoint.best_epoch is None) and self.best.exists():
            later.append(self.best)
        for path in sorted(later, key=manifests.__contains__):  # Manifests last.
            if manifests or (checkpoint is None and self.best in later):
                move(path, self.aside / path.name)
            else:
                remove(path)
        if checkpoint is not None and checkpoint.best_epoch is not None:
            self._link_best(Position(checkpoint.best_epoch))
        self._kept = [(checkpoint.position, checkpoint.bests)] if checkpoint else []

    def _read(self, position: Position, path: Path) -> Checkpoint:
        files.verify(path)
        manifest = files.read(path)
        if manifest["version"] > FORMAT_VERSION:
            raise NewerCheckpoint(
                f"{path} has checkpoint format {manifest['version']}, and this trialyard reads "
                f"up to {FORMAT_VERSION}. Upgrade trialyard."
            )
        self._texts.put_back(manifest["state"], manifest.get("texts", []))
        self._kept_texts = [{name for _, _, name in manifest.get("texts", [])}]
        manifest["state"] = from_plain(manifest["state"], manifest["state_recipe"])
        for version in range(manifest["version"], FORMAT_VERSION):
            _MIGRATIONS[version](manifest)
        checkpoint = Checkpoint(
            position=position,
            base=self.folder,
            best_epoch=manifest["best_epoch"],
            returned_epoch=manifest.get("returned_epoch"),
            state=manifest["state"],
            weights_recipe=manifest["weights_recipe"],
        )
        if checkpoint.weights_recipe is not None:
            files.verify(checkpoint.weights_file)
        for best in checkpoint.bests - {position}:
            files.verify(self.folder / best.name(WEIGHTS))
        files.verify_folder(checkpoint.folder, manifest["files"])
        return checkpoint

    def _link_best(self, position: Position) -> None:
        with draft_of(self.best) as draft:
            link_or_copy(self.folder / position.name(WEIGHTS), draft)


class LongTexts:
    """The long texts in a run's state, such as its records so far, each written only once."""

    def __init__(self, attempt_folder: Path) -> None:
        self._folder = attempt_folder / f"{PREFIX}texts"
        self._names: dict[str, str] = {}  # A string remembers its hash, so looking it up is quick.

    def take_out(self, state: dict[Any, Any], keys: tuple[Any, ...] = ()) -> Places:
        """Replace each long text in the state's lists with ``None``."""
        places: Places = []
        for key, value in state.items():
            if isinstance(value, dict):
                places += self.take_out(value, (*keys, key))
            elif isinstance(value, list) and value and isinstance(value[0], str):
                for index, text in enumerate(value):
                    if isinstance(text, str) and len(text) >= BLOCK_LENGTH:
                        places.append(((*keys, key), index, self._name_of(text)))
                        value[index] = None
        return places

    def put_back(self, state: Any, places: Places) -> None:
        for keys, index, name in places:
            owner = state
            for key in keys:
                owner = owner[key]
            files.verify(self._folder / name)
            owner[index] = files.read(self._folder / name)
            self._names[owner[index]] = name

    def keep_only(self, names: set[str]) -> None:
        for text, name in list(self._names.items()):
            if name not in names:
                del self._names[text]
                (self._folder / name).unlink(missing_ok=True)

    def _name_of(self, text: str) -> str:
        if text not in self._names:
            name = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
            self._folder.mkdir(exist_ok=True)
            retried(lambda: files.write(self._folder / name, text))
            self._names[text] = name
        return self._names[text]


def _from_format_1(manifest: dict[str, Any]) -> None:
    """It had no other files, and kept ``fit``'s place in its data among the observers."""
    state = manifest["state"]
    manifest["files"], state["data"] = {}, state["observers"].pop("Feed#1", None)
    curve = state["tally"]["curve"][1:-1]
    state["tally"] |= {"curve": f",{curve}" if curve else "", "rates": []}


def _from_format_2(manifest: dict[str, Any]) -> None:
    """It had no variables. ``FitData`` reads the older form of ``fit``'s place by itself."""
    manifest["state"] = {"variables": None, "data_variables": None, **manifest["state"]}


# Each changes a manifest of that format, in memory, into one of the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_format_1, 2: _from_format_2}
