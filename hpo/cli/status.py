"""``trialyard status``."""

from __future__ import annotations

import json
import sys
import time
from dataclasses import asdict
from typing import Any

import click

from ...storage.snapshots import LiveProgress, Overview
from ..study.locator import StudyLocator
from .common_options import common_options

_ACTIVITY = ("trial", "epoch", "epochs", "step", "steps", "eta_seconds")


@click.command("status")
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="As JSON; with --watch, a line a second.")
@common_options
def command(locator: StudyLocator, /, *, watch: bool, as_json: bool) -> None:
    """Show a study's progress and its workers, from any host.

    \b
    Examples:
      trialyard status --watch
      trialyard status --study train --json
    """
    from ...storage.errors import Unavailable
    from ...storage.status.overview import OverviewReader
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
                overview, outage = locator.read(reader.read, patience=0), None
            except Unavailable as error:
                outage = str(error)


def _as_json(overview: Overview) -> dict[str, Any]:
    from ..eta.study_eta import study_eta_range, study_eta_seconds, study_percent
    from ..study.results import finite, one_or_several

    low, high = study_eta_range(overview) or (None, None)
    best = [
        {"number": trial.number, "value": one_or_several(trial.values), "params": trial.params}
        for trial in overview.best
    ]
    workers = [
        {"id": worker.id, "host": worker.host, "pid": worker.pid}
        | {"device": worker.device, "job": worker.job}
        | _activity(worker.activity)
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


def _activity(activity: LiveProgress | None) -> dict[str, Any]:
    return {name: getattr(activity, name, None) for name in _ACTIVITY}
