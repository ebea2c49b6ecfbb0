"""The commands that follow a study: ``status``, ``logs``, ``dashboard`` and ``list``."""

from __future__ import annotations

import codecs
import ipaddress
import json
import secrets
import signal
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from ...observers.formatting import escape_controls, values_text
from ...storage import attrs, trial_folders
from ...storage.snapshots import Overview
from ..errors import UsageError
from ..study.locator import StudyLocator
from .options import Count, common_options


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
    overview = locator.read(reader.read)
    if not watch:
        if as_json:
            click.echo(json.dumps(_as_json(overview), indent=2))
        else:
            print_status(overview, sys.stdout)
        return
    with open_display(sys.stdout, progress=not as_json) as display:
        outage = None
        while True:
            if as_json:
                click.echo(json.dumps(_as_json(overview)))
            else:
                display.update(overview, outage=outage)
            time.sleep(1.0)
            try:
                overview, outage = locator.read(reader.read, timeout=0), None
            except Unavailable as error:
                outage = str(error)


def _as_json(overview: Overview) -> dict[str, Any]:
    from ..analysis.eta import study_eta_range, study_eta_seconds, study_percent
    from ..analysis.results import finite, one_or_several
    from ..display.live import ACTIVITY

    low, high = study_eta_range(overview) or (None, None)
    best = [
        {"number": trial.number, "value": one_or_several(trial.values), "params": trial.params}
        for trial in overview.best
    ]
    workers = [
        {name: getattr(worker, name) for name in ("id", "host", "pid", "device", "job")}
        | {name: getattr(worker.activity, name, None) for name in ACTIVITY}
        for worker in overview.workers
    ]
    described: dict[str, Any] = finite(
        {
            "study": overview.study,
            "directions": overview.directions,
            "budget": overview.budget.trials,
            "total_epochs": overview.budget.epochs,
            "epochs_spent": overview.epochs_spent,
            "percent": study_percent(overview),
            "eta_seconds": study_eta_seconds(overview),
            "eta_low_seconds": low,
            "eta_high_seconds": high,
            "counts": asdict(overview.counts),
            "paused": len(overview.paused),
            "best": best if len(overview.directions) > 1 else best[0] if best else None,
            "workers": workers,
        }
    )
    return described


@click.command("logs")
@click.argument("number", metavar="TRIAL", type=Count(0))
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the trial has ended.")
@common_options
def logs_command(locator: StudyLocator, /, *, number: int, follow: bool) -> None:
    """Print what a trial printed, and its traceback if it failed.

    \b
    Example:
      trialyard logs 21 --follow
    """
    trial_id = locator.trial_id(number)
    reader = _LogFollower()
    while True:
        try:
            trial = locator.opened.get_trial(trial_id)
        except KeyError:
            raise UsageError(f"Study {locator.key.name!r} has been deleted.") from None
        usual = locator.settings and trial_folders.trial_folder(
            Path(locator.settings.folder), number
        )
        folder = locator.within_root(trial.user_attrs.get(attrs.DIR) or str(usual or ""))
        log = folder / trial_folders.LOG if folder else None
        last = not follow or trial.state.is_finished()
        if log and log.is_file():
            reader.print_news(log)
        elif last:
            raise UsageError(
                f"Trial {number} has no log under {locator.root}. It has not begun, a stock Optuna "
                "worker ran it, or its folder is on another host or under another --dir."
            )
        if last:
            return
        time.sleep(0.25)


class _LogFollower:
    """It goes by offset, because each attempt carries the log over into a new file."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_news(self, log: Path) -> None:
        with log.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(1 << 16):
                self._offset += len(data)
                if sys.stdout.isatty():
                    lines = self._decoder.decode(data).split("\n")
                    shown = (
                        "\r".join(map(escape_controls, line.expandtabs().split("\r")))
                        for line in lines
                    )
                    data = "\n".join(shown).encode(sys.stdout.encoding, "replace")
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


_PORT = Count(0, 65535)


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
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Where to listen.",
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
    from ..display import dashboard

    dashboard.require_optuna_dashboard()
    optuna_app, logdir = dashboard.optuna_dashboard_app(locator), _logdir(locator)
    token = secrets.token_hex(24)
    with (
        dashboard.listen(host, port, usual=8080, flag="--port") as first,
        dashboard.listen(host, tensorboard_port, usual=6006, flag="--tensorboard-port") as second,
    ):
        apps = {first: optuna_app, second: dashboard.tensorboard_app(logdir)}
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        with dashboard.serving(apps, token):
            click.echo(f"optuna-dashboard  {dashboard.address_of(first, token)}")
            click.echo(f"TensorBoard       {dashboard.address_of(second, token)}")
            if not ipaddress.ip_address(first.getsockname()[0]).is_loopback:
                _note("The token is sent unencrypted. An SSH tunnel to 127.0.0.1 is safer.")
            if not logdir.is_dir():
                _note("The trials' files are not under this --dir, so TensorBoard will be empty.")
            _note("Ctrl-C stops both.")
            while True:
                time.sleep(0.5)  # Unlike pause(), it ends even if another thread got the signal.


def _logdir(locator: StudyLocator) -> Path:
    if locator.study is None and len(locator.study_names()) != 1:
        return locator.root
    return locator.within_root(locator.settings and locator.settings.folder) or locator.root


def _note(text: str) -> None:
    click.echo(text, err=True)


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
    from ..display.summary import aligned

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
        click.echo("\n".join(line.rstrip() for line in aligned(rows)))


def _row(study: Overview) -> tuple[str, str, str, str, str, str]:
    done, budget = study.counts.done, study.budget.trials
    return (
        study.study,
        ",".join(study.directions),
        f"{done}" if budget is None else f"{done}/{budget}",
        f"{study.counts.failed}",
        f"{len(study.workers)}",
        values_text(study.best[0].values, 6) if study.best else "-",
    )
