"""The long texts in a run's state, such as its records so far, each written only once."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from ...observers.text_log import BLOCK_LENGTH
from ...storage.trial_folders import PREFIX, retried
from . import files

Places = list[tuple[tuple[Any, ...], int, str]]
"""For each text: the keys that lead to its list, its index there, and its file's name."""


class LongTexts:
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
