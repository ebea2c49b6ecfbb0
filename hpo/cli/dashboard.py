"""``trialyard dashboard``."""

from __future__ import annotations

import ipaddress
import signal
import sys
import time
from pathlib import Path

import click

from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count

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
    help="Where to listen. Neither server asks for a password.",
)
@common_options
def command(
    locator: StudyLocator, /, *, port: int | None, tensorboard_port: int | None, host: str
) -> None:
    """Serve optuna-dashboard and TensorBoard, until Ctrl-C.

    optuna-dashboard shows every study; --study narrows TensorBoard to one.

    \b
    Examples:
      trialyard dashboard
      trialyard dashboard --study train --port 9000 --tensorboard-port 9001
    """
    from ...storage.files import artifacts
    from .. import dashboard

    dashboard.require_optuna_dashboard()
    storage, logdir = locator.opened, _logdir(locator)
    with (
        dashboard.listen(host, port, usual=8080, flag="--port") as first,
        dashboard.listen(host, tensorboard_port, usual=6006, flag="--tensorboard-port") as second,
    ):
        apps = {
            first: dashboard.optuna_dashboard_app(storage, locator.root / artifacts.FOLDER),
            second: dashboard.tensorboard_app(logdir),
        }
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        with dashboard.serving(apps):
            click.echo(f"optuna-dashboard  {dashboard.address_of(first)}")
            click.echo(f"TensorBoard       {dashboard.address_of(second)}")
            if not ipaddress.ip_address(first.getsockname()[0]).is_loopback:
                _note("Anyone who can reach this host can now read, change and delete the studies.")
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
