"""``trialyard best``."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ...observers.formatting import escape_controls
from ..study.locator import StudyLocator
from .common_options import common_options
from .param_types import Count

if TYPE_CHECKING:
    from ..study.results import TrialResult


@click.command("best")
@click.option("--top", type=Count(1), metavar="K", help="The K best, best first.")
@click.option(
    "--json", "as_json", is_flag=True, help="As JSON: a list with --top or several objectives."
)
@common_options
def command(locator: StudyLocator, /, *, top: int | None, as_json: bool) -> None:
    """Show the best trial, or for several objectives the Pareto front.

    \b
    Examples:
      trialyard best
      trialyard best --top 5 --json
    """
    from ..study.results import best_results, finite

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
