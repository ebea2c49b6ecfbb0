"""The commands that only look: ``status``, ``logs``, ``dashboard``, ``list`` and ``doctor``."""

import codecs
import json
import re
import shutil
import signal
import sys
import textwrap
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from ...observers.formatting import escape_controls, values_text
from ...storage import attrs, trial_folders
from ...storage.snapshots import Overview
from ..errors import UsageError
from ..study.config import count
from ..study.locator import StudyLocator
from . import common_options, require_extra, say

_PORT = count(0, 65535)
_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


@click.command("status")
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="As JSON; with --watch, a line a second.")
@common_options
def status_command(locator: StudyLocator, /, *, watch: bool, as_json: bool) -> None:
    """Show a study's progress and its workers, from any host.

    The JSON has study, directions, budget, total_epochs, epochs_spent, percent, eta_seconds with
    eta_low_seconds and eta_high_seconds, counts, paused, best and workers. What is unknown is null.

    \b
    Examples:
      trialyard status --watch
      trialyard status --study train --json
    """
    from ...storage.errors import Unavailable
    from ...storage.overview import OverviewReader
    from ..display.live import open_display, print_status

    reader = OverviewReader(locator.key)
    overview, outage = locator.read(reader.read), None
    if not (watch or as_json):
        return print_status(overview, sys.stdout)
    with open_display(sys.stdout, progress=not as_json) as display:
        while True:
            if as_json:
                click.echo(json.dumps(_as_json(overview), indent=None if watch else 2))
            else:
                display.update(overview, outage=outage)
            if not watch:
                break
            time.sleep(1.0)
            try:
                overview, outage = locator.read(reader.read, timeout=0), None
            except Unavailable as error:
                outage = str(error)


def _as_json(overview: Overview) -> object:
    from ..analysis.eta import study_eta, study_percent
    from ..analysis.results import finite, one_or_several
    from ..display.live import ACTIVITY

    low, seconds, high = study_eta(overview) or (None, None, None)
    best = [
        {"number": trial.number, "value": one_or_several(trial.values), "params": trial.params}
        for trial in overview.best
    ]
    described = {
        "study": overview.study,
        "directions": overview.directions,
        "budget": overview.budget.trials,
        "total_epochs": overview.budget.epochs,
        "epochs_spent": overview.epochs_spent,
        "percent": study_percent(overview),
        "eta_seconds": seconds,
        "eta_low_seconds": low,
        "eta_high_seconds": high,
        "counts": asdict(overview.counts),
        "paused": len(overview.paused),
        "best": best if len(overview.directions) > 1 else best[0] if best else None,
        "workers": [
            {name: getattr(worker, name) for name in ("id", "host", "pid", "device", "job")}
            | {name: getattr(worker.activity, name, None) for name in ACTIVITY}
            for worker in overview.workers
        ],
    }
    return finite(described)


@click.command("logs")
@click.argument("number", metavar="TRIAL", type=count(0))
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the trial has ended.")
@common_options
def logs_command(locator: StudyLocator, /, *, number: int, follow: bool) -> None:
    """Print what a trial printed, and its traceback if it failed.

    \b
    Example:
      trialyard logs 21 --follow
    """
    if not sys.stdout.isatty():
        for data in _log_of(locator, number, follow):
            click.echo(data, nl=False)
        return
    for text in codecs.iterdecode(_log_of(locator, number, follow), "utf-8", "replace"):
        shown = re.sub(r"[^\r\n]+", lambda line: escape_controls(line[0].expandtabs()), text)
        click.echo(shown.encode(sys.stdout.encoding, "replace"), nl=False)


