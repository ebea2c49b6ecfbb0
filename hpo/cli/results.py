"""The commands that hand over results: ``best``, ``export`` and ``report``."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...observers.formatting import counted, escape_controls, values_text
from ...storage import attrs
from ..study.config import count
from ..study.locator import StudyLocator
from . import common_options, require_extra, say

if TYPE_CHECKING:
    from ..analysis.results import TrialResult


@click.command("best")
@click.option("--top", type=count(1), metavar="K", help="The K best, best first.")
@click.option(
    "--json", "as_json", is_flag=True, help="As JSON: a list with --top or several objectives."
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write a folder for a colleague: weights, parameters, seed, source, versions, and a "
    "README with the command that trains it again.",
)
@click.option("--trial", "number", type=count(0), metavar="N", help="With --out: this trial.")
@common_options
def best_command(
    locator: StudyLocator, /, top: int | None, as_json: bool, out: Path | None, number: int | None
) -> None:
    """Show the best trial, or for several objectives the Pareto front.

    Only complete trials that meet their constraints count. The JSON has number, value, params,
    dir, checkpoint and seed, and after cross_validate also folds.

    \b
    Examples:
      trialyard best
      trialyard best --top 5 --json
      trialyard best --out winner
    """
    from ...storage.rows.trial_rows import system_attr_values
    from ..analysis.results import (
        chosen_trial,
        finite,
        handed_over,
        ranking_of,
        read_ranked,
        result_of,
    )
    from ..display.summary import several_versions

    if (out and top) or (number is not None and not out):
        raise click.UsageError("--out takes one trial: the best, or that of --trial.")
    ranking = ranking_of(locator)
    number = number if out or top else handed_over(locator)
    if is_one := out or number is not None:
        trials = [chosen_trial(locator, number, how="with --trial")]
    else:
        trials = read_ranked(locator, [*ranking.best, *ranking.others][: top or len(ranking.best)])
    if out:
        from ..analysis.bundle import write_bundle

        said = write_bundle(locator, trials[0], out.expanduser().absolute())
        say(f"Wrote the folder {out}. {said} Its README.md says what to do.", err=True)
    results = [result_of(locator, trial) for trial in trials]
    has_front = len(trials[0].values or ()) > 1 and not is_one
    noted = locator.read(lambda s: system_attr_values(s, locator.key.study_id, attrs.CODE_VERSION))
    say(*(mixed := several_versions(noted)), err=True)
    if as_json:
        described = [finite(_as_json(result)) for result in results]
        click.echo(json.dumps(described if top or has_front else described[0], indent=2))
    else:
        versions = (t.system_attrs.get(attrs.CODE_VERSION) if mixed else None for t in trials)
        texts = list(map(_describe, results, versions))
        if has_front and len(ranking.best) < len(texts):
            texts.insert(len(ranking.best), "Behind the front:")
        if has_front:
            texts.insert(0, f"The Pareto front has {counted(len(ranking.best), 'trial')}.")
        click.echo("\n\n".join(texts))
    if ranking.infeasible:
        left_out = counted(len(ranking.infeasible), "complete trial")
        say(f"Only feasible trials count, which leaves out {left_out}.", err=True)
    if as_json:
        say(*_which_fold(results[0]), err=True)


def _as_json(result: TrialResult) -> dict[str, Any]:
    keys = ("number", "value", "params", "dir", "checkpoint", "seed")
    folds = [{"value": fold.value, "checkpoint": fold.checkpoint} for fold in result.folds]
    return {key: getattr(result, key) for key in keys} | ({"folds": folds} if folds else {})


def _describe(result: TrialResult, version: int | None) -> str:
    from ..display.tables import aligned

    facts: dict[str, object] = {"Seed": result.seed, "Code": version and f"version {version}"}
    facts |= {"Folder": result.dir, "Weights": None if result.folds else result.checkpoint}
    for number, fold in enumerate(result.folds, 1):
        facts[f"Fold {number}"] = f"{fold.value:<10.6g} {fold.checkpoint or ''}".rstrip()
    values = result.value if isinstance(result.value, list) else [result.value or 0.0]
    params = aligned([(f"  {name}", f"= {value!r}") for name, value in result.params.items()], 1)
    lines = [
        f"Trial {result.number}: {values_text(values, 6)}",
        *map(str.rstrip, params),
        *(f"{name + ':':<8} {fact}" for name, fact in facts.items() if fact is not None),
        *_which_fold(result),
    ]
    return "\n".join(map(escape_controls, lines))


def _which_fold(result: TrialResult) -> Iterator[str]:
    """A note, for an objective that loops over its folds itself."""
    weights, later = result.checkpoint, list(result.dir.glob("call-*")) if result.dir else []
    if later and weights and not (result.folds or weights.parent.name.startswith("call-")):
        yield (
            f"Trial {result.number} trained {len(later) + 1} times, as in k-fold, and these are "
            "the first fold's weights only."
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
    from ..analysis.export import write_export
    from ..display.summary import several_versions

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    study = write_export(locator, form, sys.stdout)
    sys.stdout.flush()
    say(*several_versions(study.code_versions), err=True)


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
    require_extra("report", "jinja2", "plotly")
    from ..display.report import write_report

    write_report(locator, studies, output)
    say(f"Wrote {output}. Open it in a browser.")
