"""``trialyard export``."""

from __future__ import annotations

import io
import sys

import click

from ..place import Place
from .place import place_options


@click.command("export")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    default="csv",
    show_default=True,
)
@place_options
def command(place: Place, /, *, form: str) -> None:
    """Print every trial, as CSV or JSON.

    Each has its parameters, values, outcome, best epoch and duration. `enqueue --from` reads
    either format back.

    \b
    Examples:
      trialyard export > trials.csv
      trialyard export --study train --format json
    """
    from ..exchange.exporting import write_csv, write_json

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    (write_csv if form == "csv" else write_json)(place, sys.stdout)
    sys.stdout.flush()
