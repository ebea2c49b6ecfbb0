"""What a worker is to run: the objective, and the script's own study, sampler and pruner."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from ...storage.optuna_private import rebind
from ...storage.optuna_storage import Storage, database_of
from ...storage.sql.url import has_secret, parse_url
from ..study.config import ScriptSettings
from ..study.fingerprints import process_start
from .memory_study import keep_objects, pickle_for_optuna

Callback = Callable[[optuna.Study, FrozenTrial], None]


@dataclass(kw_only=True)
class ObjectiveSpec:
    objective: Callable[[optuna.Trial], Any]
    script: ScriptSettings = field(default_factory=ScriptSettings)
    study: optuna.Study | None = None
    """The script holds this very object, so it is moved from storage to storage in place."""
    is_in_memory: bool = False
    """Whether the script made that study, and gave it no storage."""
    sampler: BaseSampler | None = None
    pruner: BasePruner | None = None
    """Only those that the script has chosen."""
    catch: tuple[type[BaseException], ...] = ()
    escaping: tuple[type[BaseException], ...] = ()
    """What the script catches around its call of ``optimize``."""
    callbacks: Sequence[Callback] = ()
    """They stay in the calling process, and a worker waits for them."""
    gc_after_trial: bool = False
    has_run: bool = False
    began: float = field(default_factory=process_start)
    """When the program's set-up began."""
    called: float = field(default_factory=time.time)
    """When it called ``optimize``."""

    @property
    def has_callbacks(self) -> bool:
        return self.script.has_callbacks

    def set_callbacks(
        self, callbacks: Iterable[Callback] | None, escaping: tuple[type[BaseException], ...] = ()
    ) -> None:
        self.callbacks, self.escaping = list(callbacks or ()), escaping
        self.script = replace(self.script, has_callbacks=bool(self.callbacks))

    @property
    def roots(self) -> dict[str, object]:
        """All of the user's code that runs during a trial."""
        return {"objective": self.objective, "sampler": self.sampler, "pruner": self.pruner}

    def bind(self, name: str, storage: BaseStorage, folder: Path | None) -> optuna.Study:
        """Move the study to this storage. ``folder`` is its own, within ``--dir``."""
        if self.study is None:
            self.study = optuna.Study(name, storage)
        rebind(self.study, name, storage)
        self.has_run = True
        if self.is_in_memory and folder:
            keep_objects(storage, folder)
        if self.script.has_study:
            unchosen = [part for part in ("sampler", "pruner") if not getattr(self.script, part)]
            with_trials = self.is_in_memory or self._lacks_password_of(storage)
            pickle_for_optuna(self.study, with_trials=with_trials, unchosen=unchosen)
        return self.study

    def _lacks_password_of(self, storage: BaseStorage) -> bool:
        """One from ``--storage`` must not reach the script's pickle of its study."""
        if not (isinstance(storage, Storage) and has_secret(url := database_of(storage).url)):
            return False
        return url != (self.script.storage and parse_url(self.script.storage))

    def pack(self, error: BaseException) -> tuple[int, bytes, str]:
        """One of ``escaping``, for the calling process."""
        index, data = [isinstance(error, kind) for kind in self.escaping].index(True), b""
        with suppress(Exception):
            data = pickle.dumps(error)
        return index, data, str(error)

    def unpack(self, index: int, data: bytes, text: str) -> BaseException:
        """If pickle can't bring it back, the class that the script names stands for it."""
        kind = self.escaping[index]
        with suppress(Exception):
            if isinstance(error := pickle.loads(data), kind):
                return error
        return kind.__new__(kind, text)
