"""The commands that change a study: ``stop``, ``enqueue``, ``retry`` and ``delete``."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from ...observers.formatting import counted
from ...storage import attrs
from ..errors import UsageError
from ..slurm import commands
from ..study.config import StudyConfig, count
from ..study.locator import StudyLocator
from . import common_options, say

if TYPE_CHECKING:
    from ...storage.queue.slurm_arrays import Submission


@click.command("stop")
@click.option(
    "--now", is_flag=True, help="Put running trials back in the queue, at their next step."
)
@common_options
def stop_command(locator: StudyLocator, /, *, now: bool) -> None:
    """Stop a study's runners on every host, once their running trials have ended.

    Its pending Slurm jobs are cancelled, and none is requeued. The same `trialyard run` or
    `trialyard submit` goes on with the study later.

    \b
    Example:
      trialyard stop --now
    """
    from ...storage.queue import runners, slurm_arrays
    from ...storage.rows import study_rows
    from ...storage.sql.connection import Session

    name, arrays = _study_to_stop(locator)

    def request(session: Session) -> int:
        for array in arrays:
            slurm_arrays.close(session, array, slurm_arrays.State.STOPPED)
        if (key := study_rows.find_study(session, name)) is None:
            return 0
        keys = study_rows.with_confirmations(session, key)
        for each in keys:
            runners.request_stop(session, each, runners.Stop.NOW if now else runners.Stop.SOON)
        return sum(len(runners.live_runners(session, each)) for each in keys)

    if live := locator.write(request):
        when = "now" if now else "after the trials that are running"
        say(f"Asked {counted(live, 'runner')} of study {name!r} to stop {when}.")
    else:
        say(f"No runner is working on study {name!r}.")
    for array in arrays:
        try:
            if pending := commands.cancel_pending(array.job, array.job_name):
                say(f"Cancelled {counted(pending, 'pending job')} of array {array.job}.")
        except commands.SlurmError as error:
            later = f"Pending jobs of array {array.job} will end as soon as they start."
            say(f"{later} They could not be cancelled from here: {error}", err=True)


def _study_to_stop(locator: StudyLocator) -> tuple[str, list[Submission]]:
    """Its name and its Slurm arrays. While their jobs are pending, it may not exist yet."""
    from ...storage.queue import slurm_arrays

    arrays, studies = locator.read(slurm_arrays.still_open), locator.study_names()
    unborn = set()
    for array in (array for array in arrays if array.study_name not in studies):
        with suppress(commands.SlurmError):  # Then its jobs may be queued.
            if not commands.states(array.job, array.job_name):
                continue
        unborn.add(array.study_name)
    names = [*studies, *sorted(unborn)]
    name = locator.study or (names[0] if len(names) == 1 else None)
    if unborn and name not in names:
        fault = f"There is no study {name!r}" if name else "There are several studies"
        raise UsageError(f"{fault}. Choose one of {', '.join(map(repr, names))} with --study.")
    name = name if name in unborn else locator.key.name
    return name, [array for array in arrays if array.study_name == name]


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
def enqueue_command(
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

    Write numbers as 1e-3, 0,001, 0.1% or 1,024, and a tuple as [64, 32]. An empty cell is left to
    the sampler. Where 1,234 could be either of two numbers, the file's other numbers or the range
    decide, or it is refused. A file may also be the output of export, of best --json, or of
    Optuna's trials_dataframe().to_csv(). Titles above its header, within 30 rows, are skipped.

    \b
    Examples:
      trialyard enqueue lr=3e-4 width=128
      trialyard enqueue --from ideas.csv
      trialyard best --study small --top 5 --json | trialyard enqueue --study large --from -
    """
    if bool(words) == bool(file):
        raise click.UsageError("Give either NAME=VALUE words or --from FILE.")

    from ..study.enqueue import enqueue, parse_words, waiting_trial
    from ..study.param_files import read_param_file
    from ..study.param_values import KnownParams

    study_id = locator.key.study_id
    space = locator.read(lambda session: KnownParams.read(session, study_id, checked=not unchecked))
    try:
        rows = read_param_file(file, space) if file else [parse_words(words, space)]
    except (UsageError, OSError) as error:
        where = f"{file.name}: " if file else ""
        raise UsageError(f"{where}{error}\nNothing was queued.") from None
    noted = {attrs.NO_PRUNE: True} if no_prune else None
    numbers, note = enqueue(locator, [waiting_trial(row, noted) for row in rows])
    for number, row in zip(numbers[:_SHOWN], rows, strict=False):
        shown = ", ".join(f"{name}={value!r}" for name, value in row.items())
        say(f"Queued trial {number}: {shown}")
    if len(numbers) > _SHOWN:
        say(f"Queued {len(numbers) - _SHOWN} more, up to trial {numbers[-1]}.")
    if not space.names:
        say("No trial has shown its parameters yet, so nothing was checked.", err=True)
    if note:
        click.echo(note, err=True)


