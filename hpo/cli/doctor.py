"""``trialyard doctor``."""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from dataclasses import asdict, replace

import click

from ...observers.formatting import escape_controls
from ..doctor.finding import Finding, Level
from ..study.locator import StudyLocator
from .common_options import common_options

_COLOURS = {Level.OK: "green", Level.WARNING: "yellow", Level.FAILURE: "red"}
_INDENT = " " * len("warning  connections  ")


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list of findings.")
@common_options
def command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """Check what a long study will depend on: versions, GPUs, the database, --dir and Slurm.

    It changes nothing. Each warning and failure comes with its remedy, and a failure makes the
    exit status 1.

    \b
    Examples:
      trialyard doctor
      trialyard doctor --dir /shared/runs --json
    """
    from ...storage.sql.url import scrub
    from ..doctor.checks import all_checks

    findings = []
    for finding in all_checks(locator):
        findings.append(replace(finding, message=scrub(finding.message)))
        if not as_json:
            click.echo(_line(findings[-1]))
    if as_json:
        click.echo(json.dumps(list(map(asdict, findings)), indent=2))
    sys.exit(int(any(finding.status is Level.FAILURE for finding in findings)))


def _line(finding: Finding) -> str:
    text = escape_controls(finding.message)
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - len(_INDENT), 30)
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        text = f"\n{_INDENT}".join(lines)
    status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
    return f"{status}  {finding.check:<11}  {text}"
