"""The commands for clusters and their hosts: ``submit`` and ``doctor``."""

import json
import re
import shutil
import sys
import textwrap
from dataclasses import fields
from typing import Any

import click

from ...observers.formatting import escape_controls, parse_duration
from ..slurm.commands import parse_time
from ..study.locator import StudyLocator
from . import say
from .options import Count, Duration, common_options
from .run import ScriptCommand, run_options, to_options

_COUNT = Count(most=1_000_000)
_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


def _time(text: str) -> float:
    """Slurm's forms come first, so a bare number is minutes here."""
    seconds = parse_time(text)
    if seconds == 0:
        raise ValueError("a job needs some time. Leave the option out for the partition's limit.")
    try:
        return seconds or parse_duration(text)
    except ValueError:
        raise ValueError(f"{text!r} is no time limit. Write 90m, 4h, 4:00:00 or 1-12.") from None


def _signal(text: str) -> tuple[str | None, float | None]:
    if text.lower() == "none":
        return None, None
    match = re.fullmatch(r"(?:B:)?(?:(?:SIG)?(USR[12])(?:@|$))?([\d.].*)?", text, re.IGNORECASE)
    if not (match and text):
        raise ValueError(f"{text!r} is no warning. Write 2m, USR1@120, USR2@2m or none.")
    return (match[1] or "USR1").upper(), parse_duration(match[2]) if match[2] else None


@click.command("submit", cls=ScriptCommand)
@click.option("--jobs", type=_COUNT, default=1, metavar="N", help="Runners.  [default: 1]")
@click.option("--at-once", type=_COUNT, metavar="N", help="The most jobs that run together.")
@click.option("--partition", "-p", metavar="NAME", help="Slurm's partition.")
@click.option("--account", "-A", metavar="NAME", help="The account to charge.")
@click.option("--qos", metavar="NAME", help="Slurm's quality of service.")
@click.option(
    "--time",
    "-t",
    type=_time,
    metavar="LIMIT",
    help="For each job: 4h, or as for sbatch. A job that reaches it is requeued.",
)
@click.option(
    "--cpus-per-task",
    "--cpus",
    "-c",
    type=_COUNT,
    metavar="N",
    help="CPUs for each job.  [default: --workers]",
)
@click.option("--mem", metavar="SIZE", help="Memory for each job, such as 16G.")
@click.option("--gpus-per-job", metavar="[TYPE:]N", help="GPUs for each job, such as 2 or a100:2.")
@click.option("--gres", metavar="LIST", help="Slurm's generic resources.")
@click.option("--job-name", "-J", metavar="NAME", help="[default: trialyard-STUDY]")
@click.option(
    "--signal",
    type=_signal,
    default="USR1",
    metavar="[USR1|USR2@]DURATION|none",
    help="How long before its time limit a job is warned, and leaves.  [default: USR1@60s]",
)
@click.option(
    "--idle-timeout",
    type=Duration(),
    help="A job that has had no trial for this long gives its node up.  [default: 30s]",
)
@click.option(
    "--sbatch",
    multiple=True,
    metavar="OPTION",
    help="Any other option of sbatch, as in --sbatch=--constraint=a100. Repeat it.",
)
@click.option(
    "--setup",
    multiple=True,
    metavar="LINE",
    help="A line of bash that each job runs first, such as 'module load cuda'. Repeat it.",
)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@run_options
@common_options
def submit_command(locator: StudyLocator, /, *, dry_run: bool, **given: Any) -> None:
    """Submit a Slurm job array of runners that join one study.

    It needs PostgreSQL or MariaDB, and a --dir that all the nodes share. A job that is preempted
    or out of time is requeued, and its trials go on from their last checkpoint.

    \b
    Examples:
      trialyard submit train.py --direction minimize --trials 200 --jobs 8 \\
          --partition gpu --gpus-per-job 1 --cpus 8 --mem 32G --time 4h
      trialyard submit train.py --jobs 4 --dry-run > job.sh
    """
    from ..slurm.batch_script import SlurmOptions
    from ..slurm.submit import Request

    slurm = SlurmOptions(**{field.name: given.pop(field.name) for field in fields(SlurmOptions)})
    request = Request(slurm, to_options(locator, **given))
    if dry_run:
        click.echo(request.dry_run(), nl=False)
        return
    notes, lines = request.submit()
    say(*notes, err=True)
    say(*lines)


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="As JSON: a list of findings.")
@common_options
def doctor_command(locator: StudyLocator, /, *, as_json: bool) -> None:
    """Check what a long study will depend on: versions, GPUs, the database, --dir and Slurm.

    It changes nothing. Each warning and failure comes with its remedy, and a failure makes the
    exit status 1.

    \b
    Examples:
      trialyard doctor
      trialyard doctor --dir /shared/runs --json
    """
    from ..doctor import all_checks

    findings = []
    for finding in all_checks(locator):
        findings.append(finding._asdict())
        if not as_json:
            status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.check:<11}  {_wrapped(finding.message)}")
    if as_json:
        click.echo(json.dumps(findings, indent=2))
    sys.exit(int(any(finding["status"] == "failure" for finding in findings)))


def _wrapped(message: str) -> str:
    """On a terminal it stays within its column."""
    indent = len("warning  connections  ")
    width = max(shutil.get_terminal_size().columns - indent, 30) if sys.stdout.isatty() else 10**6
    text = escape_controls(message)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * indent}".join(lines)
