"""``trialyard logs``."""

from __future__ import annotations

import codecs
import sys
import time
from pathlib import Path

import click

from ...observers.formatting import escape_controls
from ...storage import attrs
from ...storage.files import trial_folders
from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count


@click.command("logs")
@click.argument("number", metavar="TRIAL", type=Count(0))
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the trial has ended.")
@common_options
def command(locator: StudyLocator, /, *, number: int, follow: bool) -> None:
    """Print what a trial printed, and its traceback if it failed.

    \b
    Example:
      trialyard logs 21 --follow
    """
    trial_id = locator.trial_id(number)
    reader = _Reader()
    while True:
        try:
            trial = locator.opened.get_trial(trial_id)
        except KeyError:
            raise UsageError(f"Study {locator.key.name!r} has been deleted.") from None
        usual = locator.settings and trial_folders.trial_folder(
            Path(locator.settings.folder), number
        )
        folder = locator.within_root(trial.user_attrs.get(attrs.DIR) or str(usual or ""))
        log = folder / trial_folders.LOG if folder else None
        last = not follow or trial.state.is_finished()
        if log and log.is_file():
            reader.print_news(log)
        elif last:
            raise UsageError(
                f"Trial {number} has no log under {locator.root}. It has not begun, a stock Optuna "
                "worker ran it, or its folder is on another host or under another --dir."
            )
        if last:
            return
        time.sleep(0.25)


class _Reader:
    """It goes by offset, because each attempt carries the log over into a new file."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_news(self, log: Path) -> None:
        with log.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(1 << 16):
                self._offset += len(data)
                if sys.stdout.isatty():
                    lines = self._decoder.decode(data).split("\n")
                    shown = (
                        "\r".join(map(escape_controls, line.expandtabs().split("\r")))
                        for line in lines
                    )
                    data = "\n".join(shown).encode(sys.stdout.encoding, "replace")
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
