"""``trialyard retry``."""

from __future__ import annotations

import click

from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count


@click.command("retry")
@click.argument("numbers", metavar="TRIAL...", nargs=-1, required=True, type=Count(0))
@click.option("--resume", is_flag=True, help="Go on from each one's checkpoint, with its seed.")
@common_options
def command(locator: StudyLocator, /, *, numbers: tuple[int, ...], resume: bool) -> None:
    """Queue the parameters of failed trials again, as new trials.

    \b
    Examples:
      trialyard retry 7 12
      trialyard retry 7 --resume
    """
    from optuna.trial import TrialState

    from ...storage import attrs
    from ...storage.files.trial_folders import has_checkpoint
    from ...trials.command.record import FILE_NAME
    from ..import_export.enqueue import enqueue, params_of, waiting_trial

    failed = [
        locator.opened.get_trial(locator.trial_id(number)) for number in dict.fromkeys(numbers)
    ]
    for trial in failed:
        if trial.state is not TrialState.FAIL:
            raise UsageError(
                f"Trial {trial.number} has not failed: it is {trial.state.name.lower()}. Nothing "
                "was queued. `trialyard enqueue` queues any parameters."
            )
    again = [waiting_trial(params_of(trial), {attrs.RETRY_OF: trial.number}) for trial in failed]
    for trial, new in zip(failed, again, strict=True):
        for key in {attrs.BASELINE, attrs.NO_PRUNE} & trial.user_attrs.keys():
            new.user_attrs[key] = trial.user_attrs[key]
    for trial, new in zip(failed, again, strict=True) if resume else ():
        noted = trial.user_attrs
        source = {"number": trial.number, "seed": noted.get(attrs.SEED)}
        new.system_attrs[attrs.RESUMES] = source | {"epochs": noted.get(attrs.EPOCH, 0)}
    queued, note = enqueue(locator, again)
    for trial, number in zip(failed, queued, strict=True):
        click.echo(f"Trial {trial.number} is queued again as trial {number}.")
        folder = locator.within_root(trial.user_attrs.get(attrs.DIR))
        is_saved = folder is not None and (has_checkpoint(folder) or (folder / FILE_NAME).exists())
        if is_saved and not resume:
            click.echo(
                "It starts over. With --resume it would go on from its checkpoint.", err=True
            )
        elif resume and not is_saved:
            click.echo(
                f"No checkpoint of it is under {str(locator.root)!r}, so it may start over.",
                err=True,
            )
    if note:
        click.echo(note, err=True)
