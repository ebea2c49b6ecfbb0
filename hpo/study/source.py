"""A study's code: a hash of what in it can change a result, and what has changed since it ran."""

from __future__ import annotations

import ast
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, islice, product
from pathlib import Path
from typing import Any

import yaml
from optuna.trial import FrozenTrial

from ...storage import attrs
from ...storage.files import atomic_write, project_of, relocated
from ...trials.introspection import is_users
from ...trials.snapshot import Snapshot
from ...trials.syntax import called, calls_in, is_loop, name_of, parse, source_tree
from .config import (
    NO_FILE,
    RunnerConfig,
    ScriptSettings,
    StudyConfig,
    Target,
    as_asked,
    check_version,
)
from .copies import source_or_empty, stored_command
from .fingerprints import NUMBER_OF_TRIALS, Settings, changed_data, fingerprints, hash_of_text

VERSION = 1
READ_FILES = "read-files.json"
MAX_FILES = 200

_BUDGETS = ("n_trials", "trials", "total_epochs", "timeout", "n_jobs", "workers", "accept_changes")
_SUGGESTING = re.compile(r"suggest_(float|int|categorical|(log|discrete_)?uniform)")
_INSTALLED = ("site-packages", "dist-packages")
_COMPARED_BYTES = 16 << 20
_PLAIN_DATA = (".csv", ".tsv", ".npy", ".npz", ".parquet", ".feather")


@dataclass(frozen=True, kw_only=True)
class Code:
    """The code and the data that a call of ``optimize`` has reached."""

    files: Mapping[str, str] = field(default_factory=dict)
    """By name: a hash of what in the file can change a result. The first is the one that is run."""
    paths: Mapping[str, Path] = field(default_factory=dict)
    data: Mapping[str, list[Any]] = field(default_factory=dict)
    """The fingerprint of each variable."""
    left_by_trials: frozenset[str] = frozenset()
    """Those of them that differ only by what trials have done in this process."""
    packages: Mapping[str, str] = field(default_factory=dict)
    ranges: str = ""
    """A hash of the ``suggest_`` calls, which the files' hashes leave out."""

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The files and variables that are not as in a study's stored code."""
        files = dict(stored["files"])
        if files and self.files:  # The file that is run may have been renamed.
            files[next(iter(self.files))] = files.pop(stored["file"])
        found = [name for name, mark in self.files.items() if files.get(name, mark) != mark]
        edited = set(changed_data(self.data, stored["data"])) - self.left_by_trials
        return found + [f"the data in `{name}`" for name in sorted(edited)]


def read_code(
    target: Target,
    reached: Snapshot,
    apart_from: Iterable[Path],
    trees: Iterable[ast.AST] = (),
    own_study: str | None = None,
    programs: Iterable[Path] = (),
) -> Code:
    """For the Python code that this process has loaded. ``trees`` are of the functions reached.

    ``programs`` are the scripts that the trials may run.
    """
    main = [] if target == NO_FILE else [target.file]
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    modules = (each for each in loaded if each.get("__name__") != "__main__")
    others = {Path(each["__file__"]) for each in modules if is_users(each)} - {*main, *apart_from}
    code = code_of_files(main + _small_packages_first(others | {*programs}), target)
    versions = {
        name: str(version)
        for name, module in sorted(sys.modules.items())
        if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
        if isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str)
    }
    trees = list(trees)  # The fingerprints take the ranges out of them, so that comes later.
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    ranges = hash_of_text(_dump([call for call in calls if _SUGGESTING.fullmatch(called(call))]))
    script = (parse(source_or_empty(target.file)) or ast.Module([], [])) if main else None
    data = fingerprints(reached, Settings(trees, _Essentials().visit, script, own_study))
    files = code.files if main else {**_hashes_of_functions(reached), **code.files}
    return Code(files=files, paths=code.paths, data=data, packages=versions, ranges=ranges)


def code_of_files(paths: list[Path], target: Target = NO_FILE) -> Code:
    """With the user's modules that they import. The names are the same on any host."""
    base = _import_root(paths[0]) if paths else Path()
    roots = {path: _import_root(path) for path in paths}
    files, named, paths = {}, {}, list(roots)
    for path in islice(paths, MAX_FILES):  # The list grows meanwhile.
        mark, imports = digest(path, target)
        own = (each for each in (path.parent, roots[path], base) if each.name not in _INSTALLED)
        for root, stem in product(dict.fromkeys(own), imports):
            for file in map(os.path.normpath, (f"{root}/{stem}.py", f"{root}/{stem}/__init__.py")):
                if Path(file) not in roots and os.path.isfile(file):  # noqa: PTH113
                    roots[Path(file)] = roots[path]
                    paths.append(Path(file))
        folders = [base, *(Path(entry) for entry in sys.path if entry), roots[path], path.parent]
        name = path.relative_to(next(filter(path.is_relative_to, folders))).as_posix()
        if name not in files:
            files[name], named[name] = mark, path
    return Code(files=files, paths=named)