@click.command("retry")
@click.argument("numbers", metavar="TRIAL...", nargs=-1, required=True, type=count(0))
@click.option("--resume", is_flag=True, help="Go on from each one's checkpoint, with its seed.")
@common_options
def retry_command(locator: StudyLocator, /, *, numbers: tuple[int, ...], resume: bool) -> None:
    """Queue the parameters of failed trials again, as new trials.

    \b
    Examples:
      trialyard retry 7 12
      trialyard retry 7 --resume
    """
    from optuna.trial import TrialState

    from ...storage.trial_folders import has_checkpoint
    from ..study.enqueue import enqueue, params_of, waiting_trial

    failed = [locator.opened.get_trial(locator.trial_id(n)) for n in dict.fromkeys(numbers)]
    again = []
    for trial in failed:
        if trial.state is not TrialState.FAIL:
            raise UsageError(
                f"Trial {trial.number} has not failed: it is {trial.state.name.lower()}. Nothing "
                "was queued. `trialyard enqueue` queues any parameters."
            )
        noted = trial.user_attrs
        kept = {key: noted[key] for key in (attrs.BASELINE, attrs.NO_PRUNE) if key in noted}
        kept |= attrs.users_own(noted) | {attrs.RETRY_OF: trial.number}
        again.append(waiting_trial(params_of(trial), kept))
        if resume:
            source = {"number": trial.number, "seed": noted.get(attrs.SEED)}
            again[-1].system_attrs[attrs.RESUMES] = source | {"epochs": noted.get(attrs.EPOCH, 0)}
    queued, note = enqueue(locator, again)
    for trial, number in zip(failed, queued, strict=True):
        say(f"Trial {trial.number} is queued again as trial {number}.")
        folder = locator.within_root(trial.user_attrs.get(attrs.DIR))
        is_saved = folder is not None and has_checkpoint(folder)
        if is_saved and not resume:
            say("It starts over. With --resume it would go on from its checkpoint.", err=True)
        elif resume and not is_saved:
            root = str(locator.root)
            say(f"No checkpoint of it is under {root!r}, so it may start over.", err=True)
    if note:
        click.echo(note, err=True)


@click.command("delete")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@common_options
def delete_command(locator: StudyLocator, /, *, yes: bool) -> None:
    """Delete a study: its trials in the database, its folder, and its confirm runs and replays.

    \b
    Example:
      trialyard delete --study old
    """
    from ...storage.overview import count_trials
    from ...storage.queue import runners, slurm_arrays
    from ...storage.rows import study_rows
    from ...storage.sql.connection import Session
    from ...storage.trial_folders import replays_folder

    key = locator.key
    keys = locator.read(lambda session: study_rows.with_confirmations(session, key))

    def check_idle(session: Session) -> None:
        if any(runners.live_runners(session, each) for each in keys):
            remedy = "Stop it first: `trialyard stop --now`."
            raise UsageError(f"Study {key.name!r} is running. {remedy}")

    def delete(session: Session) -> None:
        study_rows.read_budget(session, key, lock=True)
        check_idle(session)
        for array in slurm_arrays.still_open(session):  # Its pending jobs would make it again.
            if array.study_name == key.name:
                slurm_arrays.close(session, array, slurm_arrays.State.STOPPED)
        for each in keys:
            study_rows.delete_study(session, each.study_id)

    locator.read(check_idle)
    folders = []
    for each in keys:
        settings = StudyConfig.load(locator.opened.get_study_system_attrs(each.study_id))
        # A copy of a study names its original's folder until it has run, and has no UUID till then.
        folder = locator.within_root(settings.folder) if settings and each.uuid else None
        if folder and folder.name.endswith(f"-{each.uuid[:8]}") and folder.is_dir():
            folders.append(folder)
    folders += filter(Path.is_dir, [replays_folder(locator.root, key.name, key.uuid)])
    if not yes:
        counts = locator.read(lambda session: count_trials(session, key.study_id))
        what = " and ".join([f"its {counts.total} trials", *(repr(str(path)) for path in folders)])
        try:
            click.confirm(f"Delete study {key.name!r}, with {what}?", abort=True, err=True)
        except click.Abort:
            raise UsageError("Nothing was deleted. Answer y, or add --yes.") from None
    locator.write(delete)
    for folder in folders:
        try:
            shutil.rmtree(folder)
        except OSError as error:
            raise UsageError(
                f"The study is deleted, but not {folder}: {error.strerror or error}. "
                "Remove that by hand."
            ) from None
    say(f"Deleted study {key.name!r}.")
