"""A study's code: what it is, whether it has changed, and the private copy that the study keeps.

::

    DIR/train-3f9a1c2e/source/     only its owner can read this folder
        command.json               the file, the working folder and the arguments
        1/  2/                     the user's own files, for each version of the code
"""

from __future__ import annotations

import ast
import hashlib
import json
import linecache
import os
import re
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import yaml

from ...storage import attrs
from ...storage.files import atomic_write
from ...trials.snapshot import Snapshot, is_array, is_plain, is_users, is_users_class, sample_of
from ..errors import UsageError
from .config import NO_FILE, Target

VERSION = 1
FOLDER = "source"
# Past this size in all, a version keeps only its files' hashes.
MAX_COPIED_BYTES = 20 << 20
MAX_FILES = 200
MAX_ARRAYS = 40
MAX_SETTINGS = 100
ROUNDING = 1e-4

_BUDGETS = ("n_trials", "trials", "total_epochs", "timeout", "n_jobs", "workers", "accept_changes")
_SUGGESTING = re.compile(r"suggest_(float|int|categorical|(log|discrete_)?uniform)")
_SHORTEST_DATA_LIST = 16
# Settings with such names or values describe the budget, the host or the moment, and not the task.
_OTHER_NAMES = {
    *(
        "trial",
        "time",
        "timeout",
        "worker",
        "job",
        "thread",
        "proc",
        "cpu",
        "gpu",
        "cuda",
        "device",
    ),
    *(
        "rank",
        "world",
        "pid",
        "port",
        "host",
        "path",
        "dir",
        "folder",
        "file",
        "out",
        "output",
        "log",
    ),
    *(
        "run",
        "exp",
        "start",
        "date",
        "stamp",
        "verbose",
        "id",
        "token",
        "key",
        "secret",
        "password",
    ),
}
_OTHER_TEXTS = re.compile(r"[/\\]|\d{6}|\d[:-]\d|^(cuda|cpu|mps)|.{41}")


@dataclass(frozen=True, kw_only=True)
class Code:
    """The code and the data that a call of ``optimize`` has reached."""

    files: Mapping[str, str] = field(default_factory=dict)
    """By name: a hash of what in the file can change a result. The first is the one that is run."""
    paths: Mapping[str, Path] = field(default_factory=dict)
    data: Mapping[str, list[Any]] = field(default_factory=dict)
    """By variable: its shape, and two sums over a sample of its items."""
    packages: Mapping[str, str] = field(default_factory=dict)

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The files and variables that are not as in a study's stored code."""
        files, data = dict(stored["files"]), stored["data"]
        if files and self.files:  # The file that is run may have been renamed.
            files[next(iter(self.files))] = files.pop(stored["file"])
        found = [name for name, mark in self.files.items() if files.get(name, mark) != mark]
        for name in self.data.keys() & data.keys():
            (kind, total, size), (old_kind, old_total, old_size) = self.data[name], data[name]
            gap = max(abs(total - old_total), abs(size - old_size))
            if kind != old_kind or gap > ROUNDING * size / 16:
                found.append(f"the data in `{name}`")
        return found


def read_code(
    target: Target, reached: Snapshot, apart_from: Iterable[Path], trees: Iterable[ast.AST] = ()
) -> Code:
    """For the Python code that this process has loaded. ``trees`` are of the functions reached."""
    main, function = None if target == NO_FILE else target.file, target.name
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    modules = (each for each in loaded if each.get("__name__") != "__main__")
    files = [Path(each["__file__"]) for each in modules if is_users(each)]
    paths = [*filter(None, [main]), *sorted(set(files) - {main, *apart_from})]
    paths = [path for path in paths if path == main or (path.is_absolute() and path.is_file())]
    names = _names(_with_imports(paths))
    hashes = {
        name: hash_of_file(path, function, is_main=path == main) for name, path in names.items()
    }
    versions = {
        name: str(version)
        for name, module in sorted(sys.modules.items())
        if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
        if isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str)
    }
    data = dict(_fingerprints(reached)) | dict(islice(_settings(reached, trees), MAX_SETTINGS))
    return Code(files=hashes, paths=names, data=data, packages=versions)


