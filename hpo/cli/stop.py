"""``trialyard stop``."""

from __future__ import annotations

import click

from ..place import Place
from .place import place_options


@click.command("stop")
@click.option(
    "--now", is_flag=True, help="Put running trials back in the queue, at their next step."
)
@place_options
def command(place: Place, /, *, now: bool) -> None:
    """Stop a study's runners on every host, once their running trials have ended.

    Its pending Slurm jobs are cancelled, and none is requeued. The same `trialyard run` or
    `trialyard submit` goes on with the study later.

    \b
    Example:
      trialyard stop --now
    """
    from ...observers.text import plain
    from ...storage import homes, runners, submissions
    from ...storage.database import Session
    from ..slurm import commands
    from ..slurm.stop import meant

    name, arrays = meant(place)

    def request(session: Session) -> int:
        for array in arrays:
            submissions.close(session, array, submissions.State.STOPPED)
        if (key := homes.find_study(session, name)) is None:
            return 0
        runners.request_stop(session, key, runners.Stop.NOW if now else runners.Stop.SOON)
        return sum(seen.live for seen in runners.sightings(session, key))

    if live := place.write(request):
        when = "now" if now else "after the trials that are running"
        click.echo(f"Asked {live} runner{'s' * (live > 1)} of study {name!r} to stop {when}.")
    else:
        click.echo(f"No runner is working on study {name!r}.")
    for array in arrays:
        try:
            if pending := commands.cancel_pending(array.job, array.job_name):
                jobs = f"{pending} pending job{'s' * (pending > 1)}"
                click.echo(f"Cancelled {jobs} of array {array.job}.")
        except commands.SlurmError as error:
            click.echo(
                f"Pending jobs of array {array.job} will end as soon as they start. "
                f"They could not be cancelled from here: {plain(error)}",
                err=True,
            )
