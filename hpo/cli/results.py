"""The commands that hand over results: ``best``, ``export`` and ``report``."""

from __future__ import annotations

import io
import json
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from ...observers.formatting import counted, escape_controls, values_text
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
    from ..analysis.results import finite, ranking_of, read_ranked, result_of

    ranking = ranking_of(locator)
    chosen = ranking.best if top is None else [*ranking.best, *ranking.others][:top]
    results = [result_of(locator, trial) for trial in read_ranked(locator, chosen)]
    has_front = isinstance(results[0].value, list)
    if as_json:
        described = [finite(_as_json(result)) for result in results]
        click.echo(json.dumps(described if top or has_front else described[0], indent=2))
    else:
        texts = list(map(_describe, results))
        if has_front and len(ranking.best) < len(texts):
            texts.insert(len(ranking.best), "Behind the front:")
        if has_front:
            texts.insert(0, f"The Pareto front has {counted(len(ranking.best), 'trial')}.")
        click.echo("\n\n".join(texts))
    if count := len(ranking.infeasible):
        left_out = counted(count, "complete trial")
        click.echo(f"Only feasible trials count, which leaves out {left_out}.", err=True)
    if as_json and (note := _which_fold(results[0])):
        click.echo(note, err=True)


def _as_json(result: TrialResult) -> dict[str, Any]:
    keys = ("number", "value", "params", "dir", "checkpoint", "seed")
    folds = [{"value": fold.value, "checkpoint": fold.checkpoint} for fold in result.folds]
    return {key: getattr(result, key) for key in keys} | ({"folds": folds} if folds else {})


def _describe(result: TrialResult) -> str:
    width = max(map(len, result.params), default=0)
    facts: dict[str, object] = {"Seed": result.seed, "Folder": result.dir}
    facts["Weights"] = None if result.folds else result.checkpoint
    for number, fold in enumerate(result.folds, 1):
        facts[f"Fold {number}"] = f"{fold.value:<10.6g} {fold.checkpoint or ''}".rstrip()
    values = result.value if isinstance(result.value, list) else [result.value or 0.0]
    lines = [
        f"Trial {result.number}: {values_text(values, 6)}",
        *(f"  {name:<{width}} = {value!r}" for name, value in result.params.items()),
        *(f"{name + ':':<8} {fact}" for name, fact in facts.items() if fact is not None),
        *filter(None, [_which_fold(result)]),
    ]
    return "\n".join(map(escape_controls, lines))


def _which_fold(result: TrialResult) -> str | None:
    """For an objective that loops over its folds itself."""
    if result.folds or not (result.checkpoint and result.dir):
        return None
    later = len(list(result.dir.glob("call-*")))
    if not later or result.checkpoint.parent.name.startswith("call-"):
        return None
    return (
        f"Trial {result.number} trained {later + 1} times, as in k-fold, and these are the "
        "first fold's weights only."
    )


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

    Each has its parameters, values, outcome, seed and attributes, and its metrics at the best
    epoch. `enqueue --from` reads either format back.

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
    from ..display.report import write_report

    write_report(locator, studies, output)
    click.echo(f"Wrote {escape_controls(output)}. Open it in a browser.")
