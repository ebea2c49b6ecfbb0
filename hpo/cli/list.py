"""``trialyard list``."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from ...observers.formatting import escape_controls
from ...storage.snapshots import Overview
from ..study.locator import StudyLocator
from .common_options import common_options


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="As JSON.")
@common_options
def command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """List the studies in the database.

    \b
    Example:
      trialyard list --dir experiments
    """
    from ...storage.rows.study_identity import find_study
    from ...storage.status.overview import OverviewReader

    names = [locator.key.name] if locator.study else locator.study_names()
    keys = (
        locator.read(lambda session: [find_study(session, name) for name in names]) if names else []
    )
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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(study: Overview) -> tuple[str, str, str, str, str, str]:
    done, budget = study.counts.done, study.budget.trials
    return (
        escape_controls(study.study),
        ",".join(study.directions),
        f"{done}" if budget is None else f"{done}/{budget}",
        f"{study.counts.failed}",
        f"{len(study.workers)}",
        ", ".join(f"{value:.6g}" for value in study.best[0].values) if study.best else "-",
    )
