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
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import psutil

from ...trials.introspection import is_a, is_array, is_plain, is_users, is_users_class, module_of
from ...trials.object_state import Variable, Watched, sample_of
from ...trials.snapshot import Snapshot
from ...trials.syntax import calls_in, name_of

MAX_ARRAYS = 40
MAX_SETTINGS = 100
ROUNDING = 1e-4
NUMBER_OF_TRIALS = re.compile(r"(?i)-*(n|num|max|total)[-_]?trials")

_SHORTEST_DATA_LIST = 16
# Settings with these words in their names describe the budget, the host or the output.
_OTHER_NAMES = re.compile(
    r"(trial|time|timeout|worker|job|thread|proc|cpu|gpu|cuda|device|world|pid|port|host"
    r"|log|run|exp|verbose|secret|password)s?"
)
# These count only for a text, and not for a number such as `out_channels` or `max_tokens`.
_OTHER_NAMES_OF_TEXTS = re.compile(r"(out|output|token|key)s?")
_OTHER_TEXTS = re.compile(r"^(cuda|cpu|mps)|://")
_NAMES_OF_THE_TASK = (("lora", "rank"), ("model", "id"), ("time", "steps"), ("log", "target"))
# Unless the user has typed it, such a setting may come from the clock, a launcher or chance.
_VARYING_NAMES = re.compile(r"(rank|start|date|stamp|id)s?")
_NAMES_OF_PATHS = re.compile(r"(path|dir|folder|file)s?")
_VARYING_TEXTS = re.compile(r"^[./~]|\\|/.*/|\d{6}|(?=[a-f]*\d)[\da-f]{8}|\d[:-]\d|.{41}")
_NAMES_OF_OUTPUTS = re.compile(r"(?i)resum|(ckpt|checkpoint).|prev|last|cache|save|result|tmp|work")
_DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".feather", ".npy", ".npz", ".h5", ".xlsx", ".jsonl")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_MAX_SETTINGS_FILES, _MAX_SETTINGS_BYTES = 200, 100_000
_GROWING = ("append", "extend", "insert", "pop", "remove")

Fingerprints = Mapping[str, list[Any]]
Strip = Callable[[ast.AST], ast.AST]


def fingerprints(
    reached: Snapshot, trees: list[ast.AST], strip: Strip, own_study: str | None
) -> Fingerprints:
    """By variable. ``strip`` takes the budgets and the ranges out of a function's tree."""
    found = dict(islice(_arrays(reached), MAX_ARRAYS))
    return found | dict(islice(_settings(reached, trees, strip, own_study), MAX_SETTINGS))


def changed_data(now: Fingerprints, before: Fingerprints) -> Iterator[str]:
    for name in now.keys() & before.keys():
        (kind, *sums), (old_kind, *old_sums) = now[name], before[name]
        pairs = zip(np.reshape(sums, (-1, 2)), np.reshape(old_sums, (-1, 2)), strict=False)
        if kind != old_kind or any(abs(a - b).max() > ROUNDING * a[1] / 16 for a, b in pairs):
            yield name


def short_hash(text: str | bytes) -> str:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:12]


def _arrays(reached: Snapshot) -> Iterator[tuple[str, list[Any]]]:
    for watched in reached.watched.values():
        value, members = watched.value, list((watched.members or {}).values())
        is_list = type(value) in (list, tuple) and watched.size >= _SHORTEST_DATA_LIST
        if not (is_array(value) or (is_list and all(map(is_plain, members)))):
            continue
        with suppress(Exception):  # A sparse tensor, say, or one without data.
            sample = np.array(members) if is_list else sample_of(value, 1024)
            if sample.dtype.kind not in "biuf":
                sample = np.array([_number(item) for item in sample.tolist()])
            numbers = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
            weights = np.cos(np.arange(len(numbers)) ** 2.0)
            shape = str([watched.size] if is_list else list(value.shape))
            # On the second scale, a column of large numbers does not hide a change in the others.
            sums = [(each @ weights, abs(each).sum()) for each in (numbers, np.arcsinh(numbers))]
            yield watched.label[:80], [shape, *np.ravel(sums).tolist()]