def code_of_sweep(sweep_file: Path, programs: Iterable[Path]) -> Code:
    names = _names(_with_imports([sweep_file, *programs]))
    hashes = {name: hash_of_file(path, None, is_main=False) for name, path in names.items()}
    return Code(files=hashes, paths=names)


def hash_of_tree(tree: ast.AST | str) -> str:
    text = tree if isinstance(tree, str) else _dump(_Essentials().visit(tree))
    return _hash(text.encode(errors="replace"))


def _dump(node: object) -> str:
    """As ``ast.dump``, but the same in every version of Python."""
    if isinstance(node, list):
        return f"[{', '.join(map(_dump, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (
        f"{name}={_dump(value)}"
        for name, value in ast.iter_fields(node)
        if not (value is None and getattr(type(node), name, ...) is None)
        and (value or name != "type_params")
    )
    return f"{type(node).__name__}({', '.join(fields)})"


def stored_code(system_attrs: Mapping[str, Any]) -> dict[str, Any] | None:
    """``None`` for a study that keeps only a hash of its script."""
    stored: dict[str, Any] | None = system_attrs.get(attrs.CODE)
    if stored and stored["version"] != VERSION:
        raise UsageError("This study's code was stored by a later release. Upgrade trialyard.")
    return stored


def describe(code: Code, number: int) -> dict[str, Any]:
    """What the database holds of the study's latest version. Trials note its ``number``."""
    main, git = next(iter(code.paths.values()), Path.cwd() / "_"), None
    with suppress(OSError, subprocess.SubprocessError):
        words = ["git", "rev-parse", "HEAD"]
        git = subprocess.run(
            words, cwd=main.parent, capture_output=True, text=True, timeout=5
        ).stdout
    return {
        "version": VERSION,
        "number": number,
        "file": next(iter(code.files), None),
        "files": dict(code.files),
        "data": dict(code.data),
        "packages": {"python": sys.version.split()[0], **dict(list(code.packages.items())[:100])},
        "git": (git or "").strip() or None,
    }


def keep_source(study_folder: Path, number: int, code: Code, command: Mapping[str, Any]) -> None:
    """A version's files are replaced by any later ones that differ only in comments or ranges."""
    study_folder.mkdir(parents=True, exist_ok=True)
    (folder := study_folder / FOLDER).mkdir(mode=0o700, exist_ok=True)
    copy_files(code.paths, folder / str(number))
    paths = {name: str(path) for name, path in code.paths.items()}
    with atomic_write(folder / "command.json", private=True, sync=False) as file:
        json.dump({"version": VERSION, "number": number, "paths": paths, **command}, file)


def copy_files(paths: Mapping[str, Path], folder: Path) -> None:
    sizes = (path.stat().st_size for path in paths.values() if path.exists())
    for name, path in paths.items() if sum(sizes) <= MAX_COPIED_BYTES else ():
        (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if _read(copy) != (text := _read(path)) or not copy.exists():
            with atomic_write(copy, "wb", private=True, sync=False) as file:
                file.write(text)


def stored_command(study_folder: Path) -> dict[str, Any] | None:
    """With ``copies``: each original's path, and that of its copy. ``None`` if it is not here."""
    with suppress(OSError, ValueError):
        command: dict[str, Any] = json.loads((study_folder / FOLDER / "command.json").read_bytes())
        folder = study_folder / FOLDER / str(command["number"])
        copies = {path: str(folder / name) for name, path in command["paths"].items()}
        return command | {"copies": {p: copy for p, copy in copies.items() if Path(copy).exists()}}
    return None


_copies: dict[str, str] = {}


def use_copies(copies: Mapping[str, str]) -> None:
    """Load these copies under the originals' names, so that paths from ``__file__`` work."""
    if not copies:
        return
    _copies.update(copies)
    stock = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, name: str) -> Any:
        if self.path not in _copies:
            return stock(self, name)
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    for original, copy in copies.items():
        linecache.cache[original] = (0, None, linecache.getlines(copy), original)
    sys.path.append(str(Path(next(iter(copies.values()))).parent))  # For a file that is gone.


