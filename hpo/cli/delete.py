"""``trialyard delete``."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options

if TYPE_CHECKING:
    from ...storage.rows.study_identity import StudyKey


@click.command("delete")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@common_options
def command(locator: StudyLocator, /, *, yes: bool) -> None:
    """Delete a study: its trials in the database, its folder, and the runs of its confirm.

    \b
    Example:
      trialyard delete --study old
    """
    from ...storage.files.artifacts import unlink_artifacts
    from ...storage.queue import runners, slurm_arrays
    from ...storage.rows import study_identity
    from ...storage.sql.connection import Session
    from ...storage.status.overview import count_trials

    key = locator.key
    keys = locator.read(lambda session: study_identity.with_confirmations(session, key))

    def check_idle(session: Session) -> None:
        if any(seen.live for each in keys for seen in runners.heartbeats(session, each)):
            raise UsageError(
                f"Study {key.name!r} is running. Stop it first: `trialyard stop --now`."
            )

    def delete(session: Session) -> None:
        study_identity.read_budget(session, key, lock=True)
        check_idle(session)
        for array in slurm_arrays.still_open(session):  # Its pending jobs would make it again.
            if array.study_name == key.name:
                slurm_arrays.close(session, array, slurm_arrays.State.STOPPED)
        for each in keys:
            study_identity.delete_study(session, each.study_id)

    locator.read(check_idle)
    folders = list(filter(None, (_own_folder(locator, each) for each in keys)))
    if not yes:
        counts = locator.read(lambda session: count_trials(session, key.study_id))
        what = " and ".join([f"its {counts.total} trials", *(repr(str(path)) for path in folders)])
        try:
            sure = click.confirm(f"Delete study {key.name!r}, with {what}?", err=True)
        except click.Abort:
            sure = False
        if not sure:
            raise UsageError("Nothing was deleted. Answer y, or add --yes.")
    locator.write(delete)
    for folder in folders:
        try:
            unlink_artifacts(locator.root, folder)
            shutil.rmtree(folder)
        except OSError as error:
            raise UsageError(
                f"The study is deleted, but not {folder}: {error.strerror or error}. "
                "Remove that by hand."
            ) from None
    click.echo(f"Deleted study {key.name!r}.")


def _own_folder(locator: StudyLocator, key: StudyKey) -> Path | None:
    from ..study.settings import Settings

    settings = Settings.load(locator.opened.get_study_system_attrs(key.study_id))
    # A copy of a study names its original's folder until it has run, and has no UUID until then.
    name = settings.folder if settings and key.uuid else ""
    folder = locator.within_root(name) if name.endswith(f"-{key.uuid[:8]}") else None
    return folder if folder and folder.is_dir() else None
