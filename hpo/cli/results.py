"""The commands that hand over results: ``best``, ``export`` and ``report``."""

from __future__ import annotations

import io
import json
import sys
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from ...observers.formatting import escape_controls
from ..errors import UsageError
from ..study.locator import StudyLocator
from .options import Count, common_options

if TYPE_CHECKING:
    from ..analysis.results import TrialResult


@click.command("best")
@click.option("--top", type=Count(1), metavar="K", help="The K best, best first.")
@click.option(
    "--json", "as_json", is_flag=True, help="As JSON: a list with --top or several objectives."
)
@common_options
def best_command(locator: StudyLocator, /, *, top: int | None, as_json: bool) -> None:
    """Show the best trial, or for several objectives the Pareto front.

    \b
    Examples:
      trialyard best
      trialyard best --top 5 --json
    """
    from ..analysis.results import best_results, finite

    results = best_results(locator, top)
    if as_json:
        described = [finite(asdict(result)) for result in results]
        several = top is not None or isinstance(results[0].value, list)
        click.echo(json.dumps(described if several else described[0], indent=2))
        for note in filter(None, map(_which_fold, results[:1])):
            click.echo(note, err=True)
    else:
        click.echo("\n\n".join(map(_describe, results)))


def _describe(result: TrialResult) -> str:
    values = result.value if isinstance(result.value, list) else [result.value]
    width = max(map(len, result.params), default=0)
    lines = [
        f"Trial {result.number}: {', '.join(f'{value:.6g}' for value in values)}",
        *(f"  {name:<{width}} = {value!r}" for name, value in result.params.items()),
        *([f"Folder:  {result.dir}"] if result.dir else []),
        *([f"Weights: {result.checkpoint}"] if result.checkpoint else []),
        *filter(None, [_which_fold(result)]),
    ]
    return "\n".join(map(escape_controls, lines))


def _which_fold(result: TrialResult) -> str | None:
    if not (result.checkpoint and result.dir) or result.checkpoint.parent.name.startswith("call-"):
        return None
    if later := len(list(result.dir.glob("call-*"))):
        return (
            f"Trial {result.number} trained {later + 1} times, as in k-fold, and these are the "
            "first fold's weights only."
        )
    return None


@click.command("export")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    default="csv",
    show_default=True,
)
@common_options
def export_command(locator: StudyLocator, /, *, form: str) -> None:
    """Print every trial, as CSV or JSON.

    Each has its parameters, values, outcome, best epoch and duration. `enqueue --from` reads
    either format back.

    \b
    Examples:
      trialyard export > trials.csv
      trialyard export --study train --format json
    """
    from ..analysis.export import write_csv, write_json

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    (write_csv if form == "csv" else write_json)(locator, sys.stdout)
    sys.stdout.flush()


@click.command("report")
@click.argument("studies", nargs=-1, metavar="[STUDY]...")
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),
    default="report.html",
    show_default=True,
    metavar="FILE",
    help="The HTML file to write.",
)
@common_options
def report_command(locator: StudyLocator, /, *, studies: tuple[str, ...], output: str) -> None:
    """Write a study's results as one HTML file, which opens offline.

    It shows the best setting, what to do next, plots, and a table of all trials. Several
    studies are compared. With no STUDY it takes --study, or else the only study.

    \b
    Examples:
      trialyard report
      trialyard report small wide --output comparison.html
    """
    if missing := [name for name in ("jinja2", "plotly") if find_spec(name) is None]:
        raise UsageError(
            f"The report needs {' and '.join(missing)}. Install trialyard with its `report` "
            f"extra, or run: pip install {' '.join(missing)}"
        )
    from ..display.report.output_file import checked_target, write_page
    from ..display.report.page import render
    from ..display.report.reading import read_studies

    target = checked_target(output, locator)
    write_page(target, render(read_studies(locator, studies)))
    click.echo(f"Wrote {escape_controls(output)}. Open it in a browser.")