def _log_of(locator: StudyLocator, number: int, follow: bool) -> Iterator[bytes]:
    """It goes by offset, because each attempt carries the log over into a new file."""
    trial_id, offset, settings = locator.trial_id(number), 0, locator.settings
    usual = str(trial_folders.trial_folder(Path(settings.folder), number)) if settings else None
    while True:
        try:
            trial = locator.opened.get_trial(trial_id)
        except KeyError:
            raise UsageError(f"Study {locator.key.name!r} has been deleted.") from None
        folder = locator.within_root(trial.user_attrs.get(attrs.DIR) or usual)
        is_last = not follow or trial.state.is_finished()
        if folder and (log := folder / trial_folders.LOG).is_file():
            with log.open("rb") as file:
                file.seek(offset)
                yield from iter(partial(file.read, 2**16), b"")
                offset = file.tell()
        elif is_last:
            raise UsageError(
                f"Trial {number} has no log under {locator.root}. It has not begun, a stock Optuna "
                "worker ran it, or its folder is on another host or under another --dir."
            )
        if is_last:
            return
        time.sleep(0.25)


@click.command("dashboard")
@click.option(
    "--port", type=_PORT, metavar="N", help="optuna-dashboard's.  [default: 8080, or the next free]"
)
@click.option(
    "--tensorboard-port",
    type=_PORT,
    metavar="N",
    help="TensorBoard's.  [default: 6006, or the next free]",
)
@click.option(
    "--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen."
)
@common_options
def dashboard_command(
    locator: StudyLocator, /, *, port: int | None, tensorboard_port: int | None, host: str
) -> None:
    """Serve optuna-dashboard and TensorBoard, until Ctrl-C.

    Only a browser that opens the printed addresses, which hold a token, gets in.
    optuna-dashboard shows every study; --study narrows TensorBoard to one.

    \b
    Examples:
      trialyard dashboard
      trialyard dashboard --study train --port 9000 --tensorboard-port 9001
    """
    require_extra("dashboard", "optuna-dashboard")
    from ..display.dashboard import serving

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with serving(locator, host, port, tensorboard_port) as ((first, second), warnings):
        say(f"optuna-dashboard  {first}", f"TensorBoard       {second}")
        say(*warnings, "Ctrl-C stops both.", err=True)
        while True:
            time.sleep(0.5)  # Unlike pause(), it ends even if another thread got the signal.


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="As JSON.")
@common_options
def list_command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """List the studies in the database.

    \b
    Example:
      trialyard list --dir experiments
    """
    from ...storage.overview import OverviewReader
    from ...storage.rows.study_rows import find_study
    from ..display.tables import aligned

    names = [locator.key.name] if locator.study else locator.study_names()
    keys = [locator.read(partial(find_study, name=name)) for name in names]
    studies = [locator.read(OverviewReader(key).read) for key in keys if key]
    if as_json:
        described = [
            {"study": s.study, "directions": s.directions, "budget": s.budget.trials}
            | {"counts": asdict(s.counts)}
            for s in studies
        ]
        click.echo(json.dumps(described, indent=2))
    elif not studies:
        click.echo("There is no study here yet. Start one with `trialyard run`.", err=True)
    else:
        rows = [("STUDY", "DIRECTION", "TRIALS", "FAILED", "WORKERS", "BEST"), *map(_row, studies)]
        say(*map(str.rstrip, aligned(rows)))


def _row(study: Overview) -> tuple[object, ...]:
    done, budget, directions = study.counts.done, study.budget.trials, ",".join(study.directions)
    trials = done if budget is None else f"{done}/{budget}"
    best = values_text(study.best[0].values, 6) if study.best else "-"
    return study.study, directions, trials, study.counts.failed, len(study.workers), best


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list of findings.")
@common_options
def doctor_command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """Check what a long study will depend on: versions, GPUs, the database, --dir and Slurm.

    It changes nothing. Each warning and failure comes with its remedy, and a failure makes the
    exit status 1.

    \b
    Examples:
      trialyard doctor
      trialyard doctor --dir /shared/runs --json
    """
    from ..doctor import all_checks

    findings = []
    for finding in all_checks(locator):
        findings.append(finding._asdict())
        if not as_json:
            status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.check:<11}  {_wrapped(finding.message)}")
    if as_json:
        click.echo(json.dumps(findings, indent=2))
    sys.exit(int(any(finding["status"] == "failure" for finding in findings)))


def _wrapped(message: str) -> str:
    """On a terminal it stays within its column."""
    indent = len("warning  connections  ")
    width = max(shutil.get_terminal_size().columns - indent, 30) if sys.stdout.isatty() else 10**6
    text = escape_controls(message)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(lines)