def _settings(
    reached: Snapshot, trees: list[ast.AST], strip: Strip, own_study: str | None
) -> Iterator[tuple[str, list[Any]]]:
    """Small values, which a file of settings, the environment or a notebook may have given."""

    def names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[object]:
        found = (n for n in nodes if isinstance(getattr(n, "ctx", None), context))
        keys = ((getattr(n, "id", 0), getattr(n, "attr", 0), getattr(n, "slice", 0)) for n in found)
        return {getattr(key, "value", key) for each in keys for key in each}

    nodes = [node for tree in trees for node in ast.walk(tree)]
    kept = [node for tree in trees for node in ast.walk(strip(tree))]
    later = (tree for tree in trees if not getattr(tree, "name", "").endswith("init__"))
    in_trials = [n for tree in later if "optimize" not in calls_in(tree) for n in ast.walk(tree)]
    read = names(in_trials, ast.Load)
    changed = names((node for node in in_trials if type(node) is not ast.Name), ast.Store)
    # What only a constructor sets counts if the trials read it.
    stored = names((n for n in kept if type(n) is not ast.Name), ast.Store) - (read - changed)
    stored |= names(_made_by_constructors(trees), ast.Store)
    shown = (
        n
        for n in in_trials
        if type(n) is ast.JoinedStr or name_of(getattr(n, "func", None)) == "print"
    )
    used = names({*in_trials} - {part for node in shown for part in ast.walk(node)}, ast.Load)
    stored |= names(n.value for n in kept if type(n) is ast.Attribute and n.attr in _GROWING)
    declared = {name for n in kept if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    # Not the ends of a range, nor what the trials themselves change.
    left_out = ((names(nodes) - names(kept)) | declared | stored) - {0, None}
    followed: set[object] = {None}
    typed = functools.cache(_typed_text)
    for watched in reached.watched.values():
        is_variable = watched.path.startswith("&")
        if not (is_variable or watched.parent in followed) or watched.names & left_out:
            continue
        if (members := _settings_of(watched)) is None:
            continue
        if is_a(watched.value, "omegaconf", "DictConfig"):  # It has the whole program's settings.
            members = {k: v for k, v in members.items() if not read.isdisjoint(k.split("."))}
        else:
            followed.add(watched)
        is_in_code = not (watched.kind is dict or watched.kind.__name__.endswith("Namespace"))
        for key, value in members.items() if watched.size <= MAX_SETTINGS else ():
            *owners, name = str(key).split(".")
            is_own_study = is_a(value, "optuna", "Study") and value.study_name == own_study
            if is_own_study or not left_out.isdisjoint([*owners, name]):
                continue
            if is_in_code and name in used and NUMBER_OF_TRIALS.fullmatch(name):
                name = "repeats"  # The trials read it, so it may be no budget.
            with suppress(Exception):  # It is of some unusual subclass.
                if (text := _setting_text(name, value, typed)) is not None:
                    label = watched.label if is_variable else f"{watched.label}.{key}"
                    yield label[:80], [short_hash(text), 0.0, 0.0]


def _made_by_constructors(trees: list[ast.AST]) -> Iterator[ast.AST]:
    """What one assigns from a call that has none of its arguments, as a name from the clock."""
    for tree in trees:
        if isinstance(tree, ast.FunctionDef) and tree.name.endswith("init__"):
            given = {getattr(each, "arg", "self") for each in ast.walk(tree.args)} - {"self"}
            for node in (each for each in ast.walk(tree) if isinstance(each, ast.Assign)):
                if calls_in(node) and given.isdisjoint(map(name_of, ast.walk(node.value))):
                    yield from node.targets


def _settings_of(watched: Watched) -> dict[Any, Any] | None:
    """``None`` for an object that holds no settings, or whose attributes vary from run to run."""
    value, kind, members = watched.value, type(watched.value), watched.members or {}
    if kind is FunctionType and is_users(value.__globals__):
        parameters = inspect.signature(value, follow_wrapped=False).parameters.values()
        return {each.name: each.default for each in parameters}
    if kind is functools.partial:
        return {f"args[{index}]": each for index, each in enumerate(value.args)}
    if kind in (list, tuple, MethodType):  # Only what they hold may have settings.
        return {}
    if is_a(value, "omegaconf", "DictConfig"):
        return dict(_flat(sys.modules["omegaconf"].OmegaConf.to_container(value)))
    if is_a(value, "torch.utils.data", "DataLoader"):
        return {"batch_size": members.get("batch_size")}
    packages = {module_of(base).partition(".")[0] for base in kind.__mro__}
    is_own = is_users_class(value if kind is type else kind) and "optuna" not in packages
    is_own &= not is_a(value, "torch.nn", "Module")
    is_known = packages & {"sklearn", "pydantic"}
    is_plain_holder = kind in (dict, ModuleType, Variable) or kind.__name__.endswith("Namespace")
    return members if is_own or is_known or is_plain_holder else None


def _flat(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = f"{prefix}{key}"
        yield from _flat(value, f"{name}.") if type(value) is dict else [(name, value)]


def _setting_text(name: str, value: Any, typed: Callable[[], str]) -> str | None:
    """``None`` if it may describe the budget, the host or the moment, and not the task."""
    words = re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())

    def has_word(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words)) and tuple(words[-2:]) not in _NAMES_OF_THE_TASK

    if name.startswith("_"):
        return None
    if is_a(value, "optuna", "Study"):  # That of an earlier stage.
        with suppress(ValueError, RuntimeError):
            return repr(value.best_params)
    if is_a(value, "optuna.trial", "FrozenTrial"):
        return repr(value.params)
    if issubclass(type(value), str | PurePath) and (text := _name_of_input(str(value))):
        return text
    if has_word(_OTHER_NAMES) or (has_word(_VARYING_NAMES) and not _is_typed(name, value, typed())):
        return None
    if issubclass(type(value), int | float | np.integer | np.floating):
        is_clock = abs(value) >= 1e9 or (value % 1 and 0 <= time.monotonic() - value <= _age())
        return None if is_clock else f"{value:.6g}"
    if type(value) in (list, tuple) and len(value) < _SHORTEST_DATA_LIST:
        texts = [_setting_text(name, item, typed) for item in value if is_plain(item)]
        if None in texts or len(texts) < len(value):
            return None
        # A list of names may be in a set's order.
        return repr(sorted(value) if {*map(type, value)} == {str} else texts)
    if type(value) in (FunctionType, BuiltinFunctionType) or issubclass(type(value), type):
        return None if value.__name__ == name else str(value.__name__)
    if has_word(_OTHER_NAMES_OF_TEXTS) or not issubclass(type(value), str | PurePath | None):
        return None
    if value is None:  # On the next run it may name what this one has saved.
        may_be_set = has_word(_NAMES_OF_PATHS) or _NAMES_OF_OUTPUTS.search(f"{name}_")
        return None if may_be_set else "None"
    is_path = isinstance(value, PurePath) or has_word(_NAMES_OF_PATHS)
    is_path |= "/" in (text := str(value)) and os.path.isdir(text.partition("/")[0])  # noqa: PTH112
    may_vary = is_path or _VARYING_TEXTS.search(text)
    if _OTHER_TEXTS.search(text) or (may_vary and not _is_typed(name, value, typed())):
        return None
    # Another host may have the same data in another folder.
    return Path(text).name if text.endswith(_DATA_SUFFIXES) or text[:1] in "/~" else text