def _small_packages_first(files: Iterable[Path]) -> list[Path]:
    """So that a large library does not use up ``MAX_FILES`` before the user's own modules."""
    packages: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(each for each in files if each.is_absolute() and each.is_file()):
        root = _import_root(file)
        packages[root / file.relative_to(root).parts[0]].append(file)
    return [file for package in sorted(packages.values(), key=len) for file in package]


def _import_root(file: Path) -> Path:
    return next((p for p in file.parents if not (p / "__init__.py").exists()), file.parent)


def _imported_paths(tree: ast.AST) -> list[str]:
    """Each module or package that its imports may load, as a path without an ending."""
    found: set[str] = set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', None) or '.'}.{alias.name}".lstrip(".").split(".")
            up = "../" * (getattr(node, "level", 0) - 1)
            found.update(up + stem for stem in accumulate(parts, os.path.join))
    return sorted(stem for stem in found if stem.partition("/")[0] != "trialyard")


def _hashes_of_functions(reached: Snapshot) -> dict[str, str]:
    """Without a file, the code is the functions that the objective reaches."""
    marks = {}
    for function in reached.functions:
        tree = source_tree(function)
        mark = _hash_of_tree(tree) if tree else function.__code__.co_code.hex()[:200]
        marks[f"the function `{function.__qualname__}`"] = mark
    return {"the objective": next(iter(marks.values()), ""), **marks}


def _hash_of_tree(tree: ast.AST) -> str:
    return hash_of_text(_dump(_Essentials().visit(tree)))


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
    if stored:
        check_version(stored, VERSION, attrs.CODE)
    return stored


def describe(code: Code, number: int) -> dict[str, Any]:
    """What the database holds of the study's latest version. Trials note its ``number``."""
    folder, git = next((path.parent for path in code.paths.values()), None), ""
    with suppress(OSError, subprocess.SubprocessError):
        words = ["git", "rev-parse", "HEAD"]
        git = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=5).stdout
    return {
        "version": VERSION,
        "number": number,
        "file": next(iter(code.files), None),
        "files": dict(code.files),
        "data": dict(code.data),
        "packages": {"python": sys.version.split()[0], **dict(list(code.packages.items())[:100])},
        "git": git.strip() or None,
    }


def what_changed(
    system_attrs: Mapping[str, Any], options: RunnerConfig, script: ScriptSettings
) -> list[str]:
    """Since a study's trials last ran. One without stored code goes by the hash of its script."""
    if (stored := StudyConfig.load(system_attrs)) is None:
        return []
    now = as_asked(stored, options, script)
    found = ["the objective's name"] * (stored.function not in (None, now.function))
    if stored.other_arguments != now.other_arguments:
        found += ["the arguments"] * (stored.arguments not in (None, now.arguments))
    if (code := stored_code(system_attrs)) is None:
        return found or ["the script"] * (stored.fingerprint != now.fingerprint)
    found += script.code.differences(code) if script.code else []
    if stored.ranks not in (None, now.ranks):  # Other batches give other values.
        found.append(f"--nproc-per-trial, which was {stored.ranks}")
    return list(dict.fromkeys([*found, *changed_read_files(options.root / stored.folder)]))


def changed_read_files(study_folder: Path) -> list[str]:
    found = []
    for name, mark in _read_files(study_folder).items():
        with suppress(OSError):  # One that is missing may lie elsewhere on this host.
            if _mark_now(Path(name).absolute()) != mark:
                found.append(os.path.relpath(name))
    return list(dict.fromkeys(found))


def of_older_code(system_attrs: Mapping[str, Any], trials: Iterable[FrozenTrial]) -> str:
    """A sentence on those of the trials that ran another version than the latest, if any did."""
    latest = (stored_code(system_attrs) or {}).get("number")
    older = [t for t in trials if t.system_attrs.get(attrs.CODE_VERSION) not in (None, latest)]
    numbers = ", ".join(str(trial.number) for trial in older)
    return numbers and f"Trial {numbers} ran an earlier version of the study's code."


