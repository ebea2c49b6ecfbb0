"""The commands, and the options that they share. Each imports what it needs when it runs."""

import difflib
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from ...observers.formatting import escape_controls
from ..errors import UsageError
from ..study.config import flag_names
from ..study.locator import StudyLocator

F = TypeVar("F", bound=Callable[..., Any])

# In the order of --help, each with its module.
COMMANDS = {
    **dict.fromkeys(("run", "submit"), "run"),
    **dict.fromkeys(("doctor", "status", "dashboard", "logs", "list"), "watch"),
    **dict.fromkeys(("best", "report", "export"), "results"),
    **dict.fromkeys(("confirm", "replay"), "run"),
    **dict.fromkeys(("stop", "enqueue", "retry", "delete"), "manage"),
}


def say(*lines: object, err: bool = False) -> None:
    """Print each line, with any control codes in it spelt out."""
    for line in lines:
        click.echo(escape_controls(line), err=err)


def require_extra(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name.replace("-", "_")) is None]:
        raise UsageError(
            f"The {extra} needs {' and '.join(missing)}. Install trialyard with its `{extra}` "
            f"extra, or run: pip install {' '.join(missing)}"
        )


def _complete_study(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    with suppress(Exception):  # Completion has nowhere to show an error.
        root = ctx.params.get("root") or Path("runs")
        locator = StudyLocator(root=root.absolute(), storage=ctx.params.get("storage"))
        return [name for name in locator.study_names() if name.startswith(incomplete)]
    return []


_COMMON_OPTIONS = (
    click.option(
        "--dir",
        "root",
        type=click.Path(path_type=Path),
        default="runs",
        show_default=True,
        metavar="DIR",
        help="The folder of the trials' files.",
    ),
    click.option(
        "--storage",
        envvar="TRIALYARD_STORAGE",
        metavar="URL",
        help="The database. With a password, set TRIALYARD_STORAGE instead.  "
        "[default: SQLite in DIR/studies.db]",
    ),
    click.option(
        "--study",
        metavar="NAME",
        shell_complete=_complete_study,
        help="The study.  [default: the only one; for run, the script's or the file's name]",
    ),
    click.option(
        "--single-host",
        is_flag=True,
        help="Allow SQLite on a network file system, which only this host uses.",
    ),
)


def common_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds ``--dir``, ``--storage`` and ``--study``, and passes them on as one ``StudyLocator``."""

    @functools.wraps(function)
    def command(**given: Any) -> None:
        if given["storage"]:
            from ...storage.secrets import hide_secrets

            hide_secrets(())
        function(take_locator(given), **given)

    return with_options(*_COMMON_OPTIONS)(command)


def take_locator(given: dict[str, Any]) -> StudyLocator:
    """Takes the common options out of ``given``."""
    if given.pop("single_host"):
        os.environ["TRIALYARD_SINGLE_HOST"] = "1"
    if (study := given.pop("study")) == "":
        raise click.BadParameter("a study's name cannot be empty.", param_hint="--study")
    root = given.pop("root").expanduser().absolute()
    return StudyLocator(root=root, storage=given.pop("storage") or None, study=study)


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator for them all."""
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(options), function)


def flags_of(kind: Any, *only: str) -> Callable[[F], F]:
    """Adds the flags that a dataclass declares. One that is not given passes on no value."""
    chosen = (f for f in fields(kind) if f.name in only or not only)
    options = (click.option(*flag_names(f), f.name, **f.metadata["option"]) for f in chosen)
    return with_options(*options)


class _UsageExit(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__name__}.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        word = args[0]
        if word not in COMMANDS and not word.startswith("-") and not ctx.resilient_parsing:
            likely = difflib.get_close_matches(word, COMMANDS, n=1)
            meant = f"run {word}" if ".py" in word else likely[0] if likely else None
            ctx.fail(f"No such command {word!r}." + (f" Did you mean {meant!r}?" if meant else ""))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        _open_closed_streams()
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except (click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            from ...storage.errors import StorageError
            from ...storage.secrets import mask

            if isinstance(error, click.ClickException):
                vars(error)["message"] = mask(error.message)  # It may quote a misplaced URL.
            if not isinstance(error, UsageError | StorageError):
                raise
            lines = map(escape_controls, mask(str(error)).split("\n"))
            raise _UsageExit("\n".join(lines)) from None


def _open_closed_streams() -> None:
    """After ``2>&-`` Python has no stream, and the next file to be opened would get its number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trialyard", prog_name="trialyard")
def main() -> None:
    """Tune PyTorch models with Optuna, on many workers that share one database.

    \b
    Examples:
      trialyard run train.py --direction minimize --trials 50 --workers 2
      trialyard run my_optuna_script.py --workers 8
      trialyard status --watch
      trialyard best

    \b
    Shell completion (or zsh_source, or fish_source):
      eval "$(_TRIALYARD_COMPLETE=bash_source trialyard)"
    """
