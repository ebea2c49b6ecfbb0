"""``trialyard enqueue``."""

from __future__ import annotations

from typing import BinaryIO

import click

from ...observers.formatting import escape_controls
from ...storage import attrs
from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options

_SHOWN = 10


@click.command("enqueue")
@click.argument("words", metavar="[NAME=VALUE]...", nargs=-1)
@click.option(
    "--from",
    "file",
    type=click.File("rb"),
    metavar="FILE",
    help="CSV, TSV, JSON or JSON Lines, with a trial in each row: at most 10,000 rows and 10 MB. "
    "- is stdin.",
)
@click.option(
    "--unchecked", is_flag=True, help="Allow names, choices and ranges that no trial has had."
)
@click.option("--no-prune", is_flag=True, help="Train them to their end.")
@common_options
def command(
    locator: StudyLocator,
    /,
    *,
    words: tuple[str, ...],
    file: BinaryIO | None,
    unchecked: bool,
    no_prune: bool,
) -> None:
    """Queue trials with parameters of your choice.

    They run before any that the sampler would choose, and it fills in what you leave out. If one
    value is wrong, nothing is queued.

    \b
    Examples:
      trialyard enqueue lr=3e-4 width=128
      trialyard enqueue --from ideas.csv
      trialyard best --study small --top 5 --json | trialyard enqueue --study large --from -
    """
    if bool(words) == bool(file):
        raise click.UsageError("Give either NAME=VALUE words or --from FILE.")

    from ..import_export.enqueue import enqueue, parse_words, waiting_trial
    from ..import_export.param_coercion import KnownParams
    from ..import_export.param_files import read_param_file

    study_id = locator.key.study_id
    space = locator.read(lambda session: KnownParams.read(session, study_id, checked=not unchecked))
    try:
        rows = read_param_file(file, space) if file else [parse_words(words, space)]
    except (UsageError, OSError) as error:
        raise UsageError(
            f"{f'{file.name}: ' if file else ''}{error}\nNothing was queued."
        ) from None
    numbers, note = enqueue(
        locator, [waiting_trial(row, {attrs.NO_PRUNE: True} if no_prune else None) for row in rows]
    )
    for number, row in zip(numbers[:_SHOWN], rows, strict=False):
        shown = ", ".join(f"{name}={value!r}" for name, value in row.items())
        click.echo(escape_controls(f"Queued trial {number}: {shown}"))
    if len(numbers) > _SHOWN:
        click.echo(f"Queued {len(numbers) - _SHOWN} more, up to trial {numbers[-1]}.")
    if not space.names:
        click.echo("No trial has shown its parameters yet, so nothing was checked.", err=True)
    if note:
        click.echo(note, err=True)
