"""Fingerprints of the data and the settings that an objective reaches.

They show an edit that no file's hash does, as of a table, a file of settings or a notebook's cell.
Each is a shape or a hash, followed by pairs of a weighted and an absolute sum over a sample.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from itertools import chain, islice
from numbers import Real
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import psutil

from ...trials.introspection import (
    is_a,
    is_array,
    is_plain,
    is_users,
    is_users_class,
    module_of,
    per_class,
)
from ...trials.object_state import Variable, Watched, sample_of
from ...trials.snapshot import Snapshot, lineage
from ...trials.syntax import called, calls_in, name_of, parse

MAX_ARRAYS = 40
MAX_SETTINGS = 100
ROUNDING = 1e-4
NUMBER_OF_TRIALS = re.compile(r"(?i)-*(n|num|max|total)[-_]?trials")

_SHORTEST_DATA_LIST = 16
_NAN = 0.7531  # It stands for NaN, and must not be a number that fills in for it.
# These patterns see a name as its words, with a space before and after each.
# Settings with such names describe the budget, the host or the output.
_OTHER_NAMES = re.compile(
    r" (trial|timeout|worker|job|thread|proc|cpu|gpu|cuda|device|world|pid|port|host|verbose|pin"
    r"|prefetch|secret|password|log|run|plot|wandb|(out|log|save)dir|(max|total) time"
    r"|(exp|out|output|time)s? (dir|path|folder|file|root|prefix|name|id|tag|limit|budget))s? "
)
# These count only for a text, and not for a number such as `max_tokens`.
_OTHER_NAMES_OF_TEXTS = re.compile(r" (token|key)s? |^ (out|output|exp)s? $")
_OF_THE_JOB = re.compile(r"^(SLURM|PBS_|LSB_|SGE_|OMPI_|POD_|USER$)|(HOST|NODE|JOB)_?(NAME|ID)$")
_OTHER_TEXTS = re.compile(r"^(cuda|cpu|mps)|://")
# Unless the user has typed it, such a setting may come from the clock, a launcher or chance.
_VARYING_NAMES = re.compile(r" (time|exp|rank|start|date|stamp|id)s? ")
_NAMES_OF_THE_TASK = re.compile(
    r" (lora rank|model id|time steps|run mode|log (target|transform|scale|std|input)s?) $"
)
_NAMES_OF_PATHS = re.compile(r" (path|dir|folder|file|out|output)s? ")
_VARYING_TEXTS = re.compile(r"^[./~]|\\|/.*/|\d{6}|(?=[a-f]*\d)[\da-f]{8}|\d[:-]\d|.{41}")
_NAMES_OF_OUTPUTS = re.compile(r"resum|(ckpt|checkpoint)s? .|prev|last|cache|save|result|tmp|work")
# What these calls give differs from run to run, and so does all that is made of it.
_MOMENTS = re.compile(
    r"time(_ns)?|strftime|ctime|(utc)?now|today|perf_counter|monotonic|uuid\d|token_\w+|urandom"
    r"|mk[ds]?temp|getpid|gethostname|virtual_memory|mem_get_info|cpu_count|device_count"
)
# These tell of earlier runs. They may also choose where data is read from, which still counts.
_LOOKS_AT_FILES = {"exists", "isfile", "isdir", "is_file", "is_dir", "listdir"}
_WITH_SETTINGS = {"torch", "torchvision", "sklearn", "transformers", "peft"}
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".feather", ".npy", ".npz", ".h5", ".xlsx", ".jsonl")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_MAX_SETTINGS_FILES, _MAX_SETTINGS_BYTES = 200, 500_000  # In all.
_GROWING = ("append", "extend", "insert", "pop", "remove")

Fingerprints = Mapping[str, list[Any]]
Strip = Callable[[ast.AST], ast.AST]


def fingerprints(reached: Snapshot, settings: Settings) -> Fingerprints:
    """By variable."""
    texts = islice(settings.texts(reached), MAX_SETTINGS)
    found = dict(islice(_arrays(reached), MAX_ARRAYS))
    return {label[:80]: [hash_of_text(text), 0.0, 0.0] for label, text in texts} | found


def changed_data(now: Fingerprints, before: Fingerprints) -> Iterator[str]:
    for name in now.keys() & before.keys():
        (kind, *sums), (old_kind, *old_sums) = now[name], before[name]
        pairs = zip(np.reshape(sums, (-1, 2)), np.reshape(old_sums, (-1, 2)), strict=False)
        if kind != old_kind or any(abs(a - b).max() > ROUNDING * a[1] / 16 for a, b in pairs):
            yield name


def is_setting(fingerprint: list[Any]) -> bool:
    """As opposed to an array, which has two pairs of sums."""
    return len(fingerprint) == 3


def hash_of_text(text: str | bytes) -> str:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:12]


def _arrays(reached: Snapshot) -> Iterator[tuple[str, list[Any]]]:
    for watched in reached.watched.values():
        value, members = watched.value, (watched.members or {}).values()
        is_list = type(value) in (list, tuple) and watched.size >= _SHORTEST_DATA_LIST
        rows = (row if type(row) is tuple else [row] for row in (members if is_list else ()))
        items = list(chain.from_iterable(rows))
        if not (is_array(value) or (is_list and all(map(is_plain, items)))):
            continue
        with suppress(Exception):  # A sparse tensor, say, or one without data.
            sample = np.array(items, object) if is_list else sample_of(value, 1024)
            if sample.dtype.kind not in "biuf":
                sample = np.array(_numbers(sample.tolist()))
            numbers = np.nan_to_num(sample.astype(np.float64), nan=_NAN, posinf=0, neginf=0)
            weights = np.cos(np.arange(len(numbers)) ** 2.0)
            shape = str([watched.size] if is_list else list(value.shape))
            if is_a(value, "pandas", "DataFrame") and (categories := _categories(value)):
                shape += hash_of_text(repr(categories))
            # On the second scale, a column of large numbers does not hide a change in the others.
            sums = [(each @ weights, abs(each).sum()) for each in (numbers, np.arcsinh(numbers))]
            yield watched.label[:80], [shape, *np.ravel(sums).tolist()]


def _categories(frame: Any) -> list[int]:
    """The columns of that dtype, which a model treats otherwise than the same numbers."""
    return [index for index, kind in enumerate(frame.dtypes) if kind.name == "category"]


def _numbers(items: list[Any]) -> list[float]:
    """Text stands for a number from 0 to 1. Paths go without the folder that they all share."""
    texts = [str(item) if isinstance(item, str | bytes | os.PathLike) else "" for item in items]
    paths = [os.path.abspath(text) for text in texts if os.sep in text]  # noqa: PTH100
    shared = os.path.commonpath(paths) if len(paths) > 1 else ""
    texts = [os.path.relpath(text, shared) if shared and os.sep in text else text for text in texts]
    texts = [re.sub(r"[^/]*(te?mp|\d{6})[^/]*/", "", text) for text in texts]  # Made by this run.
    hashes = (int(hash_of_text(text), 16) / 16**12 for text in texts)
    pairs = zip(items, hashes, strict=True)
    return [float(item) if isinstance(item, Real) else number for item, number in pairs]


class Settings:
    """Small values, which a file of settings, the environment or a notebook may have given."""

    def __init__(
        self, trees: list[ast.AST], strip: Strip, script: ast.AST | None, own_study: str | None
    ) -> None:
        """``trees`` are of the functions that trials reach. ``strip`` drops budgets and ranges."""
        self._own_study, self._is_notebook, self._began = own_study, script is None, process_start()
        cells = vars(sys.modules["__main__"]).get("_ih", ())  # IPython's input history.
        self._typed = functools.cache(lambda: "\n".join([*cells, *_files_of_settings()]))
        self._momentary = _momentary_names(filter(None, [script, *trees, *map(parse, cells)]))

        nodes = [node for tree in trees for node in ast.walk(tree)]
        drawn = (n.args for n in nodes if type(n) is ast.Call and called(n).startswith("suggest_"))
        # Keys that the program may add by itself, as from the best parameters.
        self._added = {getattr(given[0], "value", None) for given in drawn if given}
        self._added |= {key for _, key in _stores(ast.walk(script) if script else ())}
        kept = [node for tree in trees for node in ast.walk(strip(tree))]
        later = (tree for tree in trees if not getattr(tree, "name", "").endswith("init__"))
        in_trials = [n for t in later if "optimize" not in calls_in(t) for n in ast.walk(t)]
        shown = (
            n
            for n in in_trials
            if type(n) is ast.JoinedStr or name_of(getattr(n, "func", None)) == "print"
        )
        self._used = _names({*in_trials} - {part for n in shown for part in ast.walk(n)}, ast.Load)
        self._environment = dict(_environment_read_by(trees, self._used))
        self._read = _names(kept, ast.Load) | {n.value for n in kept if type(n) is ast.Constant}

        # Not the ends of a range, nor what the trials themselves change.
        grown = (n.value for n in kept if type(n) is ast.Attribute and n.attr in _GROWING)
        declared = (
            name for n in kept if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        )
        self._left_out = {*(_names(nodes) - _names(kept)), *_names(grown), *declared} - {0, None}
        self._stored, unread = _stores(in_trials), _names(kept) - _names(in_trials, ast.Load)
        # What only a constructor sets counts if the trials read it.
        self._stored |= {(owner, key) for owner, key in _stores(kept) if key in unread}

    def texts(self, reached: Snapshot) -> Iterator[tuple[str, str]]:
        """Each one's label, and a text that differs once it has been edited."""
        for name, value in self._environment.items():
            if name not in self._left_out and (text := self._text_of(name.lower(), value)):
                yield f"os.environ[{name!r}]", text
        followed: set[object] = {None}
        of_stored: set[int] = set()  # What lies within a member that is left out is left out too.
        for holder in sorted(reached.watched.values(), key=_is_in_library_object):
            is_variable = holder.path.startswith("&")
            if not (is_variable or holder.parent in followed) or holder.names & self._left_out:
                continue
            if id(holder.value) in of_stored or (members := self._members_of(holder)) is None:
                continue
            if not is_a(holder.value, "omegaconf", "DictConfig"):
                followed.add(holder)
            owners = {*holder.names, "self"} if is_users_class(holder.kind) else holder.names
            stored = {key for owner, key in self._stored if owner in owners and not is_variable}
            of_stored |= {id(value) for key, value in members.items() if key in stored}
            is_table = holder.kind is dict or holder.kind.__name__.endswith(("Namespace", "Config"))
            names = []
            for key, value in members.items() if holder.size <= MAX_SETTINGS else ():
                *_, name = parts = str(key).split(".")
                if name in stored or self._left_out.intersection(parts):
                    continue
                if not is_table and name in self._used and NUMBER_OF_TRIALS.fullmatch(name):
                    name = "repeats"  # The trials read it, so it may be no budget.
                names += [name] * (type(key) is str and is_plain(value) and self._is_own_key(name))
                with suppress(Exception):  # It is of some unusual subclass.
                    if (text := self._text_of(name, value)) is not None:
                        yield holder.label if is_variable else f"{holder.label}.{key}", text
            # A key that the user adds is an edit too, unless trials may add any.
            is_fixed = is_table and None not in stored and not _is_in_library_object(holder)
            if is_fixed and any(map(self._literals_of, names)):
                yield f"{holder.label}.keys()", repr(sorted(names))

    def _is_own_key(self, name: str) -> bool:
        is_other = any(each.search(_words(name)) for each in (_OTHER_NAMES, _NAMES_OF_OUTPUTS))
        return not (is_other or name in self._added)

    def _members_of(self, holder: Watched) -> dict[Any, Any] | None:
        """``None`` for an object that holds no settings, or whose attributes vary by themselves."""
        value, kind, members = holder.value, type(holder.value), holder.members or {}
        if kind is FunctionType and is_users(value.__globals__):
            parameters = inspect.signature(value, follow_wrapped=False).parameters.values()
            return {each.name: each.default for each in parameters}
        if kind is functools.partial:
            return {f"args[{index}]": each for index, each in enumerate(value.args)}
        if kind in (list, tuple, MethodType):  # Only what they hold may have settings.
            return {}
        if is_a(value, "omegaconf", "DictConfig"):  # It has the whole program's settings.
            return {k: v for k, v in self._flat(value) if not self._read.isdisjoint(k.split("."))}
        packages = _packages_of(kind)
        if self._is_notebook and packages & _WITH_SETTINGS:  # No file's hash shows their edits.
            return {k: v for k, v in members.items() if k != "training" and str(k)[-1] != "_"}
        if is_a(value, "torch.utils.data", "DataLoader"):
            return {"batch_size": members.get("batch_size")}
        is_own = is_users_class(value if kind is type else kind) and "optuna" not in packages
        is_own &= not is_a(value, "torch.nn", "Module")
        is_known = packages & {"sklearn", "pydantic"}
        is_plain_holder = kind in (dict, ModuleType, Variable)
        is_plain_holder |= kind.__name__.endswith("Namespace")
        return members if is_own or is_known or is_plain_holder else None

    def _flat(self, settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Of a ``DictConfig``. A text that an interpolation makes, as of the time, is left out."""
        for key, raw in sys.modules["omegaconf"].OmegaConf.to_container(settings).items():
            with suppress(Exception):  # It is missing, or can't be resolved.
                value = settings[key] if type(raw) in (dict, str) else raw
                is_made = type(value) is str and value != raw and not raw.startswith("${oc.env")
                if is_a(value, "omegaconf", "DictConfig"):
                    yield from self._flat(value, f"{prefix}{key}.")
                elif not is_made or self._is_typed("", value):
                    yield f"{prefix}{key}", value

    def _text_of(self, name: str, value: Any) -> str | None:
        """``None`` if it may describe the budget, the host or the moment, and not the task."""
        words, kind = _words(name), type(value)
        if name.startswith("_") and name != "_target_":  # That is Hydra's name for a class.
            return None
        if is_a(value, "optuna", "Study") and value.study_name != self._own_study:
            with suppress(ValueError, RuntimeError):  # That of an earlier stage.
                return repr(value.best_params)
        if is_a(value, "optuna.trial", "FrozenTrial"):
            return repr(value.params)
        if issubclass(kind, str | PurePath | date) and (text := _name_of_input(str(value))):
            return text
        may_vary = _VARYING_NAMES.search(words) or name in self._momentary
        may_vary = may_vary and not _packages_of(kind) & _WITH_SETTINGS
        is_other = _OTHER_NAMES.search(words) or (may_vary and not self._is_typed(name, value))
        if is_other and not _NAMES_OF_THE_TASK.search(words):
            return None
        if issubclass(kind, int | float | np.integer | np.floating):
            age = time.time() - self._began
            is_clock = abs(value) >= 1e9 or (value % 1 and 0 <= time.monotonic() - value <= age)
            return None if is_clock else f"{value:.6g}"
        if kind in (list, tuple, set) and len(value) < _SHORTEST_DATA_LIST:
            texts = [self._text_of(name, item) for item in value]
            if None in texts:
                return None
            is_unordered = kind is set or {*map(type, value)} == {str}  # Names may come from a set.
            return repr(sorted(map(str, texts)) if is_unordered else texts)
        if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
            return None if value.__name__ == name else str(value.__name__)
        if issubclass(kind, str | PurePath | None):
            return None if _OTHER_NAMES_OF_TEXTS.search(words) else self._word_of(name, value)
        is_chosen = self._is_notebook and bool(_packages_of(kind) & _WITH_SETTINGS)
        is_chosen |= kind is dict and bool(self._literals_of(name))
        return repr(value) if kind is range else kind.__name__ if is_chosen else None

    def _word_of(self, name: str, value: str | PurePath | None) -> str | None:
        is_path = isinstance(value, PurePath) or bool(_NAMES_OF_PATHS.search(_words(name)))
        if value is None:  # On the next run it may name what this one has saved.
            return None if is_path or _NAMES_OF_OUTPUTS.search(_words(f"{name}_of")) else "None"
        is_path |= "/" in (text := str(value)) and os.path.isdir(text.partition("/")[0])  # noqa: PTH112
        may_vary = is_path or _VARYING_TEXTS.search(text)
        if _OTHER_TEXTS.search(text) or (may_vary and not self._is_typed(name, value)):
            return None
        return _on_any_host(text)

    def _is_typed(self, name: str, value: object) -> bool:
        """Then it changes only by an edit."""
        if not issubclass(type(value), str | PurePath):
            literals = self._literals_of(name)
            if not isinstance(value, Real):
                return bool(literals)
            return str(value).lower() in literals or float(value) in map(_as_number, literals)
        is_there = re.search(rf"(?<![\w-]){re.escape(str(value))}/?(?![\w/.-])", self._typed())
        return bool(is_there) and not _NAMES_OF_OUTPUTS.search(_words(name))

    def _literals_of(self, name: str) -> list[str]:
        """The first word of each value that a file or a cell gives this name."""
        pattern = rf"\b{re.escape(name)}\b['\"]?\]? *[:=] *([-+.\w]*)"
        return [word.lower() for word in re.findall(pattern, self._typed())]


def _as_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _is_in_library_object(holder: Watched) -> bool:
    """Those come last, since a model's many layers could use up ``MAX_SETTINGS``."""
    return any(_packages_of(each.kind) & _WITH_SETTINGS for each in lineage(holder))


def _words(name: str) -> str:
    words = re.findall(r"[^\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return f" {' '.join(words)} "


def _names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[object]:
    """Of variables, attributes and keys."""
    return {name_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), context)}


