"""What a runner was asked to do, what its script says, and the settings that a study stores."""

from __future__ import annotations

import hashlib
import secrets
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ...storage import attrs
from ...storage.snapshots import Budget
from ..errors import UsageError
from .submitted import submitted_copies

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from .source import Code


SAMPLERS = ("curve", "tpe", "random", "qmc", "cmaes", "gp", "brute-force")
PRUNERS = ("curve", "median", "hyperband", "halving", "none")
DEFAULT_GRACE_SECONDS = 10.0
KeepBest = int | Literal["all"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """``FILE[:NAME]``, or ``-m MODULE[:NAME]``."""

    file: Path
    name: str | None = None
    module: str | None = None

    @classmethod
    def parse(cls, text: str, *, is_module: bool = False) -> Target:
        if is_module:
            module, colon, name = text.partition(":")
            if colon and not all(part.isidentifier() for part in name.split(".")):
                raise UsageError(f"{name!r} is no function. Write -m MODULE[:FUNCTION].")
            module, path = find_module(module, to_run=not name)
            return cls(file=path, name=name or None, module=module)
        file, colon, name = text.rpartition(":")
        if not colon or _is_file(text):
            file, name = text, ""
        elif not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(
                f"{text!r} is no file, and {name!r} no function. Write FILE[:FUNCTION]."
            )
        if not _is_file(file):
            what = "is a folder" if Path(file[:255]).is_dir() else "does not exist"
            hint = f" For a module, write -m {text}." * _is_file(f"{file.replace('.', '/')}.py")
            raise UsageError(
                f"{file!r} {what}. Name a Python file, such as train.py, or a sweep file.{hint}"
            )
        if file.endswith(".ipynb"):
            raise UsageError(f"{file!r} is a notebook. Export it as a Python file, and run that.")
        return cls(file=Path(file).absolute(), name=name or None)

    @property
    def stem(self) -> str:
        """The name of its study, if nothing else gives one."""
        is_package = self.module and self.file.stem in ("__main__", "__init__")
        return self.file.parent.name if is_package else self.file.stem

    @property
    def words(self) -> list[str]:
        """As on the command line."""
        return ["-m", str(self)] if self.module else [str(self)]

    def __str__(self) -> str:
        place = self.module or str(self.file)
        return f"{place}:{self.name}" if self.name else place


NO_FILE = Target(file=Path("<no file>", "study"))
"""For an objective in a notebook, and for a command that was given no FILE."""


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """``None`` leaves the choice to the study, or to the script."""

    target: Target
    arguments: tuple[str, ...] = ()
    root: Path
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    directions: tuple[str, ...] = ()
    trials: int | None = None
    total_epochs: int | None = None
    timeout: float | None = None
    sampler: str | Target | None = None
    pruner: str | Target | None = None
    seed: int | None = None
    keep_best: KeepBest | None = None
    pause: bool | None = None
    max_paused: int | None = None
    from_study: str | None = None
    baseline: tuple[str, ...] = ()
    """``NAME=VALUE`` words."""
    workers: int | None = None
    gpus: str | None = None
    nproc_per_trial: int = 1
    gpus_per_trial: int | None = None
    isolate: bool = False
    max_failures: int = 10
    trial_timeout: float | None = None
    lease_timeout: float = 60.0
    grace: float | None = None
    wait: bool = True
    independent: bool = False
    accept_changes: bool = False
    run_key: str | None = None
    """Names the record of the program's run, where its calls have options of their own."""
    switched_off: frozenset[str] = frozenset()

    @property
    def seconds_to_save(self) -> float:
        """The trials' share of ``--grace``. The rest is for putting them back in the queue."""
        grace = self.grace or DEFAULT_GRACE_SECONDS
        return max(grace - 5, grace / 2)


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file() or text in submitted_copies()
    except (OSError, ValueError):
        return False


# Finding the file that ``python -m`` would run, without importing its packages.


def find_module(name: str, *, to_run: bool) -> tuple[str, Path]:
    """Its full name and its file. A package that is to be run stands for its ``__main__``."""
    if not all(part and "/" not in part for part in name.split(".")):
        raise UsageError(f"{name!r} is no module's name. Write -m PACKAGE.MODULE, or drop -m.")
    spec = _find(name)
    if spec and spec.submodule_search_locations is not None and to_run:
        if (spec := _find(f"{name}.__main__")) is None:
            raise UsageError(
                f"{name!r} is a package without a __main__.py. Write -m {name}.MODULE."
            )
        name += ".__main__"
    if spec is None or not (spec.origin or "").endswith(".py"):
        remedy = "Drop -m to name a file" if name.endswith(".py") else "Run this where it lies"
        raise UsageError(
            f"No Python module {name!r} is in this folder, or installed. {remedy}, as for python."
        )
    return name, Path(str(spec.origin)).absolute()


def _find(name: str) -> ModuleSpec | None:
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top, [str(Path.cwd()), *sys.path])
    if spec is None and top not in sys.modules:
        spec = find_spec(top)  # An editable install has a finder of its own.
    for part in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders)
    return spec


# What the user's own script says about its study, at a call of ``optimize``.


