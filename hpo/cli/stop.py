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

    The same `trialyard run` goes on with the study later.

    \b
    Example:
      trialyard stop --now
    """
    from ...storage import runners

    key = place.key
    place.write(
        lambda s: runners.request_stop(s, key, runners.Stop.NOW if now else runners.Stop.SOON)
    )
    live = sum(seen.live for seen in place.read(lambda session: runners.sightings(session, key)))
    if live:
        when = "now" if now else "after the trials that are running"
        click.echo(f"Asked {live} runner{'s' * (live > 1)} of study {key.name!r} to stop {when}.")
    else:
        click.echo(f"No runner is working on study {key.name!r}.")
