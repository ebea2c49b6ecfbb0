"""What a runner was asked to do, what its script says, and the settings that a study stores."""

# ruff: noqa: RUF009, since `flag` returns a `field`
from __future__ import annotations

import difflib
import hashlib
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, asdict, dataclass, field, fields, replace
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click
from click.shell_completion import CompletionItem

from ...observers.formatting import parse_duration
from ...storage import attrs
from ..errors import UsageError
from .copies import submitted_copies

if TYPE_CHECKING:
    from optuna.trial import FrozenTrial

    from .source import Code


SAMPLERS = ("curve", "tpe", "random", "qmc", "cmaes", "gp", "brute-force")
PRUNERS = ("curve", "median", "hyperband", "halving", "none")
DEFAULT_GRACE_SECONDS = 10.0
MAX_WORKERS = 1024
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


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file() or text in submitted_copies()
    except (OSError, ValueError):
        return False


def find_module(name: str, *, to_run: bool) -> tuple[str, Path]:
    """The name and the file that ``python -m`` would find, without importing its packages."""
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


# Each option is declared once: as a field, with its flag, its check and its help.


def flag(help: str, type: Any = None, *names: str, default: Any = None, **more: Any) -> Any:
    """A field with a flag of the same name, or of these ``names``.

    With the default ``False`` it is a switch, and with ``()`` it may be repeated.
    """
    more |= {"is_flag": True} if default is False else {"type": type, "multiple": default == ()}
    option = {"help": help, "default": None, **more}
    return field(default=default, metadata={"names": names, "option": option})