def _typed_text() -> str:
    """What the user has written that is no source file: a notebook's cells, and files of settings.

    Those lie in the working folder or beside the script, in a folder there such as ``configs``, or
    where an argument says.
    """
    main = vars(sys.modules["__main__"])
    texts = list(main.get("_ih", ()))  # IPython's input history.
    folders = {Path.cwd(), Path(main.get("__file__", "")).absolute().parent}
    nearby = (folder.glob(pattern) for pattern in ("*", "conf*/**/*") for folder in folders)
    paths = chain((Path(word.rpartition("=")[2]) for word in sys.argv), *nearby)
    for path in islice((p for p in paths if p.suffix in _SETTINGS_SUFFIXES), _MAX_SETTINGS_FILES):
        with suppress(OSError, ValueError):
            if _is_older_than_process(path) and path.stat().st_size < _MAX_SETTINGS_BYTES:
                texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)


def _is_typed(name: str, value: object, typed: str) -> bool:
    """Then it changes only by an edit. A number has many spellings, so it is found by its name."""
    if not issubclass(type(value), str | PurePath):
        return bool(re.search(rf"\b{re.escape(name)}\b['\"]? *[:=] *[-\[(\d]", typed))
    is_there = re.search(rf"(?<![\w-]){re.escape(str(value))}/?(?![\w/.-])", typed)
    return bool(is_there) and not _NAMES_OF_OUTPUTS.search(name)


def _name_of_input(text: str) -> str | None:
    """For a past date, and a data file that was there before the program began."""
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return text if (date.today() - date.fromisoformat(text)).days > 30 else None
    with suppress(OSError, ValueError):
        if (path := Path(text)).suffix in _DATA_SUFFIXES:
            return path.name if _is_older_than_process(path) else None
    return None


def _is_older_than_process(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _age()


def _age() -> float:
    """This process's, in seconds."""
    return time.time() - float(psutil.Process().create_time())


def _number(item: object) -> float:
    """Text stands for a number from 0 to 1. A path counts by its name, which any host shares."""
    if isinstance(item, int | float):
        return float(item)
    text = str(item).rpartition(os.sep)[2] if isinstance(item, str | bytes | os.PathLike) else ""
    return int(short_hash(text), 16) / 16**12