def read_source(path: Path) -> bytes:
    return Path(_copies.get(str(path), path)).read_bytes()


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return read_source(path)
    return b""


def _names(paths: list[Path]) -> dict[str, Path]:
    """Names that are the same on any host: each path from the folder of the first."""
    base = paths[0].parent if paths else Path()
    while (base / "__init__.py").exists() and base != base.parent:
        base = base.parent
    names: dict[str, Path] = {}
    for path in paths[:MAX_FILES]:
        roots = [base, *(Path(entry) for entry in sys.path if entry), path.parent]
        root = next(root for root in roots if path.is_relative_to(root))
        names.setdefault(path.relative_to(root).as_posix(), path)
    return names


def _hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


def _parse(text: bytes) -> ast.Module | None:
    with (
        suppress(SyntaxError, ValueError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(text)
    return None


def _with_imports(paths: list[Path]) -> list[Path]:
    """With the modules beside them that they import, if only when a function is called."""
    for path in paths:  # The list grows meanwhile.
        names = _imports(_parse(_read(path))) if path.suffix == ".py" else ()
        beside = (path.parent / f"{name.replace('.', '/')}.py" for name in names)
        paths += [file for file in dict.fromkeys(beside) if file not in paths and file.is_file()]
    return paths


def _imports(tree: ast.Module | None) -> Iterator[str]:
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def hash_of_file(path: Path, function: str | None, *, is_main: bool) -> str:
    text = _read(path)
    if path.suffix == ".py" and (tree := _parse(text)):
        if is_main:
            _drop_what_follows(tree)
            _drop_unused(_Essentials().visit(tree), keep=(function or "objective").split(".")[0])
        return hash_of_tree(tree)
    if path.suffix.lower() in (".yaml", ".yml"):
        with suppress(yaml.YAMLError, TypeError, AttributeError):
            content = yaml.safe_load(text)
            if "command" in content:  # Of a sweep's parameters, only a fixed value is code.
                given = content.get("parameters") or {}
                fixed = {k: None if isinstance(v, dict | list) else v for k, v in given.items()}
                content["parameters"] = fixed
            return _hash(json.dumps(content, sort_keys=True, default=str).encode())
    return _hash(text)


class _Essentials(ast.NodeTransformer):
    """Drops docstrings, budgets, and the ranges of parameters."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _called(node)
        is_method = isinstance(node.func, ast.Attribute)
        if is_method and _SUGGESTING.fullmatch(name):
            node.args, node.keywords = node.args[:1], [k for k in node.keywords if k.arg == "name"]
        elif name == "optimize":
            if is_method and len(node.args) == 2 and "study" in ast.dump(node.func).lower():
                del node.args[1]  # It is `n_trials`.
            node.keywords = [k for k in node.keywords if k.arg not in _BUDGETS]
        return self.generic_visit(node)


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", getattr(function, "id", "")))


def _drop_what_follows(tree: ast.Module) -> None:
    """The statements after the last ``optimize``, unless a loop or a second call comes back."""
    nodes = list(ast.walk(tree))
    calls = Counter(map(_called, nodes))
    leading = {"optimize"}
    for _ in range(3):
        functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
        leading |= {f.name for f in functions if leading & set(map(_called, ast.walk(f)))}

    def cut(block: ast.AST) -> None:
        body = getattr(block, "body", [])
        found = [at for at, node in enumerate(body) if leading & set(map(_called, ast.walk(node)))]
        for at in found:
            name = body[at].name if isinstance(body[at], ast.FunctionDef) else None
            if name and calls[name] == calls["optimize"] == 1 and not is_in_loop(name):
                cut(body[at])
        if last := [at for at in found if not isinstance(body[at], ast.FunctionDef | ast.ClassDef)]:
            del body[last[-1] + 1 :]
            if isinstance(body[-1], ast.If | ast.With | ast.Try):
                cut(body[-1])

    def is_in_loop(name: str) -> bool:
        loops = (n for n in nodes if isinstance(n, ast.For | ast.While) or hasattr(n, "generators"))
        return any(name in map(_called, ast.walk(loop)) for loop in loops)

    cut(tree)


def _drop_unused(tree: ast.Module, keep: str) -> None:
    """Definitions that only the dropped code has used, such as ``N_TRIALS`` or a plot."""

    def is_unused(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            return node.name not in used
        if isinstance(node, ast.Import | ast.ImportFrom):
            return all((a.asname or a.name).split(".")[0] not in used for a in node.names)
        if isinstance(node, ast.Assign) and not any(map(_called, ast.walk(node))):
            names = [n for target in node.targets for n in getattr(target, "elts", [target])]
            return all(isinstance(name, ast.Name) and name.id not in used for name in names)
        return False

    while True:
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        used = {keep, "*", *(name.id for name in names if isinstance(name.ctx, ast.Load))}
        if used & {"globals", "eval"} or not any(map(is_unused, tree.body)):
            return
        tree.body = [node for node in tree.body if not is_unused(node)]


def _fingerprints(reached: Snapshot) -> Iterator[tuple[str, list[Any]]]:
    count = 0
    for watched in reached.watched.values():
        value, members = watched.value, list((watched.members or {}).values())
        is_list = type(value) in (list, tuple) and watched.size >= _SHORTEST_DATA_LIST
        if count == MAX_ARRAYS or not (
            is_array(value) or (is_list and all(map(is_plain, members)))
        ):
            continue
        with suppress(Exception):  # A sparse tensor, say, or one without data.
            sample = np.array(members) if is_list else sample_of(value, 1024)
            if sample.dtype.kind not in "biuf":
                sample = np.array([_number(item) for item in sample.tolist()])
            numbers = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
            weights = np.cos(np.arange(len(numbers)) ** 2.0)
            shape = str([watched.size] if is_list else list(value.shape))
            yield watched.label[:80], [shape, float(numbers @ weights), float(abs(numbers).sum())]
            count += 1


def _settings(reached: Snapshot, trees: Iterable[ast.AST]) -> Iterator[tuple[str, list[Any]]]:
    """Plain values, which a file of settings or the environment may have given."""

    def names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[object]:
        found = (n for n in nodes if isinstance(getattr(n, "ctx", None), context))
        keys = ((getattr(n, "id", 0), getattr(n, "attr", 0), getattr(n, "slice", 0)) for n in found)
        return {getattr(key, "value", key) for each in keys for key in each}

    trees = list(trees)
    nodes = [node for tree in trees for node in ast.walk(tree)]
    kept = [node for tree in trees for node in ast.walk(_Essentials().visit(tree))]
    declared = {name for n in kept if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    stored = names((node for node in kept if not isinstance(node, ast.Name)), ast.Store)
    # Not the ends of a range, nor what the trials themselves change.
    left_out = ((names(nodes) - names(kept)) | declared | stored) - {0, None}
    followed: set[object] = {None}
    for watched in reached.watched.values():
        kind, is_variable = type(watched.value), watched.path.startswith("&")
        is_own = kind in (dict, ModuleType) or kind.__name__.endswith("Namespace") or is_variable
        is_own |= is_users_class(kind) and len(kind.__mro__) == 2
        if not (is_own and (is_variable or watched.parent in followed)) or watched.names & left_out:
            continue
        followed.add(watched)
        for key, value in (watched.members or {}).items() if watched.size <= MAX_SETTINGS else ():
            if key not in left_out and (text := _setting_text(str(key), value)) is not None:
                label = watched.label if is_variable else f"{watched.label}.{key}"
                yield label[:80], [hash_of_tree(text), 0.0, 0.0]


def _setting_text(name: str, value: object) -> str | None:
    words = re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if name.startswith("_") or _OTHER_NAMES & {*words, *(word.removesuffix("s") for word in words)}:
        return None
    if isinstance(value, int | float):
        return f"{value:.6g}" if abs(value) < 1e9 else None  # A larger one may be the time.
    return value if isinstance(value, str) and not _OTHER_TEXTS.search(value) else None


def _number(item: object) -> float:
    """Text stands for a number from 0 to 1. A path counts by its name, which any host shares."""
    if isinstance(item, int | float):
        return float(item)
    text = str(item).rpartition(os.sep)[2] if isinstance(item, str | bytes | os.PathLike) else ""
    return int(_hash(text.encode(errors="replace")), 16) / 16**12