def flag_names(option: Field[Any]) -> tuple[str, ...]:
    return tuple(option.metadata["names"]) or (f"--{option.name.replace('_', '-')}",)


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A kind of value whose ``parse`` says in a ``ValueError`` what is wrong."""

    def __init__(self, name: str, parse: Callable[[str], Any], words: Sequence[str] = ()) -> None:
        """The shell completes the ``words``."""
        self.name, self._parse, self._words = name, parse, words

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except (ValueError, UsageError) as error:
            self.fail(str(error), param, ctx)

    def shell_complete(self, ctx: Any, param: Any, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]


def duration(least: float = 0.0) -> Parsed:
    def parse(text: str) -> float:
        if (seconds := parse_duration(text)) < least:
            raise ValueError(f"{text!r} is too short. Give at least {least:g} s.")
        return seconds

    return Parsed("duration", parse)


def count(least: int = 1, most: int = 2**31 - 1) -> Parsed:
    """Unlike ``click.IntRange``, it keeps its bounds out of ``--help``."""

    def parse(text: str) -> int:
        with suppress(ValueError):
            if least <= (number := int(text)) <= most:
                return number
        raise ValueError(f"{text!r} is not a whole number from {least} to {most:,}.")

    return Parsed("n", parse)


def _name_or_factory(names: Sequence[str]) -> Any:
    def parse(text: str) -> str | Target:
        if text.lower() in names:
            return text.lower()
        if ":" in text and (target := Target.parse(text)).name:
            return target
        likely = difflib.get_close_matches(text.lower(), names, n=1)
        hint = f" Did you mean {likely[0]!r}?" if likely else ""
        raise ValueError(f"{text!r} is none of {', '.join(names)} or FILE:FACTORY.{hint}")

    kind = Parsed("name|file:factory", parse, names)
    return flag(f"{', '.join(names)}.  [default: the script's, or curve]", kind)


def _count_or_all(text: str) -> KeepBest:
    if not re.fullmatch(r"all|[1-9]\d{0,8}", text, re.ASCII | re.IGNORECASE):
        raise ValueError(f"{text!r} is neither a number from 1 nor 'all'.")
    return int(text) if text.isdigit() else "all"


@dataclass(frozen=True, kw_only=True)
class RunnerFlags:
    """Those that ``confirm`` has too."""

    timeout: float | None = flag(
        "Start no trial later than this after the first: 90s, 15m, 2h.", duration()
    )
    workers: int | None = flag(
        "Trials at a time on this host.  [default: a script's n_jobs, or 1; for an objective, "
        "as many as the GPUs fit]",
        count(1, MAX_WORKERS),
    )
    gpus: str | None = flag("Such as 0,2, or none.  [default: all visible]", metavar="LIST")
    nproc_per_trial: int = flag(
        "Processes that train each trial together, as under torchrun.  "
        "[default: 1; for confirm and replay, the study's]",
        count(1, MAX_WORKERS),
        default=1,
    )
    gpus_per_trial: int | None = flag(
        "GPUs for each trial.  [default: --nproc-per-trial]", count(0, MAX_WORKERS)
    )
    keep_best: KeepBest | None = flag(
        "Keep the weights of this many of the best trials.  [default: 3]",
        Parsed("k|all", _count_or_all),
    )
    independent: bool = flag(
        "Keep all workers, even if trials change the same variables or files.", default=False
    )
    isolate: bool = flag("A fresh process for every trial.", default=False)
    max_failures: int = flag(
        "Stop after this many failed trials in a row; 0 never stops.  [default: 10]",
        count(0),
        default=10,
    )
    trial_timeout: float | None = flag("Fail a trial that runs for longer.", duration())
    lease_timeout: float = flag(
        "After this much silence, other hosts take this runner's trials.  [default: 60s]",
        duration(least=1),
        default=60.0,
    )
    grace: float | None = flag(
        "How long the runner may take to save and leave after a signal.  "
        "[default: 10s; for submit, most of --signal's time]",
        duration(least=1),
    )
    no_wait: bool = flag("Return once other hosts hold the last trials.", default=False)
    no_progress: bool = flag("Show no progress.", default=False)
    no_tensorboard: bool = flag("Write no TensorBoard events.", default=False)
    no_csv: bool = flag("Write no epochs.csv.", default=False)


@dataclass(frozen=True, kw_only=True)
class SearchFlags:
    directions: tuple[str, ...] = flag(
        "Needed for a new study, unless the script sets it. Repeat it for several objectives.",
        click.Choice(["minimize", "maximize"], case_sensitive=False),
        "--direction",
        default=(),
    )
    trials: int | None = flag(
        "The study's total of complete and pruned trials, across hosts and restarts.", count()
    )
    total_epochs: int | None = flag(
        "The study's total of epochs. No trial starts once they are spent.", count()
    )
    sampler: str | Target | None = _name_or_factory(SAMPLERS)
    pruner: str | Target | None = _name_or_factory(PRUNERS)
    pause: bool | None = flag(
        "Pause trials that fall behind, and go on with those that come to look hopeful. It is "
        "stored with the study.  [default: on for a new study with the curve pruner]",
        None,
        "--pause/--no-pause",
    )
    max_paused: int | None = flag(
        "The most trials that are paused at once.  [default: 50]", count(0)
    )
    from_study: str | None = flag(
        "Start from an earlier study's best settings.", None, "--from", metavar="STUDY"
    )
    baseline: tuple[str, ...] = flag(
        "Your present setting: the first trial, never pruned. Repeat it for each parameter.",
        default=(),
        metavar="NAME=VALUE",
    )
    accept_changes: bool = flag(
        "Join a study whose code, arguments or data have changed: the values still compare.",
        default=False,
    )
    seed: int | None = flag(
        "Seeds the sampler and each trial.  [default: drawn once, and stored]", count(0, 2**32 - 1)
    )


@dataclass(frozen=True, kw_only=True)
class RunnerConfig(RunnerFlags, SearchFlags):
    """``None`` leaves the choice to the study, or to the script."""

    target: Target
    arguments: tuple[str, ...] = ()
    root: Path
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    run_key: str | None = None
    """Names the record of the program's run, where its calls have options of their own."""

    @property
    def switched_off(self) -> frozenset[str]:
        """The observers, by name."""
        return frozenset(n for n in ("progress", "tensorboard", "csv") if getattr(self, f"no_{n}"))

    @property
    def seconds_to_save(self) -> float:
        """The trials' share of ``--grace``. The rest is for putting them back in the queue."""
        grace = self.grace or DEFAULT_GRACE_SECONDS
        return max(grace - 5, grace / 2)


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


# The settings that a study stores.


VERSION = 1
# The database never names code to run, only where the code must come from.
FROM_FACTORY = "factory"
FROM_SCRIPT = "script"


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
    other_arguments: str | None = None
    """The same, without the one that gave the script its number of trials."""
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
    budget = rf"\0-*(\w+\.)*((n|num|max|total)[-_]?)?trials[=\0]{script.trials}(?=\0|$)"
    others = re.sub(budget, "", "".join(f"\0{word}" for word in options.arguments), count=1)
    return replace(
        settings,
        fingerprint=fingerprint(options),
        arguments=hash_of_arguments(options),
        other_arguments=short_hash(others),
        function=options.target.name or ("" if script.has_study else "objective"),
        ranks=options.nproc_per_trial,
        keep_best=options.keep_best or settings.keep_best,
    )


def is_sweep_file(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")
