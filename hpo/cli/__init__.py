"""The commands. Each imports what it needs when it runs."""

import difflib
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

from ...observers.formatting import escape_controls
from ..errors import UsageError

# In the order of --help, each with its module.
COMMANDS = {
    "run": "run",
    **dict.fromkeys(("submit", "doctor"), "cluster"),
    **dict.fromkeys(("status", "dashboard", "logs", "list"), "watch"),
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