def _stores(nodes: Iterable[ast.AST]) -> set[tuple[object, object]]:
    """The name of each object that is stored into, and the member's, or ``None`` if it varies."""
    members = (node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript))
    return {(name_of(n.value), name_of(n)) for n in members if isinstance(n.ctx, ast.Store)}


def _environment_read_by(
    trees: Iterable[ast.AST], used: set[object]
) -> Iterator[tuple[str, object]]:
    """Each variable whose value is returned or goes into a ``used`` name, and that value.

    One that only stands in a condition, or is unset and has no default, is usually a switch for
    debugging. Those with a default of 0 or -1 are such switches too.
    """
    nodes = [node for tree in trees for node in ast.walk(tree)]
    set_by_code = {key for owner, key in _stores(nodes) if owner == "environ"}
    statements = (n for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign | ast.Return))
    kept = (n for n in statements if type(n) is ast.Return or used & _names(ast.walk(n), ast.Store))
    for node in (node for statement in kept for node in ast.walk(statement)):
        given: list[Any] = []
        if type(node) is ast.Subscript and name_of(node.value) == "environ":
            given = [node.slice]
        elif type(node) is ast.Call and re.search(r"getenv$|environ\.get$", ast.unparse(node.func)):
            given = node.args
        name, default, *_ = (*(getattr(each, "value", None) for each in given), None, None)
        is_switch = len(given) > 1 and ast.unparse(given[1]).strip("'") in ("0", "-1")
        value = type(name) is str and os.environ.get(name, default)
        is_other = is_switch or name in set_by_code or _OF_THE_JOB.search(str(name))
        if value and is_plain(value) and not is_other:
            number = _as_number(str(value))
            yield str(name), value if number is None else number


