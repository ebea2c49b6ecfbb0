"""``trialyard retry``."""

from __future__ import annotations

import click

from ..errors import Refused
from ..place import Place
from .kinds import Count
from .place import place_options


@click.command("retry")
@click.argument("numbers", metavar="TRIAL...", nargs=-1, required=True, type=Count(0))
@place_options
def command(place: Place, /, *, numbers: tuple[int, ...]) -> None:
    """Queue the parameters of failed trials again, as new trials.

    \b
    Example:
      trialyard retry 7 12
    """
    from optuna.trial import TrialState

    from ...storage import attrs
    from ..queueing import enqueue, params_of, waiting_trial

    failed = [place.opened.get_trial(place.trial_id(number)) for number in dict.fromkeys(numbers)]
    for trial in failed:
        if trial.state is not TrialState.FAIL:
            raise Refused(
                f"Trial {trial.number} has not failed: it is {trial.state.name.lower()}. Nothing "
                "was queued. `trialyard enqueue` queues any parameters."
            )
    again = [waiting_trial(params_of(trial), {attrs.RETRY_OF: trial.number}) for trial in failed]
    queued, note = enqueue(place, again)
    for trial, number in zip(failed, queued, strict=True):
        click.echo(f"Trial {trial.number} is queued again as trial {number}.")
    if note:
        click.echo(note, err=True)
