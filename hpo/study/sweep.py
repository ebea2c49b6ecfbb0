"""Reading and checking a sweep file. What it describes is an objective, which runs a command.

The file is read as YAML nodes, which know their lines and leave every value as it was typed. YAML's
own types would make text of ``1e-4``, and a truth value of ``no``. A mistake is refused with its
line, before any study is made.
"""

from __future__ import annotations

import difflib
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any

import yaml
from optuna import Trial
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ...observers.formatting import escape_controls
from ...storage import attrs
from ...storage.secrets import mask, remember_secrets_in
from ...trials.command import options as checks
from ...trials.command.driver import run_checked
from ...trials.command.failures import EveryTrialWouldFail, WrongMonitor
from ...trials.command.options import CommandOptions
from ...trials.context import current_context
from ..errors import UsageError
from .config import Target
from .copies import edited_files, source_or_empty, submitted_copies, with_copy
from .fingerprints import DATA_SUFFIXES, process_start
from .param_values import literal
from .source import note_read_files

MAX_BYTES = 100_000
"""Of the file, and of its content with every alias written out."""
MAX_DEPTH = 20

_TOO_LARGE = (
    f"larger than {MAX_BYTES // 1000} kB, the limit for a sweep file. For a space that large, call "
    "trialyard.run_command from an objective."
)
_BLANK = ("", "~", "null")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_OTHER_SPELLINGS = {"min": "low", "max": "high", "metric": "monitor", "goal": "direction"}


class SweepProblem(Exception):
    def __init__(self, where: Node | int | None, text: str) -> None:
        super().__init__(text)
        self.line = where.start_mark.line + 1 if isinstance(where, Node) else where


