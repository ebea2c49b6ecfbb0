"""``trialyard export``."""

from __future__ import annotations

import io
import sys

import click

from ..study.locator import StudyLocator
from .common_options import common_options


@click.command("export")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    default="csv",
    show_default=True,
)
@common_options
def command(locator: StudyLocator, /, *, form: str) -> None:
    """Print every trial, as CSV or JSON.

    Each has its parameters, values, outcome, best epoch and duration. `enqueue --from` reads
    either format back.

    \b
    Examples:
      trialyard export > trials.csv
      trialyard export --study train --format json
    """
    from ..import_export.export import write_csv, write_json

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    (write_csv if form == "csv" else write_json)(locator, sys.stdout)
    sys.stdout.flush()
