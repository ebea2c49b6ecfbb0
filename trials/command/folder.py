"""``{dir}``, the folder for a program's own files: what an attempt finds there, and leaves."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...observers.formatting import escape_controls
from ...storage.files import draft_of, link_or_copy, remove
from ...storage.secrets import mask_command, without_arguments
from ...storage.trial_folders import MANIFEST, PREFIX
from ..paths import RunPaths
from . import curve
from .options import (
    OWN_FOLDER,
    CommandOptions,
    Values,
    fill,
    holds_secret,
    named_files,
    path_in_dir,
)
from .program import kill_orphans

NAME = "files"

_LOOKS_LIKE_PATH = re.compile(r"/|\.[^\W\d]")
# A program keeps these open for as long as it runs.
_LOG = re.compile(r"\.(log|out|txt|csv|tsv|jsonl|ndjson|wandb)$|tfevents")


class ProgramFolder:
    def __init__(
        self,
        paths: RunPaths,
        options: CommandOptions,
        values: Values,
        copies: Mapping[Path, Path],
        began: float,
    ) -> None:
        """``began`` is when the trial's first attempt did."""
        self._began, self._weights_written = began, 0.0
        self._are_overwritten = paths.checkpoints / f"{PREFIX}weights-are-overwritten"
        self.path = paths.records / NAME
        self.cwd = self.path if options.cwd == OWN_FOLDER else options.launch_folder
        self._paths, self._options, self._copies = paths, options, copies
        self._values = {"dir": str(self.path), **values}
        self.source = "".join(fill([options.source], self._values))
        self.weights: Path | None = None
        if options.weights:
            name = "".join(fill([options.weights], self._values))
            self.weights = self.path / path_in_dir("weights", name)
        self._resume_paths = list(self._paths_here(fill(options.resume_words, self._values)))
        named = [
            path
            for path, word in self._resume_paths
            if str(self.path) in word or _LOOKS_LIKE_PATH.search(word)
        ]
        self.checkpoints = named or [self.path]
        """What ``resume`` names here, or else the whole folder."""

    def prepare(self, failed_trial: Path | None) -> None:
        """Put it as the last attempt left it, or as the failed trial that this one retries did."""
        self._paths.check_held()
        if self.path.exists():
            kill_orphans(self.path)
        if self._options.resume and failed_trial:
            self._take_over(failed_trial)
        # The last attempt may have died after handing them over, with its result not yet stored.
        if self.weights and self.weights.is_symlink() and self._kept(self.weights).is_file():
            self._kept(self.weights).replace(self.weights)

    def empty(self) -> None:
        remove(self.path)
        self.path.mkdir(exist_ok=True)

    def shown_command(self, resumes: bool) -> str:
        """For the log, without the user's own arguments and without secrets."""
        words = without_arguments(self._options.command)
        words += self._options.resume_words if resumes else ()
        return escape_controls(mask_command(fill(words, self._values)))

    def command(self, resumes: bool) -> list[str]:
        """Its words. To run in this folder, its inputs and the files that it names are linked."""
        options = self._options
        words = fill(options.command, self._values)
        if self.cwd == self.path:
            named = [Path(name) for name in named_files(words, Path())]
            if "-m" in words[:-1]:  # The module may need all of its package.
                package = Path(words[words.index("-m") + 1].split(".")[0])
                named += [package] if any(package in path.parents for path in named) else []
            for path in map(Path, options.inputs):
                is_outside = path.is_absolute() or ".." in path.parts
                self._link(path.absolute(), self.path / (path.name if is_outside else path))
            for path in sorted(named):
                # Through a link, .venv/bin/python would not find its environment.
                if path.is_absolute() or {"..", "bin"} & {*path.parts}:
                    words = [_with_absolute(word, path) for word in words]
                else:
                    self._link(path.absolute(), self.path / path, copies=_may_be_output(path))
        return [*words, *fill(options.resume_words if resumes else (), self._values)] or [""]

    def can_resume(self) -> bool:
        if isinstance(self._options.resume, bool):
            return self._options.resume and self.path.is_dir()
        return not self.shared_checkpoint() and all(
            _written_at(path) is not None for path in self.checkpoints
        )

    def shared_checkpoint(self) -> str | None:
        """What ``resume`` names outside this folder, if it was written since the trial began."""
        words = () if self._options.shares_folder else self._options.resume_words
        for word in fill(words, self._values):
            path = self.cwd / word.rpartition("=")[2]
            if not (path.is_relative_to(self.path) or self.path.is_relative_to(path.resolve())):
                with suppress(OSError):
                    files = [path, *islice(path.glob("*"), 100)]
                    if any(file.stat().st_mtime > self._began for file in files):
                        return word
        return None

    def set_weights_aside(self, name: str, after: float, before: float) -> None:
        """If they were written between these times. A resumed program may forget its best value."""
        weights, copy = self.weights, self._aside(name)
        if weights and weights.is_file() and weights not in self.checkpoints:
            self._weights_written = weights.stat().st_mtime
            if after < self._weights_written < before and not copy.exists():
                self._are_overwritten.unlink(missing_ok=True)
                with draft_of(copy) as draft:
                    shutil.copyfile(weights, draft)

    def look_at_weights(self) -> None:
        """At a report. What the program does to them after its last one is not undone."""
        written = self._weights_written
        if self.weights and written and last_change([self.weights]) != [written]:
            self._are_overwritten.touch()

    def put_weights_back(self, name: str) -> None:
        copy = self._aside(name)
        if self.weights and copy.exists() and self._are_overwritten.exists():
            with draft_of(self.weights) as draft:
                shutil.copyfile(copy, draft)

    def saved_at(self) -> float | None:
        """When the checkpoint was written. If none is named, it is the newest file but a log."""
        return _written_at(self.checkpoints[0], logs=False)

    def mark_resumable(self) -> None:
        """Leave an empty manifest, by which others see that the trial has a checkpoint."""
        self._paths.check_held()
        (self._paths.checkpoints / f"{PREFIX}command{MANIFEST}").touch()

    def hand_over_weights(self) -> Path | None:
        """Put the weights where ``--keep-best`` governs them, and leave a link in their place."""
        if (weights := self.weights) is None or not weights.is_file():
            return None
        if self._paths.in_runner and not weights.is_symlink():
            kept = self._kept(weights)
            # On a mount without links, the file just stays.
            with suppress(OSError), draft_of(weights) as link:
                link.symlink_to(os.path.relpath(kept.resolve(), weights.parent.resolve()))
                link_or_copy(weights, kept)
        return weights

    def _paths_here(self, words: Sequence[str]) -> Iterator[tuple[Path, str]]:
        """What these words would name in this folder, each with the part of the word that does."""
        for word in words:
            if str(self.path) in word:
                word = word[word.index(str(self.path)) :].rstrip("'\"")
            elif (word := word.rpartition("=")[2].strip("'\"")).startswith("-") or not word:
                continue
            if (self.cwd / word).is_relative_to(self.path):
                yield self.cwd / word, word

    def _link(self, source: Path, link: Path, *, copies: bool = False) -> None:
        """Never to a file that the program is known to write: that would be every trial's."""
        outputs = [path for path, _ in self._resume_paths]
        outputs += filter(None, [self.path / self.source, self.weights])
        if link in outputs:
            return
        has_edits = any(source in edited.parents for edited in self._copies)
        if (has_edits or any(link in output.parents for output in outputs)) and source.is_dir():
            link.mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                self._link(child, link / child.name)
        elif not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            if (copies and not holds_secret(source)) or source in self._copies:
                link.touch(source.stat().st_mode & 0o777 | 0o600 if source.exists() else 0o600)
                shutil.copyfile(self._copies.get(source, source), link)
            else:
                link.symlink_to(source)

    def _take_over(self, failed_trial: Path) -> None:
        """Copies, not links: a program may write into its checkpoint, and spoil the original."""
        records, reports = self._paths.records, curve.FILE_NAME
        source = failed_trial / records.relative_to(self._paths.trial)
        marker = records / f"{NAME}.incomplete"
        if not (source / NAME).is_dir() or (self.path.exists() and not marker.exists()):
            return
        marker.touch()
        remove(self.path)
        _copy(source / NAME, self.path)
        with suppress(FileNotFoundError):
            shutil.copyfile(source / reports, records / reports)
        marker.unlink()

    def _aside(self, name: str) -> Path:
        return self._paths.checkpoints / f"{PREFIX}weights-{name}"

    def _kept(self, weights: Path) -> Path:
        return self._paths.checkpoints / f"best{weights.suffix}"