def _read_document(file: Path) -> Node:
    try:
        with Path(submitted_copies().get(str(file), file)).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SweepProblem(None, f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise SweepProblem(None, f"It is {_TOO_LARGE}")
    try:
        _check_size(data)
        documents = [node for node in yaml.compose_all(data, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SweepProblem(line, "This is not plain text in UTF-8. Save it as that.") from None
    if not documents:
        raise SweepProblem(None, "It is empty. It needs a command, a monitor and parameters.")
    if len(documents) > 1:
        raise SweepProblem(documents[1], "A second document begins here. A file holds one sweep.")
    return documents[0]


def _entries(node: Node, what: str, known: Sequence[str] = ()) -> dict[str, tuple[Node, Node]]:
    """Each key's node and its value's, by name. ``what`` says how the mapping should look."""
    if not isinstance(node, MappingNode):
        raise SweepProblem(node, what)
    merged: dict[str, tuple[Node, Node]] = {}
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        name = _text_of(key, "A key").strip()
        if name == "<<":
            for part in value.value if isinstance(value, SequenceNode) else [value]:
                merged = _entries(part, what, known) | merged
        elif name in own:
            raise SweepProblem(key, f"{name!r:.60} is given a second time. Remove one.")
        elif known and name not in known:
            likely = difflib.get_close_matches(_OTHER_SPELLINGS.get(name, name.lower()), known, n=1)
            remedy = f"The keys here are {', '.join(known)}."
            remedy = f"Did you mean {likely[0]!r}?" if likely else remedy
            remedy = "Put a space after the colon." if ":" in name else remedy
            raise SweepProblem(key, f"The key {name!r:.60} is unknown. {remedy}")
        else:
            own[name] = key, value
    return merged | own


def _text_of(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise SweepProblem(
            node, f"{what} must be one value. If it begins with {{ or [, put it in quotes."
        )
    return str(node.value)


def _number(node: Node, what: str) -> int | float:
    typed = _text_of(node, what).strip()
    value = literal(re.sub(r"(?<=\d)_(?=\d)", "", typed))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e308:
        raise SweepProblem(node, f"{what} must be a number, such as 0.001, not {typed!r:.60}.")
    return value


def _truth(node: Node) -> bool | None:
    return _TRUTH.get(node.value.strip().lower()) if isinstance(node, ScalarNode) else None


def _check_size(data: bytes) -> None:
    """By the parser's events, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.BaseLoader):
        line = event.start_mark.line + 1 if event.start_mark else None
        if getattr(event, "tag", None):
            raise SweepProblem(line, "A tag has no meaning here. For text, use quotes.")
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_BYTES + 1 if is_recursive else sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > MAX_BYTES:
            raise SweepProblem(line, f"With its aliases written out, the file is {_TOO_LARGE}")
        if len(opened) > MAX_DEPTH:
            raise SweepProblem(line, f"This is nested more than {MAX_DEPTH} deep. Flatten it.")


def _syntax_problem(error: yaml.MarkedYAMLError) -> SweepProblem:
    """Without the line's text, which may hold a secret."""
    is_unclosed = any(word in str(error.context) for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if is_unclosed else error.problem_mark
    if r"'\t'" in str(error.problem):
        mark, remedy = error.problem_mark, "Write spaces in place of tabs."
    elif "escape" in str(error.problem):
        remedy = "Put a value that holds a backslash in single quotes."
    else:
        remedy = (
            "Check the indentation and the brackets, and put a value in single quotes if it "
            "begins with { or holds ': '."
        )
    line = mark.line + 1 if mark else None
    return SweepProblem(line, f"This is not YAML: {error.problem}. {remedy}")


ChoiceValue = str | int | float | bool | list["ChoiceValue"] | None

_RANGE_KEYS = ("low", "high", "log", "step")
_WORDS: dict[str, ChoiceValue] = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class RangeParameter:
    low: Any
    high: Any
    step: Any
    log: bool
    is_integer: bool

    def suggest(self, trial: Trial, name: str) -> str:
        low, high, step, log = self.low, self.high, self.step, self.log
        if self.is_integer:
            return str(trial.suggest_int(name, low, high, step=step or 1, log=log))
        return repr(float(trial.suggest_float(name, low, high, step=step, log=log)))


@dataclass(frozen=True)
class ChoiceParameter:
    values: list[Any]
    texts: list[str | tuple[str, ...]]
    """The study holds the value, and the program is given it as it was typed."""

    def suggest(self, trial: Trial, name: str) -> str | tuple[str, ...]:
        with warnings.catch_warnings(action="ignore"):  # Optuna doubts that a list can be stored.
            return self.texts[self.values.index(trial.suggest_categorical(name, self.values))]


SweepParameter = RangeParameter | ChoiceParameter


def _read_parameter(name: str, key: Node, node: Node) -> SweepParameter:
    if isinstance(node, SequenceNode):
        return _choices(name, node)
    name = f"{name!r:.60}"
    how = f"Write {name} as a range, {{low: 0.1, high: 0.9}}, or as a list, [32, 64]."
    if isinstance(node, ScalarNode):
        raise SweepProblem(key, how)
    given = {part: value for part, (_, value) in _entries(node, how, _RANGE_KEYS).items()}
    if missing := [part for part in ("low", "high") if part not in given]:
        raise SweepProblem(key, f"The range of {name} needs {' and '.join(missing)}.")
    low, high = (_number(given[part], part) for part in ("low", "high"))
    step = _number(given["step"], "step") if "step" in given else None
    log = _truth(given["log"]) if "log" in given else False
    is_integer = all(isinstance(each, int) for each in (low, high, step or 1))
    if log is None:
        raise SweepProblem(given["log"], "log must be true or false.")
    if low > high:
        raise SweepProblem(key, f"In {name}, low ({low}) is above high ({high}). Swap them.")
    if log and low <= 0:
        raise SweepProblem(key, f"With log: true, low must be above 0, and in {name} it is {low}.")
    if is_integer and (low, high, step) == (0, 1, None):
        raise SweepProblem(
            key,
            f"The range of {name} is ambiguous. Write low: 0.0 for any number from 0 to 1, or the "
            "list [0, 1] for just those two.",
        )
    if step is not None and log and not (is_integer and step == 1):
        raise SweepProblem(key, f"{name} has both step and log, which exclude each other.")
    if step is not None and (step <= 0 or 0 < high - low < step * (1 - 1e-9)):
        raise SweepProblem(given["step"], "step must be above 0, and at most high minus low.")
    if is_integer and max(abs(low), abs(high)) > 2**53:
        raise SweepProblem(key, f"The integers of {name} must lie within 2**53 of 0.")
    return RangeParameter(low, high, step, log, is_integer)


def _choices(name: str, node: SequenceNode) -> ChoiceParameter:
    choices: dict[object, tuple[ChoiceValue, Any]] = {}
    for item in node.value:
        value, text = _choice(item)
        if (key := tuple(value) if isinstance(value, list) else value) in choices:
            raise SweepProblem(
                item,
                f"The choices {choices[key][1]!r:.60} and {text!r:.60} of {name!r:.60} are the "
                "same value. Remove one, or put it in quotes. A decimal mark is a point.",
            )
        choices[key] = value, text
    if not choices:
        raise SweepProblem(node, f"{name!r:.60} has no choices. List some, as in [32, 64].")
    return ChoiceParameter(*map(list, zip(*choices.values(), strict=True)))


def _choice(node: Node, *, may_be_list: bool = True) -> tuple[ChoiceValue, Any]:
    """Its value, and its text or texts."""
    if may_be_list and isinstance(node, SequenceNode):
        items = [_choice(item, may_be_list=False) for item in node.value]
        return [value for value, _ in items], tuple(text for _, text in items)
    if "\0" in (text := _text_of(node, "A choice" if may_be_list else "An item of a choice")):
        raise SweepProblem(node, "A choice holds a NUL character. Remove it.")
    value = text if getattr(node, "style", None) else _typed(text)
    return value, "null" if value is None else text


def _typed(text: str) -> ChoiceValue:
    """``no``, ``off`` and ``none`` stay text, and so does a name such as ``007``."""
    if text.lower() in _WORDS or text == "~":
        return _WORDS.get(text.lower())
    value = literal(text)
    is_number = isinstance(value, int | float) and abs(value) < 1e308
    return value if is_number and not re.match(r"0\d", text) else text


_SHELL = re.compile(r"(ba|da|z|k|c|tc|fi)?sh")
_INTERPRETER = re.compile(rf"python[\d.]*|torchrun|Rscript|julia|node|perl|ruby|{_SHELL.pattern}")
_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb")
_SOURCE_SUFFIXES = (*_SCRIPT_SUFFIXES, ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
_LARGEST_SOURCE = 1 << 20  # Of a file that is not known as a program or its settings.


def _check_program(words: Sequence[str], folder: Path, sweep_folder: Path, on_path: bool) -> None:
    """Paths start from ``folder``. Without ``on_path``, a program may yet be put on the PATH."""

    def missing(problem: str, name: str, remedy: str) -> ValueError:
        beside = "It lies beside the sweep file: run trialyard in that folder."
        return ValueError(f"{problem} {beside if _exists(sweep_folder / name) else remedy}")

    if re.match(r"\w+=", program := words[0]):
        raise ValueError(
            "No shell runs the command, so it cannot begin with a variable. Put env before it."
        )
    is_path = "/" in program
    if (on_path or is_path) and not shutil.which(folder / program if is_path else program):
        if _exists(folder / program):
            raise ValueError(
                f"The program {program!r:.80} cannot be run as it is. Put its interpreter first, "
                "as in `python train.py`; or make it executable, and begin its path with ./."
            )
        remedy = "Install it, or give its path."
        raise missing(f"The program {program!r:.80} was not found.", program, remedy)
    script = next((word for word in words[1:] if word != "-u"), "")
    is_script = script.lower().endswith(_SCRIPT_SUFFIXES) and not re.search("^-|[{}]", script)
    if is_script and _INTERPRETER.fullmatch(Path(program).name) and not _exists(folder / script):
        remedy = "A path starts from the folder that you are in."
        raise missing(f"The script {script!r:.80} does not exist.", script, remedy)


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # `Path.exists` raises if it is denied.


def _check_no_text_for_a_shell(
    words: Sequence[str], parameters: Mapping[str, SweepParameter]
) -> None:
    """In ``sh -c '… {name}'`` the user's own shell would read a choice as code."""
    shells = [at for at, word in enumerate(words) if _SHELL.fullmatch(word.rpartition("/")[2])]
    for at in range(min(shells, default=len(words)) + 1, len(words) - 1):
        if not re.fullmatch(r"-[a-z]*c[a-z]*", words[at]):
            continue
        for name in checks.placeholders([words[at + 1]], {*parameters, *checks.BUILT_IN}):
            parameter = parameters.get(name)
            texts = parameter.texts if isinstance(parameter, ChoiceParameter) else ()
            if any(text and shlex.quote(str(text)) != text for text in texts):
                raise ValueError(
                    f"The shell would read the choices of {name!r:.60} as code. Pass the value as "
                    f"""an argument: sh -c 'train "$1"' sh {{{name}}}."""
                )
        return


def _finds_code_by_name(options: CommandOptions, files: Iterable[str | Path]) -> str | None:
    """What does so in the command, so that no copy of these files can run in their place.

    After a script's name, ``-m`` is the script's own option.
    """
    own = takewhile(lambda word: not word.endswith(".py"), options.command)
    packages = {name.partition(".")[0] for flag, name in pairwise(own) if flag == "-m"}
    if any(packages & {*Path(file).with_suffix("").parts} for file in files):
        return "-m"
    has_shell = any(word.endswith(".sh") for word in options.command)
    return "a shell script" if has_shell and options.cwd != checks.OWN_FOLDER else None


def _check_no_edited_module(options: CommandOptions) -> None:
    copies = submitted_copies()
    edited = [path.name for path in edited_files(copies) if path.suffix == ".py"]
    if edited and (what := _finds_code_by_name(options, copies)):
        raise ValueError(
            f"Changed since the study ran: {', '.join(edited[:5])}, and {what} can't run the "
            "study's copy. Put that back, or name the sweep file to use what is there now."
        )


_NAMED_SETTINGS = re.compile(r"""["'=]([\w./-]{1,200}\.(?:ya?ml|toml|ini|cfg))["']""")
_KEYS = (*(field.name for field in fields(CommandOptions)), "direction", "parameters")
_REQUIRED = {
    "command": "command: python train.py --lr {lr}",
    "monitor": "monitor: val_acc",
    "parameters": "parameters: {lr: [0.01, 0.1]}",
}
_DIRECTIONS = {
    **dict.fromkeys(("minimize", "minimise", "min"), "minimize"),
    **dict.fromkeys(("maximize", "maximise", "max"), "maximize"),
}
# Word processors and web pages put these in place of a space, a quotation mark or two hyphens.
_TYPOGRAPHY = re.compile(r"(?<![^\s=])[“”„‘’–—]")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    options: CommandOptions
    parameters: Mapping[str, SweepParameter]
    direction: str | None

    @property
    def shares_folder(self) -> bool:
        """Whether its trials would write to the same files, for want of ``{dir}``."""
        is_shadowed = "dir" in self.parameters and self.options.cwd != checks.OWN_FOLDER
        return self.options.shares_folder or is_shadowed

    @property
    def runs_in_place(self) -> bool:
        return bool(_finds_code_by_name(self.options, self.source_files))

    @property
    def _words(self) -> list[str]:
        choices = (p.texts for p in self.parameters.values() if isinstance(p, ChoiceParameter))
        return [*self.options.command, *(str(text) for texts in choices for text in texts)]

    @property
    def _named_files(self) -> list[Path]:
        """Less those that it is known to write."""
        options, folder = self.options, self.options.launch_folder
        words = (*options.resume_words, options.source, options.weights or "")
        outputs = {word.rpartition("=")[2] for word in words}
        named = (name for name in checks.named_files(self._words, folder) if name not in outputs)
        return [folder / name for name in named]

    @property
    def source_files(self) -> list[Path]:
        """The code and the settings that it names, and its inputs' code."""
        files = [file for file in self._named_files if _is_source(file, self.shares_folder)]
        files += _called_by_shell(files, self.options.launch_folder)
        for path in map(Path.absolute, map(Path, self.options.inputs)):
            inner = sorted(each for each in islice(path.rglob("*"), 1000) if each.suffix == ".py")
            files += [path] if path.is_file() and path.suffix in _SOURCE_SUFFIXES else inner
        return list(dict.fromkeys(files))

    def _note_other_inputs(self) -> None:
        """A change in their data or settings counts as changed code, unless trials write them."""
        context, began = current_context(), process_start()
        if context and context.info:
            written = {p for p in self._other_inputs if p.exists() and p.stat().st_mtime >= began}
            note_read_files(context.info.folder.parent, self._other_inputs, written, began, began)

    @cached_property
    def _other_inputs(self) -> set[Path]:
        paths = [Path(name).absolute() for name in self.options.inputs]
        inner = (each for path in paths for each in islice(path.rglob("*"), 1000))
        settings = (each for each in inner if each.suffix in _SOURCE_SUFFIXES)
        # The settings that the command names take the place of the program's default.
        is_given = any(_NAMED_SETTINGS.search(f"'{word}'") for word in self.options.command)
        sources = self.source_files
        folder = self.options.launch_folder
        named = [*settings_named_in([] if is_given else sources, folder, self._words), *sources]
        data = [] if self.shares_folder else [f for f in self._named_files if f.suffix != ".log"]
        found = [*paths, *settings, *with_inherited(named, folder), *data]
        return {f for f in found if f.is_file() and not checks.holds_secret(f)} - set(sources)

    def __call__(self, trial: Trial) -> float:
        texts = {name: each.suggest(trial, name) for name, each in self.parameters.items()}
        options, folder = self.options, self.options.launch_folder
        stored = submitted_copies()
        copies = {path: Path(stored[str(path)]) for path in edited_files(stored)}
        rename = partial(with_copy, folder=folder, copies=stored if copies else {})
        command = tuple(map(rename, options.command))
        texts |= {name: rename(text) for name, text in texts.items() if isinstance(text, str)}
        try:
            value = run_checked(trial, replace(options, command=command), texts, copies)
        except WrongMonitor as error:
            if not _has_worked_before(trial):
                raise EveryTrialWouldFail(str(error)) from None
            raise
        finally:
            self._note_other_inputs()
        lacks_weights = options.weights and attrs.CHECKPOINT not in trial.user_attrs
        ran_to_its_end = trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.FINISHED.value
        if lacks_weights and ran_to_its_end and not _has_worked_before(trial):
            raise EveryTrialWouldFail(
                f"The program left no file {options.weights!r} in {{dir}}. Have it save there, or "
                "correct weights."
            )
        return value


def settings_named_in(programs: Sequence[Path], folder: Path, words: list[str]) -> Iterator[Path]:
    """The files of settings that a Python program may open by itself, as Hydra does.

    Of Hydra's groups, it is those options that its main file or the command's ``words`` choose.
    """
    for file in (each for each in programs if each.suffix == ".py"):
        text = source_or_empty(file).decode(errors="replace")
        names = _NAMED_SETTINGS.findall(text)
        if hydra := dict(re.findall(r"""config_(path|name)=["']([\w./-]{1,200})["']""", text)):
            names.append(f"{hydra.get('path', '.')}/{Path(hydra.get('name', 'config')).stem}.yaml")
            main = file.parent / names[-1]
            chosen = set(re.findall(r"[\w.-]+", " ".join([_without_comments(main), *words])))
            options = (*main.parent.glob("*/*.yaml"), *main.parent.glob("*/*/*.yaml"))
            yield from (o for o in options if {o.stem, o.name} & chosen and o.parent.name in chosen)
        yield from (root / name for name in names for root in (folder, file.parent))


def with_inherited(files: Iterable[Path], folder: Path) -> list[Path]:
    """The YAML files among these, and those that they name in turn, as with ``base: a.yaml``."""
    found = list(dict.fromkeys(filter(Path.is_file, files)))
    for file in islice(found, 100):  # The list grows meanwhile.
        text = _without_comments(file) if ".y" in file.suffix else ""
        names = re.findall(r"(?<![\w./-])[\w./-]{1,200}\.ya?ml\b", text)
        named = {(root / name).resolve() for name in names for root in (folder, file.parent)}
        found += sorted(filter(Path.is_file, named - set(found)))
    return found


def _called_by_shell(files: Iterable[Path], folder: Path) -> list[Path]:
    """The programs that the shell scripts among these name."""
    texts = (_without_comments(file) for file in files if file.suffix == ".sh")
    names = (n for text in texts for n in checks.named_files(re.split(r"[\s;'\"]+", text), folder))
    return [folder / name for name in names if name.endswith(_SCRIPT_SUFFIXES)]


def _without_comments(file: Path) -> str:
    return re.sub(r"(?m)(?<!\S)#.*", "", source_or_empty(file).decode(errors="replace"))


def _has_worked_before(trial: Trial) -> bool:
    """Whether another trial has got further with the sweep file than this one."""
    has_reported = attrs.EPOCH in trial.user_attrs
    return any(
        other.state.name == "COMPLETE" or (other.intermediate_values and not has_reported)
        for other in trial.study.get_trials(deepcopy=False)
    )


def read_sweep(target: Target, arguments: Sequence[str] = (), *, on_path: bool = True) -> Sweep:
    """``arguments`` go at the command's end. Raises ``UsageError``, which names the line."""
    try:
        if target.name:
            raise SweepProblem(None, f"A sweep file has no functions. Leave out :{target.name}.")
        return _read(target.file, arguments, on_path)
    except SweepProblem as problem:
        line = f", line {problem.line}" if problem.line else ""
        raise UsageError(escape_controls(mask(f"{target.file.name}{line}: {problem}"))) from None


def _is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in _BLANK


def _read(file: Path, arguments: Sequence[str], on_path: bool) -> Sweep:
    shape = "A sweep file has keys, each with a colon and a space, such as `monitor: val_acc`."
    found = _entries(_read_document(file), shape, _KEYS)
    given = {name: node for name, (_, node) in found.items() if not _is_blank(node)}
    for name, example in _REQUIRED.items():
        if name not in given:
            where = found[name][0] if name in found else None
            raise SweepProblem(where, f"{name} is missing. Add it, as in `{example}`.")
    listed = _entries(
        given["parameters"], "parameters needs an indented line for each, as in `width: [32, 64]`."
    )
    parameters = {name: _read_parameter(name, *pair) for name, pair in listed.items()}
    names = {*parameters, *checks.BUILT_IN}

    options: dict[str, Any] = {}
    for name in (field.name for field in fields(CommandOptions) if field.name in given):
        with _at(found[name][0]):
            options[name] = checks.checked_option(name, _value(name, given[name]), options)
            checks.placeholders(CommandOptions(**{"monitor": "", **options}).templates, names)
    goal = _text_of(given["direction"], "direction").strip() if "direction" in given else ""
    if goal and goal.lower() not in _DIRECTIONS:
        problem = f"direction must be minimize or maximize, not {goal!r:.60}."
        raise SweepProblem(given["direction"], problem)
    command = options["command"] = (*options["command"], *arguments)
    checked = CommandOptions(**options)
    with _at(found["command"][0]):
        used = checks.placeholders(command, names)
        for name in (name for name in listed if name not in used):
            remedy = f"Put {{{name:.60}}} in it, or remove this."
            raise SweepProblem(listed[name][0], f"The command never uses {name!r:.60}. {remedy}")
        remember_secrets_in(command)  # Before any trial, so that its log is private from the start.
        _check_no_edited_module(checked)
        _check_no_text_for_a_shell(command, parameters)
        if not checks.placeholders(command[:1], names):
            _check_program(command, checked.launch_folder, file.parent, on_path)
    return Sweep(options=checked, parameters=parameters, direction=_DIRECTIONS.get(goal.lower()))


def _is_source(file: Path, shares_folder: bool) -> bool:
    """Where trials share a folder, any file but a program or its settings may be their output."""
    if _INTERPRETER.fullmatch(file.name) or file.suffix == ".log":
        return False
    is_program = os.access(file, os.X_OK) and not file.suffix
    is_data = file.suffix.lower() in DATA_SUFFIXES or file.stat().st_size > _LARGEST_SOURCE
    is_other = is_data or shares_folder or checks.holds_secret(file)
    return is_program or file.suffix.lower() in _SOURCE_SUFFIXES or not is_other


def _value(name: str, node: Node) -> Any:
    """As ``run_command`` would be given it."""
    if isinstance(node, SequenceNode) and name in ("command", "resume", "record", "inputs"):
        return [_text_of(item, f"An item of {name}") for item in node.value]
    if name == "cwd" and isinstance(node, MappingNode) and list(_entries(node, "")) == ["dir"]:
        return checks.OWN_FOLDER  # Without quotes, YAML takes {dir} for a mapping.
    if name == "resume" and _truth(node) is not None:
        return _truth(node)
    if name in ("epochs", "patience", "min_delta", "smoothing"):
        value = _number(node, name)
        return int(value) if value == int(value) else value
    text = _text_of(node, name)
    if name == "pattern":
        return text.rstrip("\n")
    if name not in ("command", "resume"):
        return text.strip()
    if found := _TYPOGRAPHY.search(text):
        raise ValueError(
            f"{name} has the typographic character {found[0]!r}, which a program would not "
            "understand. Type a plain quotation mark, or hyphens, in its place."
        )
    return text.replace("\xa0", " ")


@contextmanager
def _at(key: Node) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SweepProblem(key, str(error)) from None