def note_read_files(
    study_folder: Path, read: set[Path], written: set[Path], began: float, called: float
) -> None:
    """What a trial has read, listed or imported. A change in that counts as changed code.

    Not what trials write. The set-up ran from when it ``began`` until it ``called`` ``optimize``.
    """
    with suppress(OSError):
        relative = {path for path in read if not path.is_absolute()}
        read = read - relative
        with_code = read & {Path.cwd(), *map(Path, sys.path)}
        folders = {path: path.stat().st_mtime for path in read - with_code if path.is_dir()}
        written = written | {folder for folder, at in folders.items() if at >= began}
        older = [p for p in read - written if p.is_file() and _is_input(p, began, called)]
        older += _patterns_like([p for p in older if p.parent in with_code and p.suffix != ".py"])
        older += [each for f in folders.keys() - written for each in _patterns_in(f, folders[f])]
        known = _read_files(study_folder) if older or written else {}
        marks = {
            name: mark
            for name, mark in known.items()
            if _holder(Path(name).absolute()) not in written
        }
        older = older[: max(MAX_FILES - len(marks), 0)]
        marks |= {str(path): _mark_now(path) for path in older}
        # By such a name, a runner in another folder would read that folder's file.
        by_name = {str(p): marks[str(p.absolute())] for p in relative if p.absolute() in older}
        is_new = not by_name.items() <= marks.items()
        if is_new and (stored_command(study_folder) or {}).get("cwd") == str(Path.cwd()):
            marks |= by_name
        if marks != known:
            with atomic_write(study_folder / READ_FILES, sync=False) as file:
                project = project_of(study_folder)
                json.dump({"version": VERSION, "files": marks, "project": project}, file)


def _is_input(path: Path, began: float, called: float) -> bool:
    """Of what the set-up writes, only tables and arrays count, unless they tell of this run."""
    if not (began <= (written_at := path.stat().st_mtime) < called and path.suffix in _PLAIN_DATA):
        return written_at < began
    with path.open("rb") as file:
        start = file.read(4096).decode("latin-1")
    return tempfile.gettempdir() not in start and time.strftime("%Y-%m-%d") not in start


def _patterns_like(files: Iterable[Path]) -> set[Path]:
    """Beside the code lie results too. So there, ``day-1.csv`` stands only for other days."""
    return {pattern for file in files if (pattern := _any_number(file)) != file}


def _any_number(file: Path) -> Path:
    return file.with_name(re.sub(r"\d+", "[0-9]*", file.stem) + file.suffix)


def _read_files(study_folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError):
        stored = json.loads((study_folder / READ_FILES).read_bytes())
        marks, now = {}, project_of(study_folder)
        for name, mark in stored["files"].items() if stored["version"] == VERSION else ():
            moved = relocated(name, stored.get("project"), now)
            marks[moved if _holder(Path(moved)).exists() else name] = mark
        return marks
    return {}


@functools.lru_cache(MAX_FILES)
def _patterns_in(folder: Path, written_at: float) -> list[Path]:
    """Such as ``folder/*.png``. A later file of another kind is more likely a result than data."""
    suffixes = Counter(path.suffix for path in folder.glob("[!.]*"))
    return [folder / f"*{suffix}" for suffix, _ in suffixes.most_common(3)]


def _holder(path: Path) -> Path:
    """The file itself, or the folder of a pattern."""
    return path.parent if "*" in path.stem else path


def _mark_now(path: Path) -> str:
    return _mark(path, _holder(path).stat().st_mtime_ns)


@functools.lru_cache(MAX_FILES)
def _mark(path: Path, written_at: int) -> str:
    if "*" in path.stem:
        found = (each for each in path.parent.glob("[!.]*") if each.suffix == path.suffix)
        found = (each for each in found if path.stem == "*" or _any_number(each) == path)
        return hash_of_text(repr(sorted(each.name for each in found)))
    if path.suffix in (".py", ".yaml", ".yml") and path.stat().st_size < 1 << 20:
        return digest(path, NO_FILE)[0]
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{zlib.crc32(file.read(_COMPARED_BYTES))}"


def digest(path: Path, target: Target) -> tuple[str, list[str]]:
    """A hash of what in the file can change a result, and the modules that it imports."""
    objective = (target.name or "objective").split(".")[0] if path == target.file else None
    return _digest(source_or_empty(path), path.suffix, objective)