def is_saved_in(path: Path, file: Path) -> bool:
    """Whether the file is what is saved at ``path``, or lies in that folder and is no log."""
    return file == path or (file.is_relative_to(path) and not _LOG.search(file.name))


def last_change(paths: Sequence[Path]) -> list[float | None]:
    with suppress(OSError):  # The program may be replacing a file just now.
        return [_written_at(path, logs=False) for path in paths]
    return []


def _written_at(path: Path, *, logs: bool = True) -> float | None:
    """``None`` if it does not exist, or is a folder without files of its own."""
    within = (file for file in path.rglob("*") if logs or is_saved_in(path, file))
    files = (file for file in within if not file.is_symlink()) if path.is_dir() else [path]
    return max((file.stat().st_mtime for file in files if file.is_file()), default=None)


def _may_be_output(path: Path) -> bool:
    """A trial gets a copy of such a file, so that it can't change the original."""
    is_weights = path.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".keras", ".joblib")
    is_program = path.is_dir() or path.suffix == ".py" or os.access(path, os.X_OK)
    return not is_program and (is_weights or path.stat().st_size < 1 << 20)


def _with_absolute(word: str, path: Path) -> str:
    option, equals, name = word.rpartition("=")
    return f"{option}{equals}{path.absolute()}" if name and Path(name) == path else word


def _copy(source: Path, target: Path) -> None:
    """With the files' times. ``shutil.copytree`` fails on a mount that can't set a folder's."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            _copy(child, target / child.name)
    else:
        shutil.copyfile(source, target, follow_symlinks=False)
        with suppress(OSError):
            shutil.copystat(source, target, follow_symlinks=False)