def _momentary_names(trees: Iterable[ast.AST]) -> set[object]:
    """Those that the code sets from the clock, from the host, or from what earlier runs left."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assignments = [node for node in nodes if type(node) is ast.Assign]
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)}
    made: set[object] = set()
    for node in assignments * 2:  # Twice, since a function may stand above its input.
        used = _names(each for each in ast.walk(node.value) if each not in owners)
        if made & used or any(map(_MOMENTS.fullmatch, calls_in(node))):
            made |= set(map(name_of, node.targets)) - {None}
    for branch in (each for each in nodes if type(each) is ast.If and _looks_at_files(each.test)):
        for inner in (each for each in ast.walk(branch) if type(each) is ast.Assign):
            is_flag = type(getattr(inner.value, "value", None)) is bool
            if is_flag or {"load", "loads", "read"}.intersection(calls_in(inner)):
                made |= set(map(name_of, inner.targets))
    made |= {name_of(t) for node in assignments if _looks_at_files(node) for t in node.targets}
    return made


def _looks_at_files(tree: ast.AST) -> bool:
    return not _LOOKS_AT_FILES.isdisjoint(calls_in(tree))


@per_class
def _packages_of(kind: type) -> set[str]:
    return {module_of(base).partition(".")[0] for base in kind.__mro__}


def _on_any_host(text: str) -> str:
    """Another host may have the same data in another folder."""
    path = Path(text)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return path.name if text[:1] in "/~" else text.removeprefix("./")


def _files_of_settings() -> Iterator[str]:
    """The texts of those that an argument names, or that lie near the script or here."""
    script = vars(sys.modules["__main__"]).get("__file__", "")
    folders = {Path.cwd(), Path(script).absolute().parent}
    nearby = (folder.glob(pattern) for pattern in ("*", "conf*/**/*") for folder in folders)
    paths = chain((Path(word.rpartition("=")[2]) for word in sys.argv), *nearby)
    found = islice((p for p in paths if p.suffix in _SETTINGS_SUFFIXES), _MAX_SETTINGS_FILES)
    room = _MAX_SETTINGS_BYTES
    # The likeliest first, since JSON also holds data and results.
    for path in sorted(found, key=lambda p: (p.suffix == ".json", "conf" not in str(p), p)):
        with suppress(OSError, ValueError):
            if _is_older_than_process(path) and (size := path.stat().st_size) < room // 4:
                room -= size
                yield path.read_text(errors="replace")


def _name_of_input(text: str) -> str | None:
    """For a past date, and a data file that was there before the program began."""
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d( [\d:]+)?", text):
            return text if (date.today() - date.fromisoformat(text[:10])).days > 30 else None
    with suppress(OSError, ValueError):
        if (path := Path(text)).suffix in DATA_SUFFIXES:
            return _on_any_host(text) if _is_older_than_process(path) else None
    return None


def _is_older_than_process(path: Path) -> bool:
    return path.stat().st_mtime < process_start()


def process_start() -> float:
    """psutil counts from a boot time in whole seconds, and so may be up to one early."""
    boot, now = psutil.boot_time(), time.time()
    lost = now - time.clock_gettime(time.CLOCK_BOOTTIME) - boot if sys.platform == "linux" else 0
    return float(psutil.Process().create_time() + (lost if 0 < lost < 1 else 0))
