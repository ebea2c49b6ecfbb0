"""``trialyard report``."""

from __future__ import annotations

from importlib.util import find_spec

import click

from ...observers.formatting import escape_controls
from ..errors import UsageError
from ..study.locator import StudyLocator
from .common_options import common_options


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
def command(locator: StudyLocator, /, *, studies: tuple[str, ...], output: str) -> None:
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
    from ..report.output_file import checked_target, write_page
    from ..report.page import render
    from ..report.reading import read_studies

    target = checked_target(output, locator)
    write_page(target, render(read_studies(locator, studies)))
    click.echo(f"Wrote {escape_controls(output)}. Open it in a browser.")
