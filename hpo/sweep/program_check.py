"""What can be told about a sweep's command before it has run."""

from __future__ import annotations

import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ...trials.command import template
from .parameters import ChoiceParameter, SweepParameter

_SHELL = re.compile(r"(ba|da|z|k|c|tc|fi)?sh")
_INTERPRETER = re.compile(rf"python[\d.]*|torchrun|Rscript|julia|node|perl|ruby|{_SHELL.pattern}")
_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb")


def check_program(
    words: Sequence[str], names: Collection[str], sweep_folder: Path, *, on_path: bool
) -> None:
    """Raises ``ValueError``. Without ``on_path``, a program may yet be put on the PATH."""
    program = words[0]
    if template.placeholders([program], names):
        return
    if re.match(r"\w+=", program):
        raise ValueError(
            "No shell runs the command, so it cannot begin with a variable. Put env before it."
        )
    if (on_path or "/" in program) and not shutil.which(program):
        if _exists(Path(program)):
            raise ValueError(
                f"The program {program!r:.80} cannot be run as it is. Put its interpreter first, "
                "as in `python train.py`; or make it executable, and begin its path with ./."
            )
        remedy = _remedy(program, sweep_folder, "Install it, or give its path.")
        raise ValueError(f"The program {program!r:.80} was not found. {remedy}")
    script = next((word for word in words[1:] if word != "-u"), "")
    is_script = script.lower().endswith(_SCRIPT_SUFFIXES) and not re.search("^-|[{}]", script)
    if is_script and _INTERPRETER.fullmatch(Path(program).name) and not _exists(Path(script)):
        remedy = _remedy(script, sweep_folder, "A path starts from the folder that you are in.")
        raise ValueError(f"The script {script!r:.80} does not exist. {remedy}")


def check_no_text_for_a_shell(
    words: Sequence[str], parameters: Mapping[str, SweepParameter]
) -> None:
    """In ``sh -c '… {name}'`` the user's own shell would read a choice as code."""
    shells = [at for at, word in enumerate(words) if _SHELL.fullmatch(word.rpartition("/")[2])]
    for at in range(min(shells, default=len(words)) + 1, len(words) - 1):
        if not re.fullmatch(r"-[a-z]*c[a-z]*", words[at]):
            continue
        for name in template.placeholders([words[at + 1]], {*parameters, *template.BUILT_IN}):
            parameter = parameters.get(name)
            texts = parameter.texts.values() if isinstance(parameter, ChoiceParameter) else ()
            if any(text and shlex.quote(text) != text for text in texts):
                raise ValueError(
                    f"The shell would read the choices of {name!r:.60} as code. Pass the value as "
                    f"""an argument: sh -c 'train "$1"' sh {{{name}}}."""
                )
        return


def _remedy(name: str, sweep_folder: Path, otherwise: str) -> str:
    if _exists(sweep_folder / name):
        return "It lies beside the sweep file: run trialyard in that folder."
    return otherwise


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