@dataclass(frozen=True, kw_only=True)
class ScriptSettings:
    """Empty for a file that only has an objective. A sweep file gives only its direction."""

    has_study: bool = False
    """Whether the program has called ``optimize``, and so goes on afterwards."""
    code: Code | None = None
    default_name: str | None = None
    """For a study that nothing names, in place of the file's."""
    is_one_of_several: bool = False
    place: str = ""
    """A hash that tells this call from the program's others, also if a rerun skips some."""
    repeats: int = 0
    """How many earlier calls of the program were on this same study."""
    prefers_one_worker: bool = False
    has_callbacks: bool = False
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    directions: tuple[str, ...] = ()
    sampler: str | None = None
    """Its class's name, if the script chose one."""
    pruner: str | None = None
    seed: int | None = None
    """For a new study, if the script has seeded its sampler."""
    trials: int | None = None
    timeout: float | None = None
    workers: int | None = None
    user_attrs: Mapping[str, Any] = field(default_factory=dict)
    system_attrs: Mapping[str, Any] = field(default_factory=dict)
    """Such as the names of its metrics, and its artifacts."""
    added_trials: tuple[FrozenTrial, ...] = ()
    """From ``enqueue_trial`` and ``add_trial``."""
    asked_to_delete: bool = False


# The settings that a study stores, and how a command that joins it is reconciled with them.


VERSION = 1
# The database never names code to run, only where the code must come from.
FROM_FACTORY = "factory"
FROM_SCRIPT = "script"
_MAY_BE_CURVE = ("curve", FROM_FACTORY, f"{FROM_SCRIPT}:CurvePruner")


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    seed: int
    sampler: str
    pruner: str
    folder: str
    """Within ``--dir``."""
    fingerprint: str = ""
    """Of the script and its arguments."""
    arguments: str | None = None
    """A hash of the ``ARGS`` with which trials last ran."""
    function: str | None = None
    """The ``FUNCTION`` with which trials last ran. It is empty for a script's own ``optimize``."""
    set_up_seed: int = 0
    is_unnamed: bool = False
    """Whether its name was made up, so that a new run of its script makes another study."""
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    """The key with which its trials sign what they pickle."""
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
    def load(cls, system_attrs: Mapping[str, Any]) -> StudyConfig | None:
        if (stored := system_attrs.get(attrs.SETTINGS)) is None:
            return None
        check_version(stored, VERSION, attrs.SETTINGS)
        loaded = cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
        return replace(loaded, flags=tuple(loaded.flags))


def fingerprint(options: RunnerConfig) -> str:
    file = options.target.file
    digest = hashlib.sha256(file.read_bytes() if file.is_file() else b"")
    digest.update(repr(options.arguments).encode())
    return digest.hexdigest()[:16]


def hash_of_arguments(options: RunnerConfig) -> str:
    return short_hash(options.arguments)


def short_hash(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


def check_version(stored: Mapping[str, Any], known: int, name: str) -> None:
    if stored.get("version") != known:
        raise UsageError(
            f"This study's {name} has version {stored.get('version')}, and this release knows "
            f"version {known}. Upgrade trialyard."
        )


def as_asked(settings: StudyConfig, options: RunnerConfig, script: ScriptSettings) -> StudyConfig:
    """With those settings that each command brings up to date."""
    return replace(
        settings,
        fingerprint=fingerprint(options),
        arguments=hash_of_arguments(options),
        function=options.target.name or ("" if script.has_study else "objective"),
        ranks=options.nproc_per_trial,
        keep_best=options.keep_best or settings.keep_best,
    )


def first_settings(options: RunnerConfig, script: ScriptSettings, folder: str) -> StudyConfig:
    given = {"direction": options.directions, "sampler": options.sampler, "pruner": options.pruner}
    seed = script.seed if options.seed is None else options.seed
    settings = StudyConfig(
        seed=secrets.randbelow(2**31) if seed is None else seed,
        sampler=_choice(options.sampler, script.sampler) or "curve",
        pruner=_choice(options.pruner, script.pruner) or "curve",
        folder=folder,
        flags=tuple(name for name, value in (given | {"trials": options.trials}).items() if value),
    )
    settings = replace(settings, pause=settings.pruner in _MAY_BE_CURVE)
    return _with_pausing(as_asked(settings, options, script), options)


def joined_settings(
    name: str, stored: StudyConfig, options: RunnerConfig, script: ScriptSettings
) -> StudyConfig:
    """Raises ``UsageError`` if the command, or its script, conflicts with the study."""
    if options.seed not in (None, stored.seed):
        raise _conflict(name, f"has the seed {stored.seed}", f"{options.seed}", "--seed")
    for part in ("sampler", "pruner"):
        has, flag = getattr(stored, part), getattr(options, part)
        wanted = _choice(flag, None if part in stored.flags else getattr(script, part))
        if (has, wanted) == ("curve", f"{FROM_SCRIPT}:Curve{part.title()}"):
            continue  # The script has pickled ours in an earlier run.
        if script.repeats and wanted:  # The script may set another between two of its calls.
            stored = replace(stored, **{part: wanted})  # type: ignore[arg-type]
            continue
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
    flags = tuple(sorted({*stored.flags, "trials"})) if options.trials else stored.flags
    return _with_pausing(as_asked(replace(stored, flags=flags), options, script), options)


def _with_pausing(settings: StudyConfig, options: RunnerConfig) -> StudyConfig:
    pause = settings.pause if options.pause is None else options.pause
    if pause and settings.pruner not in _MAY_BE_CURVE:
        raise UsageError(
            f"--pause needs the curve pruner, and this study uses "
            f"{_describe('pruner', settings.pruner)}. Drop --pause, or start a study with "
            "--pruner curve."
        )
    if options.max_paused is not None and not pause:
        raise UsageError("This study pauses no trials. Drop --max-paused, or add --pause.")
    most = settings.max_paused if options.max_paused is None else options.max_paused
    return replace(settings, pause=pause, max_paused=most)


def check_directions(
    name: str,
    has: tuple[str, ...],
    flags: tuple[str, ...],
    options: RunnerConfig,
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


def is_sweep_file(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")
