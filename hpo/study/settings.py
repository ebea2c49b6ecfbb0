"""The settings that a study stores, and how a command that joins it is reconciled with them."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ...storage import attrs
from ...storage.snapshots import Budget
from ..errors import UsageError
from .run_options import KeepBest, RunOptions, Target
from .script_settings import ScriptSettings

VERSION = 1
# The database never names code to run, only where the code must come from.
FROM_FACTORY = "factory"
FROM_SCRIPT = "script"


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int
    sampler: str
    pruner: str
    folder: str
    """Within ``--dir``."""
    fingerprint: str
    """Of the script and its arguments."""
    arguments: str | None = None
    """A hash of the ``ARGS`` with which trials last ran."""
    function: str | None = None
    """The ``FUNCTION`` with which trials last ran. It is empty for a script's own ``optimize``."""
    ranks: int | None = None
    """The ``--nproc-per-trial`` with which trials last ran."""
    keep_best: KeepBest = 3
    pause: bool = False
    max_paused: int | None = None
    flags: tuple[str, ...] = ()
    """Which of direction, sampler, pruner and trials a flag chose, over the script's own."""

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def load(cls, system_attrs: Mapping[str, Any]) -> Settings | None:
        stored = system_attrs.get(attrs.SETTINGS)
        if stored is None:
            return None
        if stored.get("version") != VERSION:
            raise UsageError(
                f"This study's settings have version {stored.get('version')}, and this release "
                f"knows version {VERSION}. Upgrade trialyard."
            )
        loaded = cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
        return replace(loaded, flags=tuple(loaded.flags))


def fingerprint(options: RunOptions) -> str:
    digest = hashlib.sha256(options.target.file.read_bytes())
    digest.update(repr(options.arguments).encode())
    return digest.hexdigest()[:16]


def _with_question(settings: Settings, options: RunOptions, script: ScriptSettings) -> Settings:
    return replace(
        settings,
        arguments=hashlib.sha256(repr(options.arguments).encode()).hexdigest()[:16],
        function=options.target.name or ("" if script.has_study else "objective"),
        ranks=options.nproc_per_trial,
    )


def first_settings(options: RunOptions, script: ScriptSettings, folder: str) -> Settings:
    given = {"direction": options.directions, "sampler": options.sampler, "pruner": options.pruner}
    seed = script.seed if options.seed is None else options.seed
    settings = Settings(
        seed=secrets.randbelow(2**31) if seed is None else seed,
        sampler=_choice(options.sampler, script.sampler) or "curve",
        pruner=_choice(options.pruner, script.pruner) or "curve",
        folder=folder,
        fingerprint=fingerprint(options),
        keep_best=options.keep_best or Settings.keep_best,
        flags=tuple(name for name, value in (given | {"trials": options.trials}).items() if value),
    )
    return _with_pausing(_with_question(settings, options, script), options)


def joined_settings(
    name: str, stored: Settings, options: RunOptions, script: ScriptSettings
) -> Settings:
    """Raises ``UsageError`` if the command, or its script, conflicts with the study."""
    if options.seed not in (None, stored.seed):
        raise _conflict(name, f"has the seed {stored.seed}", f"{options.seed}", "--seed")
    for part in ("sampler", "pruner"):
        has, flag = getattr(stored, part), getattr(options, part)
        wanted = _choice(flag, None if part in stored.flags else getattr(script, part))
        if wanted is None and has == FROM_FACTORY:
            raise UsageError(
                f"Study {name!r} has a {part} of your own, and a database never names code to "
                f"run. Give --{part} FILE:FACTORY again."
            )
        if wanted is None and has.startswith(FROM_SCRIPT) and not script.has_study:
            raise UsageError(
                f"Study {name!r} uses {_describe(part, has)}. "
                "Run that script without :FUNCTION, or choose another --study."
            )
        if wanted not in (None, has):
            source = f"--{part}" if flag else f"the script's {part}"
            raise _conflict(name, f"uses {_describe(part, has)}", _describe(part, wanted), source)
    keep_best = options.keep_best or stored.keep_best
    flags = tuple(sorted({*stored.flags, "trials"})) if options.trials else stored.flags
    settings = replace(stored, fingerprint=fingerprint(options), keep_best=keep_best, flags=flags)
    return _with_pausing(_with_question(settings, options, script), options)


def _with_pausing(settings: Settings, options: RunOptions) -> Settings:
    pause = settings.pause or options.pause
    if pause and settings.pruner not in ("curve", FROM_FACTORY, f"{FROM_SCRIPT}:CurvePruner"):
        raise UsageError(
            f"--pause needs the curve pruner, and this study uses "
            f"{_describe('pruner', settings.pruner)}. Drop --pause, or start a study with "
            "--pruner curve."
        )
    if options.max_paused is not None and not pause:
        raise UsageError("--max-paused bounds the trials that --pause pauses. Add --pause.")
    most = settings.max_paused if options.max_paused is None else options.max_paused
    return replace(settings, pause=pause, max_paused=most)


def check_directions(
    name: str,
    has: tuple[str, ...],
    flags: tuple[str, ...],
    options: RunOptions,
    script: ScriptSettings,
) -> None:
    wanted = options.directions or (() if "direction" in flags else script.directions)
    if wanted and wanted != has:
        source = "--direction" if options.directions else "the script's direction"
        raise _conflict(name, f"has the direction {', '.join(has)}", ", ".join(wanted), source)


def raised_budget(stored: Budget, wanted: Budget) -> tuple[Budget, list[str]]:
    """A larger figure raises the budget. A smaller one changes nothing, and a note says so."""
    limits, notes = {}, []
    for unit in ("trials", "epochs"):
        has, asked = getattr(stored, unit), getattr(wanted, unit)
        limits[unit] = max((n for n in (has, asked) if n is not None), default=None)
        if None not in (has, asked) and asked < has:
            notes.append(f"The study's budget stays at {has} {unit}; {asked} does not lower it.")
    return Budget(**limits), notes


def _choice(flag: str | Target | None, script_class: str | None) -> str | None:
    if flag is not None:
        return FROM_FACTORY if isinstance(flag, Target) else flag
    return f"{FROM_SCRIPT}:{script_class}" if script_class else None


def _describe(part: str, choice: str) -> str:
    if choice.startswith(FROM_SCRIPT):
        return f"its script's {choice.partition(':')[2]}"
    return f"a {part} from FILE:FACTORY" if choice == FROM_FACTORY else f"the {part} {choice!r}"


def _conflict(name: str, has: str, wanted: str | None, source: str) -> UsageError:
    remedy = "Drop" if source.startswith("--") else "Restore"
    return UsageError(
        f"Study {name!r} {has}, but this command asks for {wanted}. "
        f"{remedy} {source} to join it, or choose another --study."
    )