@functools.lru_cache(MAX_FILES)  # Each call of `optimize` asks again.
def _digest(text: bytes, suffix: str, objective: str | None) -> tuple[str, list[str]]:
    """``objective`` is given for the file that is run."""
    if suffix == ".py" and (tree := parse(text)):
        imports = _imported_paths(tree)
        if objective:
            _drop_what_follows(tree)
            _drop_unused(_Essentials().visit(tree), keep=objective)
        return _hash_of_tree(tree), imports
    if suffix.lower() in (".yaml", ".yml"):
        with suppress(yaml.YAMLError, TypeError, AttributeError, ValueError):
            content = yaml.safe_load(text)
            if "command" in content:  # Of a sweep's parameters, only the names are code.
                content["parameters"] = dict.fromkeys(content.get("parameters") or ())
            return hash_of_text(json.dumps(content, sort_keys=True, default=str)), []
    return hash_of_text(text), []


class _Essentials(ast.NodeTransformer):
    """Drops docstrings, budgets, and the ranges of parameters."""

    _may_hold_a_budget = True

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._may_hold_a_budget
        self._may_hold_a_budget = node.name == "__init__" or "optimize" in calls_in(node)
        self.generic_visit(node)
        self._may_hold_a_budget = outer
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        is_budget = self._may_hold_a_budget and NUMBER_OF_TRIALS.fullmatch(str(name_of(target)))
        if is_budget and isinstance(node.value, ast.Constant):
            node.value = ast.Constant(0)
        return self.generic_visit(node)

    visit_AnnAssign = visit_Assign  # noqa: N815

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name, is_method = called(node), isinstance(node.func, ast.Attribute)
        flags = (str(getattr(each, "value", "")) for each in node.args)
        if name == "add_argument" and any(map(NUMBER_OF_TRIALS.fullmatch, flags)):
            node.keywords = []
        if is_method and _SUGGESTING.fullmatch(name):
            node.args, node.keywords = node.args[:1], [k for k in node.keywords if k.arg == "name"]
        elif name == "optimize":
            if is_method and len(node.args) == 2 and "study" in ast.dump(node.func).lower():
                del node.args[1]  # It is `n_trials`.
            node.keywords = [k for k in node.keywords if k.arg not in _BUDGETS]
        return self.generic_visit(node)


def _drop_what_follows(tree: ast.Module) -> None:
    """The statements after the last ``optimize``, unless a loop or a second call comes back."""
    nodes, calls = list(ast.walk(tree)), calls_in(tree)
    optimizing = (n for n in nodes if isinstance(n, ast.Call) and called(n) == "optimize")
    if not any(re.search("(?i)study|trial|objective", ast.unparse(call)) for call in optimizing):
        return  # It is another library's, as in `ipex.optimize(model)`.
    in_loops = {name for node in nodes if is_loop(node) for name in calls_in(node)}
    functions = [(node.name, calls_in(node)) for node in nodes if isinstance(node, ast.FunctionDef)]
    leading = {"optimize"}
    for _ in range(3):
        leading |= {name for name, own in functions if leading.intersection(own)}

    def cut(block: ast.AST) -> None:
        body = getattr(block, "body", [])
        found = [node for node in body if leading.intersection(calls_in(node))]
        for node in found:
            name = node.name if isinstance(node, ast.FunctionDef) else None
            if name and name not in in_loops and calls.count(name) == calls.count("optimize") == 1:
                cut(node)
        if run := [node for node in found if not isinstance(node, ast.FunctionDef | ast.ClassDef)]:
            del body[body.index(run[-1]) + 1 :]
            if isinstance(body[-1], ast.If | ast.With | ast.Try):
                cut(body[-1])

    cut(tree)


def _drop_unused(tree: ast.Module, keep: str) -> None:
    """Definitions that only the dropped code has used, such as ``N_TRIALS`` or a plot."""

    def is_unused(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            return node.name not in used
        if isinstance(node, ast.Import | ast.ImportFrom):
            return all((a.asname or a.name).split(".")[0] not in used for a in node.names)
        if isinstance(node, ast.Assign) and not any(calls_in(node)):
            names = [n for target in node.targets for n in getattr(target, "elts", [target])]
            return all(isinstance(name, ast.Name) and name.id not in used for name in names)
        return False

    while True:
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        used = {keep, "*", *(name.id for name in names if isinstance(name.ctx, ast.Load))}
        if used & {"globals", "eval"} or not any(map(is_unused, tree.body)):
            return
        tree.body = [node for node in tree.body if not is_unused(node)]
