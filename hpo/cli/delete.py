"""``trialyard delete``."""

from __future__ import annotations

import shutil

import click

from ..errors import Refused
from ..place import Place
from .place import place_options


@click.command("delete")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@place_options
def command(place: Place, /, *, yes: bool) -> None:
    """Delete a study: its trials in the database, and its folder.

    \b
    Example:
      trialyard delete --study old
    """
    from ...storage import homes, runners, submissions
    from ...storage.artifacts import unlink_artifacts
    from ...storage.database import Session
    from ...storage.overview import count_trials

    key = place.key

    def check_idle(session: Session) -> None:
        if any(seen.live for seen in runners.sightings(session, key)):
            raise Refused(f"Study {key.name!r} is running. Stop it first: `trialyard stop --now`.")

    def delete(session: Session) -> None:
        homes.read_budget(session, key, lock=True)
        check_idle(session)
        for array in submissions.still_open(session):  # Its pending jobs would make it again.
            if array.study_name == key.name:
                submissions.close(session, array, submissions.State.STOPPED)
        homes.delete_study(session, key.study_id)

    place.read(check_idle)
    # A copy of a study names its original's folder until it has run, and has no UUID until then.
    name = place.settings.folder if place.settings and key.uuid else ""
    folder = place.within_root(name) if name.endswith(f"-{key.uuid[:8]}") else None
    folder = folder if folder and folder.is_dir() else None
    if not yes:
        counts = place.read(lambda session: count_trials(session, key.study_id))
        what = f"its {sum(vars(counts).values())} trials" + (f" and {str(folder)!r}" * bool(folder))
        try:
            sure = click.confirm(f"Delete study {key.name!r}, with {what}?", err=True)
        except click.Abort:
            sure = False
        if not sure:
            raise Refused("Nothing was deleted. Answer y, or add --yes.")
    place.write(delete)
    if folder:
        try:
            unlink_artifacts(place.root, folder)
            shutil.rmtree(folder)
        except OSError as error:
            raise Refused(
                f"The study is deleted, but not {folder}: {error.strerror or error}. "
                "Remove that by hand."
            ) from None
    click.echo(f"Deleted study {key.name!r}.")
