"""``trialyard retry``."""

from __future__ import annotations

import click

from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count


@click.command("retry")
@click.argument("numbers", metavar="TRIAL...", nargs=-1, required=True, type=Count(0))
@common_options
def command(locator: StudyLocator, /, *, numbers: tuple[int, ...]) -> None:
    """Queue the parameters of failed trials again, as new trials.

    \b
    Example:
      trialyard retry 7 12
    """
    from optuna.trial import TrialState

    from ...storage import attrs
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
    queued, note = enqueue(locator, again)
    for trial, number in zip(failed, queued, strict=True):
        click.echo(f"Trial {trial.number} is queued again as trial {number}.")
    if note:
        click.echo(note, err=True)
