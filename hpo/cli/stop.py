"""``trialyard stop``."""

from __future__ import annotations

import click

from ..study.locator import StudyLocator
from .common_options import common_options


@click.command("stop")
@click.option(
    "--now", is_flag=True, help="Put running trials back in the queue, at their next step."
)
@common_options
def command(locator: StudyLocator, /, *, now: bool) -> None:
    """Stop a study's runners on every host, once their running trials have ended.

    Its pending Slurm jobs are cancelled, and none is requeued. The same `trialyard run` or
    `trialyard submit` goes on with the study later.

    \b
    Example:
      trialyard stop --now
    """
    from ...observers.formatting import escape_controls
    from ...storage.queue import runners, slurm_arrays
    from ...storage.rows import study_identity
    from ...storage.sql.connection import Session
    from ..slurm import commands
    from ..slurm.stop import meant

    name, arrays = meant(locator)

    def request(session: Session) -> int:
        for array in arrays:
            slurm_arrays.close(session, array, slurm_arrays.State.STOPPED)
        if (key := study_identity.find_study(session, name)) is None:
            return 0
        keys = study_identity.with_confirmations(session, key)
        for each in keys:
            runners.request_stop(session, each, runners.Stop.NOW if now else runners.Stop.SOON)
        return sum(seen.live for each in keys for seen in runners.heartbeats(session, each))

    if live := locator.write(request):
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
                f"They could not be cancelled from here: {escape_controls(error)}",
                err=True,
            )
